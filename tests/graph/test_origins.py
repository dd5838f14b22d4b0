"""A node's PyTorch module and source line."""

import inspect
import json

import onnx
import pytest

pytest.importorskip("torch")

import torch
from onnx import parser
from torch import nn

import gpuonnx
from gpuonnx import demo
from gpuonnx.graph.io.load import load_graph
from gpuonnx.graph.node import Origin
from tests.fixes.running import everything_in
from tests.support.exported import FEEDS, Attention, Encoder, encoder, export, with_second_softmax_wrong
from tests.support.graphs import model_of, op, rand

pytestmark = pytest.mark.slow

LINE = f"exported.py:{inspect.getsourcelines(Attention.forward)[1] + 2}"
SOURCE = f"{LINE}: weights = scores.softmax(-1)"


@pytest.mark.parametrize(
    ("options", "source"),
    [({"dynamo": True}, SOURCE), ({"dynamo": False}, None), ({"dynamo": False, "verbose": True}, LINE)],
)
def test_a_culprit_names_its_module_and_line_also_once_saved(tmp_path, options, source):
    fresh = with_second_softmax_wrong(encoder(**options))
    fresh.save(tmp_path / "run.gpuonnx")
    for diff in (fresh, gpuonnx.load(tmp_path / "run.gpuonnx")):
        (finding,) = diff.culprits
        assert (finding.module, finding.source) == ("blocks.1.attn", source)
        line = "From module 'blocks.1.attn'" + (f", {source}" if source else "")
        assert line in repr(diff) and repr(finding).endswith(line)
        assert diff.table.set_index("node").module[finding.node] == "blocks.1.attn"
        assert json.loads(json.dumps(diff.to_dict()))["culprits"][0]["source"] == source


@pytest.mark.parametrize("dynamo", [True, False])
def test_modules_are_those_of_named_modules(dynamo):
    """The TorchScript exporter calls the second use of `act` act_1, just as the module `ln_1` is called."""
    kinds = {name: type(module) for name, module in Encoder().named_modules()}
    wanted = {
        "LayerNormalization": nn.LayerNorm,
        "Tanh": nn.Tanh,
        "Relu": nn.ReLU,
        "Softmax": Attention,
        "Neg": Encoder,
    }
    nodes = [node for node in load_graph(encoder(dynamo=dynamo)).nodes if node.op_type in wanted]
    assert [kinds[node.origin.module] for node in nodes] == [wanted[node.op_type] for node in nodes]
    norms = [node.origin.module for node in nodes if node.op_type == "LayerNormalization"]
    assert norms == ["blocks.0.ln", "blocks.0.ln_1", "blocks.1.ln", "blocks.1.ln_1"]


def test_the_line_of_a_layer_of_torch_is_the_one_that_calls_it():
    nodes = load_graph(encoder(dynamo=True)).nodes
    assert {node.origin.source.partition(":")[0] for node in nodes} == {"exported.py"}
    assert next(node for node in nodes if node.op_type == "Relu").origin.source.endswith("self.mlp(self.ln_1(x)))")


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_model_made_only_of_torchs_layers_has_no_line(dynamo):
    (node,) = load_graph(export(nn.Sequential(nn.Tanh()), dynamo=dynamo, verbose=True)).nodes
    assert node.origin == Origin("0", None)


class Branching(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() < 1e6, lambda x: x.sin(), lambda x: x.cos(), (x,))


def test_a_node_in_a_branch_has_its_module():
    table = gpuonnx.Session(export(nn.Sequential(Branching()), dynamo=True)).diff(FEEDS).table.set_index("op_type")
    assert table.module["Sin"] == "0" and "x.sin()" in table.source["Sin"]


def test_a_function_belongs_to_the_module_that_calls_it():
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "local": 1]>
        g (float[3] x) => (float[3] y) { [first] a = local.f(x) [second] y = local.f(a) }
        <domain: "local", opset_import: ["": 21]> f (p) => (q) { [neg] q = Neg(p) }""")
    for node, module in zip([*model.graph.node, *model.functions[0].node], "aba", strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", module, "neg"]))
    session = gpuonnx.Session(model)
    assert session.diff().table.query("op_type == 'Neg'").module.tolist() == ["a", "b"]
    assert set(session.profile().totals("scope").scope) == {"a", "b"}


@pytest.mark.parametrize(
    ("trace", "source"),
    [
        ('File "C:\\torch\\net.py", line 3, in f\r\n    y = f(x)\r\n        ^^^^', "net.py:3: y = f(x)"),
        (
            'File "/envs/torch/net.py", line 3, in f\n  File "\\site-packages\\torch\\_ops.py", line 9, in g\n    g()',
            "net.py:3",
        ),
        ("What this node is for (2): see the paper.", None),
    ],
)
def test_stack_traces_of_other_systems(trace, source):
    model = model_of([op("Neg", "x", "y", doc_string=trace)], {"x": rand(0, 3)})
    assert load_graph(model).nodes[0].origin == Origin(None, source)


def test_a_path_in_a_name_is_no_module_unless_torch_wrote_it():
    diff = gpuonnx.Session(demo.MODEL, kernels=[demo.flawed_softmax]).diff()
    assert (diff.culprits[0].module, diff.culprits[0].source) == (None, None)
    assert "From " not in repr(diff)


@pytest.mark.parametrize("provider", ["wgpu", "ort:webgpu"])
def test_a_profile_is_summed_by_module(webgpu, provider):
    with webgpu(encoder(dynamo=True), provider=provider) as session:
        profile = session.profile(FEEDS)
    assert set(profile.totals("scope", depth=1).scope) == {"blocks.0", "blocks.1", "(top)"}
    assert profile.totals("scope").set_index("scope").nodes["blocks.1.attn"] == 6


@pytest.mark.parametrize("options", [{"dynamo": True}, {"dynamo": False, "verbose": True}])
def test_an_anonymized_reproducer_holds_neither(tmp_path, options):
    wrong = gpuonnx.kernel("", "Softmax")(lambda ctx, x, **_: ctx.op("Abs", x))
    written = (
        gpuonnx.Session(encoder(**options), kernels=[wrong]).diff(FEEDS).culprits[0].repro(tmp_path, anonymize=True)
    )
    content = everything_in(tmp_path)
    assert written.anonymous and onnx.load(tmp_path / "model.onnx").graph.node
    assert [text for text in (b"blocks", b"attn", b"exported.py", b"scores.", b"pkg.torch") if text in content] == []
