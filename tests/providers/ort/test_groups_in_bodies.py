"""The plugin's fused LayerNormalization is wrong for a large mean. Here that fusion is inside control flow."""

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx.viz.views.tensor_details import TensorDetails
from tests.support.graphs import rand

pytestmark = pytest.mark.slow

STEPS = {
    "mean": "ReduceMean<axes = [-1]>({x})",
    "centered": "Sub({x}, mean{n})",
    "squared": "Pow(centered{n}, two{n})",
    "variance": "ReduceMean<axes = [-1]>(squared{n})",
    "padded": "Add(variance{n}, eps{n})",
    "deviation": "Sqrt(padded{n})",
    "unit": "Div(centered{n}, deviation{n})",
    "scaled": "Mul(unit{n}, gain{n})",
    "shifted": "Add(scaled{n}, bias{n})",
}
CONSTANTS = {
    "two": "float {2}",
    "eps": "float {1e-5}",
    "gain": "float[8] {1, 2, 1, 2, 1, 2, 1, 2}",
    "bias": "float[8] {0, 0, 0, 0, 1, 1, 1, 1}",
}
FEEDS = {"x": rand(0, 16, 8) + 1000, "c": np.array(True)}


def constants(n=""):
    return "\n".join(f"{name}{n} = Constant<value = {value}>()" for name, value in CONSTANTS.items())


def steps(x, n="", part=slice(None)):
    return "\n".join(f"[{name}{n}] {name}{n} = {call.format(x=x, n=n)}" for name, call in list(STEPS.items())[part])


def norm(x, n=""):
    """Gives `shifted<n>`."""
    return f"{constants(n)}\n{steps(x, n)}"


def branch(name, nodes, result):
    return f"""[{name}] {name}_y = If(c) <
        then_branch = t () => (float[16, 8] {name}_t) {{ {nodes} {name}_t = Neg({result}) }},
        else_branch = e () => (float[16, 8] {name}_e) {{ {name}_e = Abs(x) }}>"""


def model(nodes, result, functions="", opset=13):
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": {opset}, "local": 1]>
        g (float[16, 8] x, bool c) => (float[16, 8] y) {{ {nodes} y = Neg({result}) }} {functions}""")


def paths(prefix, n=""):
    return [f"{prefix}{name}{n}" for name in STEPS]


# Its first iteration has a small mean, and is right.
LOOP = f"""trips = Constant<value = int64 {{3}}>() start = Sin(x)
    [loop] last = Loop(trips, c, start) <body = b (int64 i, bool go, float[16, 8] v) => (bool more, float[16, 8] w) {{
        more = Identity(go) {norm("v")} w = Add(shifted, x) }}>
    result = Sub(last, x)"""
HALF = f"""<domain: "local", opset_import: ["": 13]>
    Center (v) => (centered) {{ {steps("v", part=slice(2))} }}"""
WRAPPED = {
    "nested": (
        model(constants() + branch("outer", branch("inner", steps("x"), "shifted"), "inner_y"), "outer_y"),
        paths("outer/then_branch/inner/then_branch/"),
    ),
    "loop": (model(LOOP, "result"), paths("loop/iteration 1/")),
    "across a function": (
        model(f"{constants()} [call] centered = local.Center(x) {steps('x', part=slice(2, None))}", "shifted", HALF),
        paths("call/")[:2] + paths("")[2:],
    ),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_the_group_is_found_saved_shown_and_reproduced(webgpu, tmp_path, name):
    wrapped, nodes = WRAPPED[name]
    diff = webgpu(wrapped).diff(FEEDS, capture=[])
    assert [(finding.cause, finding.nodes) for finding in diff.culprits] == [("fusion", nodes)], diff
    assert "into: LayerNormalization." in diff.culprits[0].message
    assert diff.culprits[0].impact == pytest.approx(diff.outputs.error[0], 0.3)
    assert ("It is wrong in 2 of the 3 iterations." in diff.culprits[0].message) == (name == "loop")
    diff.save(tmp_path / "saved")
    loaded = gpuonnx.load(tmp_path / "saved")
    assert loaded.culprits == diff.culprits
    view = TensorDetails(loaded._view_model, nodes[-1], "own", 0)
    assert view.summary()["labels"] == ["GPU, as one model", "GPU, node by node"]
    loaded.to_html(tmp_path / "report.html")
    reproducer = loaded.culprits[0].repro(tmp_path / "bug", anonymize=name == "nested")
    assert "Reproduced with 9 nodes" in reproducer.message


def test_a_fusion_that_fails_in_a_branch(webgpu, tmp_path, monkeypatch):
    """The fused kernel refuses a scale that is broadcast."""
    monkeypatch.setitem(CONSTANTS, "gain", "float[1] {2}")
    monkeypatch.setitem(CONSTANTS, "bias", "float[1] {1}")
    diff = webgpu(model(branch("if", norm("x"), "shifted"), "if_y")).diff(FEEDS | {"x": rand(0, 16, 8)})
    (finding,) = diff.culprits
    assert (finding.verdict, finding.cause, finding.nodes) == ("error", "fusion", paths("if/then_branch/"))
    assert "Reproduced with 9 nodes" in finding.repro(tmp_path / "bug").message


def test_the_workaround_knows_the_nodes_by_their_own_names(webgpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    diff = webgpu(WRAPPED["loop"][0]).diff(FEEDS)
    assert diff.workaround().optimization == "basic"
    monkeypatch.setattr("gpuonnx.fixes.workaround.search.OPTIMIZATION_LEVELS", ("all",))
    found = diff.workaround()
    assert found.on_cpu and set(found.on_cpu) <= set(STEPS), found
    assert found.error_after < 1e-3 < found.error_before


def test_a_failing_node_in_the_branch_hides_no_group(webgpu):
    nodes = f"""shape = Constant<value = int64[4] {{2, 8, 8, 1}}>() cube = Reshape(x, shape)
        [soft] soft = Softmax<axis = 1>(cube) total = ReduceSum<keepdims = 0>(soft)
        {norm("x", "1")} far = Add(x, shifted1) {norm("far", "2")} sum = Add(shifted2, total)"""
    diff = webgpu(model(branch("if", nodes, "sum"), "if_y", opset=11)).diff(FEEDS)
    expected = [["if/then_branch/soft"], paths("if/then_branch/", "1"), paths("if/then_branch/", "2")]
    assert [finding.nodes for finding in diff.culprits] == expected, diff


def test_nodes_that_an_if_keeps_apart_are_not_fused_by_the_search(webgpu):
    nodes = f"{steps('x', part=slice(2))} " + branch(
        "if", f"{constants()} {steps('x', part=slice(2, None))} {norm('x', '2')} sum = Add(shifted, shifted2)", "sum"
    )
    diff = webgpu(model(nodes, "if_y")).diff(FEEDS)
    assert [finding.nodes for finding in diff.culprits] == [paths("if/then_branch/", "2")], diff


def test_a_fault_that_needs_the_if_stays_with_it(webgpu):
    """onnxruntime inlines the branch of a constant condition, and then fuses across its border."""
    late = branch("if", f"{constants()} {steps('x', part=slice(2, None))}", "shifted").replace("If(c)", "If(yes)")
    nodes = f"yes = Constant<value = bool {{1}}>() {steps('x', part=slice(2))} {late}"
    (finding,) = webgpu(model(nodes, "if_y")).diff(FEEDS).culprits
    assert finding.nodes == ["mean", "centered", "if"]
    assert "without the control flow around it" in finding.message
