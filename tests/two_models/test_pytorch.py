import copy
import io
from functools import cache

import numpy as np
import onnx
import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers
from torch import nn

import gpuonnx
from tests.support import exported
from tests.two_models.models import SAMPLES, quantized, renamed

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


class Wrapper(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


@cache
def architecture(name):
    """A real architecture at a small size, and its inputs."""
    torch.manual_seed(0)
    inputs = {"input_ids": torch.randint(100, (2, 8)), "attention_mask": (torch.arange(16).view(2, 8) < 13).long()}
    if name == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10)
        model, inputs = transformers.ResNetForImageClassification(config), {"pixel_values": torch.randn(1, 3, 32, 32)}
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.3), module.running_var.uniform_(0.5, 2)
    elif name == "bert":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        model = transformers.BertModel(transformers.BertConfig(vocab_size=100, **sizes))
    else:
        sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=100, use_cache=False, **sizes))
    return Wrapper(model, list(inputs)).eval(), tuple(inputs.values())


def export(model, inputs, dynamo=False, **options):
    if dynamo:
        return torch.onnx.export(model, inputs, dynamo=True, verbose=False, **options).model_proto
    torch.onnx.export(model, inputs, file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def modules(report):
    return [finding.module for finding in report.culprits]


@EXPORTERS
@pytest.mark.parametrize("name", ["resnet", "bert", "gpt2"])
def test_a_faithful_export_is_ok_and_a_changed_eps_is_exactly_that_module(name, dynamo):
    model, inputs = architecture(name)
    candidate = export(model, inputs, dynamo)
    report = gpuonnx.compare_models(model, candidate, [inputs])
    assert report.ok and len(report.layers) > 15, report
    norms = [path for path, module in model.named_modules() if hasattr(module, "eps")]
    for path, eps in ((norms[0], 10.0), (norms[2], 1e-3), (norms[-1], 1e-4)):
        other = copy.deepcopy(model)
        other.get_submodule(path).eps = eps
        for form in (candidate, renamed(candidate)):
            report = gpuonnx.compare_models(other, form, [inputs])
            assert modules(report) == [path] and report.culprits[0].node == path, report
            assert report.culprits[0].impact == pytest.approx(report.outputs.error[0], rel=0.05, abs=1e-6)


@EXPORTERS
@pytest.mark.parametrize("as_program", [False, True], ids=["module", "program"])
def test_an_eps_that_moves_results_by_millionths(dynamo, as_program):
    torch.manual_seed(0)
    model, candidate = exported.Encoder().eval(), exported.encoder(dynamo=dynamo)

    def compared():
        reference = torch.export.export(model, (torch.from_numpy(exported.FEEDS["x"]),)) if as_program else model
        return gpuonnx.compare_models(reference, candidate, [exported.FEEDS])

    assert compared().ok
    model.blocks[1].ln.eps = 1e-6
    report = compared()
    assert modules(report) == ["blocks.1.ln"] and report.layers.own_sqnr.iloc[0] > 90
    assert {"blocks.0.act", "blocks.0.act#2"} <= set(report.layers.layer)
    assert not dynamo or "self.ln(x)" in report.culprits[0].source


class Awkward(nn.Module):
    """In-place operations, dropout, keyword arguments in another order, and outputs in a dict."""

    def __init__(self):
        super().__init__()
        self.linear, self.act, self.drop, self.scale = nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(), 2.0
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x, shift):
        y = self.drop(self.act(self.linear(x)))
        y += shift * self.scale
        y = self.layer(self.norm(y))
        return {"scores": y, "best": y.argmax(-1), "again": y}


def test_an_awkward_module_is_left_as_it_was():
    torch.manual_seed(0)
    model, x, shift = Awkward(), torch.randn(2, 4, 8), torch.randn(8)
    candidate, state = export(model, (x, shift), output_names=["a", "b", "c"]), copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="training mode"):
        report = gpuonnx.compare_models(model, candidate, [{"shift": shift, "x": x}])
    assert report.ok and len(report.outputs) == 3, report
    assert model.drop.training and all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.backends.mha.get_fastpath_enabled()
    model.scale = 3.0
    assert [finding.node for finding in gpuonnx.compare_models(model, candidate, [(x, shift)]).culprits] == [
        "(top) (before norm)"
    ]


def test_a_module_beside_its_int8_export(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.Tanh()))).eval()
    model[2].weight.data[0, 0] = 8
    floats = export(model, (torch.from_numpy(SAMPLES[0]["x"]),), input_names=["x"])
    for how in ("dynamic", "QDQ"):
        report = gpuonnx.compare_models(model, quantized(floats, how, tmp_path), SAMPLES, tolerance=0.02)
        assert modules(report)[0] == "2" and np.isfinite(report.layers.impact).any(), report
    with pytest.raises(gpuonnx.InputError, match="Give the float ONNX model"):
        report.exclude(cosine=0.99)


def test_models_that_do_not_fit():
    candidate = export(nn.Linear(32, 4), (torch.zeros(8, 32),))
    with pytest.raises(gpuonnx.InputError, match=r"PyTorch model fails.*float32\[8, 32\]"):
        gpuonnx.compare_models(nn.Linear(5, 4).eval(), candidate, [SAMPLES[0]["x"]])
    with pytest.raises(gpuonnx.InputError, match="Give the PyTorch model first"):
        gpuonnx.compare_models(candidate, nn.Linear(32, 4))
    with pytest.raises(gpuonnx.InputError, match="TorchScript"):
        gpuonnx.compare_models(torch.jit.script(nn.Linear(32, 4)), candidate)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(16, 8))

    def forward(self, x):
        return self.table[: x.shape[0]]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions, self.head = nn.Embedding(10, 8), Positions(), nn.Linear(8, 8)
        self.register_buffer("memory", torch.ones(8))
        self.gain, self.calls = torch.ones(8), []

    def forward(self, ids):
        y = (self.memory + self.head(self.words(ids) + self.positions(ids))) * self.gain
        if not torch.jit.is_tracing():  # the exporter would store the changed state
            self.calls.append(1)
            self.gain *= 2
            self.memory = y
        return y


@pytest.mark.parametrize("culprit", [None, "positions", "words"])
def test_weights_and_state_are_left_as_they_were(culprit):
    torch.manual_seed(0)
    model, ids = Stateful().eval(), torch.arange(4)
    candidate = export(model, (ids,), input_names=["ids"], dynamic_axes={"ids": {0: "n"}})
    if culprit == "positions":  # its result is a view of its weights
        model.positions.table.data += 0.05
    model.words.max_norm = 1.0 if culprit == "words" else None
    state = copy.deepcopy(model.state_dict())
    report = gpuonnx.compare_models(model, candidate, [ids, ids + 1])
    assert modules(report) == [culprit] if culprit else report.ok, report
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert model.calls == [] and (model.gain == 1).all()


def test_a_model_without_weights_and_a_training_program_are_refused():
    x, model = torch.ones(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8))
    candidate = export(model, (x,))
    for empty in (nn.Linear(8, 8, device="meta"), nn.LazyLinear(8)):
        with pytest.raises(gpuonnx.InputError, match="no weights yet"):
            gpuonnx.compare_models(empty, candidate, [x])
    with pytest.raises(gpuonnx.InputError, match="made in training mode"):
        gpuonnx.compare_models(torch.export.export(model, (x,)), candidate, [x])
    assert gpuonnx.compare_models(torch.export.export(model.eval(), (x,)), candidate, [x]).ok
