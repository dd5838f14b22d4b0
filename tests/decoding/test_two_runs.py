"""The tokens may come from another run than the verdicts: a quick run, or the whole model."""

import itertools
from dataclasses import replace

import numpy as np
import onnx
import pytest

import gpuonnx
from benchmarks.random_llama import SIZES, write_llama
from gpuonnx.analysis.decoding.divergence import JumpDetector, drift, first_divergence
from gpuonnx.analysis.decoding.log import DecodeLog, StepLog, TokenChoice
from gpuonnx.providers.ort.whole_model import OrtWholeModel
from gpuonnx.providers.wgpu.provider import WgpuProvider
from tests.support.decoders import decoder_only, greedy

PROMPT = [1, 2, 3]


@pytest.fixture
def plant(monkeypatch):
    """Pass a node's result through a fault, in those of its runs that `when` chooses by their number."""

    def plant(name, when, fault):
        execute, runs = WgpuProvider.execute, itertools.count()

        def faulty(self, node, inputs, log):
            results = execute(self, node, inputs, log)
            if node.name == name and when(next(runs)):
                return [self.upload("", fault(self.download(results[0])), False)]
            return results

        monkeypatch.setattr(WgpuProvider, "execute", faulty)

    return plant


def raising(error):
    def fault(value):
        raise error

    return fault


def with_noise(into=None):
    """A random node beside the model, or added to one of its tensors."""
    model, make = decoder_only(), onnx.helper.make_node
    nodes = list(model.graph.node)
    if into:
        at = next(at for at, node in enumerate(nodes) if into in node.output)
        nodes[at].output[0] = "plain"
        nodes[at + 1 : at + 1] = make("RandomNormalLike", ["plain"], ["noise"]), make("Add", ["plain", "noise"], [into])
    else:
        nodes.append(make("RandomUniformLike", ["x"], ["noise"]))
        model.graph.output.append(onnx.helper.make_tensor_value_info("noise", 1, None))
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "noisy", model.graph.input, model.graph.output, model.graph.initializer)
    )
    return model


@pytest.mark.parametrize(
    ("node", "fault", "said"),
    [
        ("mix", lambda x: x * -5, "'logits' is off by"),
        ("head", lambda x: x * np.float32(1.001), "'logits' is off by 0.001"),
        ("key", lambda x: x * np.nan, "has NaN, Inf or another shape"),
        ("head", lambda x: x[..., 1:], "'logits' has NaN, Inf or another shape"),
        (
            "softmax",
            raising(RuntimeError("no luck")),
            "'softmax' (opset 18) failed once, and not when it was run again",
        ),
    ],
)
def test_a_quick_run_that_goes_wrong_once_is_no_pass(plant, tmp_path, node, fault, said):
    plant(node, lambda run: run == 4, fault)
    diff = gpuonnx.Session(decoder_only()).decode(PROMPT, 7, quick=True)
    assert not diff.ok and not diff.culprits and diff.sample == 4 and "shares" in diff.trace
    assert "This is not a pass: at step 4" in str(diff) and said in str(diff) and "drift" not in str(diff)
    assert diff.divergence is None or diff.divergence["reason"] == "unexplained"
    diff.save(tmp_path / "run.gpuonnx")
    loaded = gpuonnx.load(tmp_path / "run.gpuonnx")
    assert not loaded.ok and str(loaded) == str(diff)


def test_a_step_that_went_wrong_does_not_hide_a_later_fault(plant):
    plant("head", lambda run: run == 3, lambda x: x * 50)
    patch = {"shares": lambda x: x * 1.01 if x.shape[-1] >= 9 else x}
    diff = gpuonnx.Session(decoder_only()).decode(PROMPT, 8, patch=patch, quick=True)
    assert (diff.culprits[0].sample, diff.culprits[0].node) == (6, "softmax") and "at step 3, two runs" in str(diff)


def test_an_error_that_is_not_finite_is_neither_drift_nor_rounding():
    log = DecodeLog("logits", [StepLog([TokenChoice(0, 0, 0)], 0, 0, 0, 0), StepLog([TokenChoice(0, 1, 2)], np.inf)])
    assert first_divergence(log, {0: [], 1: []}).reason == "unexplained" and drift(log, {0: [], 1: []}) is None


@pytest.mark.parametrize("quick", [False, True])
def test_a_node_that_the_provider_declines_late_is_reported(plant, quick):
    plant("softmax", lambda run: run >= 3, raising(gpuonnx.Unsupported("too long")))
    diff = gpuonnx.Session(decoder_only()).decode(PROMPT, 6, quick=quick)
    assert diff.ok and diff.coverage < 1 and list(diff.steps.token) == greedy(PROMPT, 6)
    assert list(diff.samples) == ([0, 1, 3] if quick else [0, 1, 2, 3, 4, 5])
    assert "left 1 node to the CPU that it had run before, first at step 3: 'softmax'" in str(diff)


@pytest.mark.parametrize("into", [None, "logits", "v"])
def test_a_random_node_is_no_fault_in_a_quick_run(monkeypatch, into):
    monkeypatch.setattr(JumpDetector, "is_due", lambda self, step: True)
    diff = gpuonnx.Session(with_noise(into)).decode(PROMPT, 5, quick=True)
    assert diff.ok and "drift" not in str(diff) and ("depends on a random node" in str(diff)) == bool(into)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fell back to the CPU")
def test_both_runs_of_a_4_bit_llama_agree(monkeypatch, webgpu, tmp_path):
    monkeypatch.setattr(JumpDetector, "is_due", lambda self, step: True)
    path = write_llama(tmp_path, SIZES["tiny"])
    assert gpuonnx.Session(path).decode(PROMPT, 4, quick=True).ok
    with webgpu(path) as session:  # with a patch, the quick run has each node alone and the diff has stretches
        assert session.decode(PROMPT, 4, patch={"logits": lambda x: x}, quick=True).ok


def decode_with_scaled_cache(monkeypatch, webgpu, model, factor):
    """At step 2 the kept session returns wrong values for the cache, although its logits are right."""
    run = OrtWholeModel._run_kept

    def faulty(self, feeds):
        outputs = list(run(self, feeds))
        if feeds["past_key_values.0.key"].shape[2] == 4:
            outputs[2] = outputs[2] * factor
        return outputs

    with webgpu(model) as session:
        assert session.decode(PROMPT, 4).ok
        monkeypatch.setattr(OrtWholeModel, "_run_kept", faulty)
        return session.decode(PROMPT, 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fell back to the CPU")
@pytest.mark.parametrize("into", [None, "logits", "k"])
def test_a_random_node_does_not_hide_a_wrong_cache_of_the_whole_model(monkeypatch, webgpu, into):
    diff = decode_with_scaled_cache(monkeypatch, webgpu, with_noise(into), -3)
    (finding,) = diff.culprits
    assert not diff.ok and (finding.sample, finding.cause) == (2, "earlier_run") and "drift" not in str(diff)
    assert "Impact: alone, it puts the output 'present.0.value' off by 4." in finding.message


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fell back to the CPU")
def test_nan_in_a_random_cache_of_the_whole_model_is_no_pass(monkeypatch, webgpu):
    diff = decode_with_scaled_cache(monkeypatch, webgpu, with_noise("v"), np.nan)
    assert not diff.ok and not diff.culprits
    assert "at step 2, the whole model disagrees with the run node by node: 'present.0.value' has NaN" in str(diff)


@pytest.mark.parametrize(("is_random", "reason"), [(False, "near tie"), (True, "random")])
def test_random_draws_are_not_called_rounding(is_random, reason):
    log = DecodeLog("logits", [StepLog([TokenChoice(0, 1, 0.2)], 0.5, step_error=0.5, step_shift=14)])
    assert first_divergence(replace(log, is_random=is_random), {0: []}).reason == reason


def test_a_prompt_that_cannot_be_encoded_is_refused():
    from tokenizers import Tokenizer, models

    session, tokenizer = gpuonnx.Session(decoder_only()), Tokenizer(models.WordLevel({"a": 0}, "missing"))
    with pytest.raises(gpuonnx.InputError, match="character 2 is not UTF-8"):
        session.decode(b"a\xff".decode(errors="surrogateescape"), 1, tokenizer=tokenizer)
    with pytest.raises(gpuonnx.InputError, match="cannot encode the prompt"):
        session.decode("b", 1, tokenizer=tokenizer)
