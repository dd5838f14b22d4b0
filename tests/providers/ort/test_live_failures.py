"""Faults that the WebGPU plugin really has. A release that fixes one fails its test: then find another."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gpuonnx
from gpuonnx.viz.views.tensor_details import TensorDetails
from tests.support.cases import CASES, build, layernorm_chain
from tests.support.graphs import op, rand
from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence
from tests.support.resnet import resnet_50

pytestmark = pytest.mark.slow

FUSED = (
    "ReduceMean_mean Sub_centered Pow_squared ReduceMean_variance Add_padded Sqrt_deviation Div_unit Mul_scaled Add_y"
)
FAILURES = {
    "softmax_opset11_flattens_trailing_axes": ("error", "Softmax_y", "Cannot reduce shape", "fails too"),
    "pow_negative_base_whole_exponent": ("error", "Pow_y", "hash_map", "fails too"),
    "resize_cubic_antialias_downscale": ("error", "Resize_y", "NOT implemented", "fails too"),
    "matmul_empty_inner_dimension": ("error", "MatMul_y", "process crashed", "fails too"),
    "softmax_fp16_long_flat_row": ("mismatch", "Softmax_y", "180,002 zero", "wrong too"),
    "layernorm_decomposed_fp16_outlier": ("overflow", "Pow_squared", "overflows float16", "overflows too"),
    "matmul_fp16_long_inner_dimension": ("mismatch", "MatMul_y", "where the CPU gives 4096.0", "wrong too"),
    "layernorm_decomposed_large_mean": ("mismatch", FUSED, "into: LayerNormalization", "clean is 'basic'"),
}


def surrounded(model, feeds):
    """The model with healthy nodes before, beside and after its own."""
    graph = onnx.ModelProto.FromString(model.SerializeToString()).graph
    own = list(graph.node)
    before = [op("Neg", f"outer_{name}", name) for name in feeds]
    beside = [op("MatMul", "side side_w", "side_a"), op("Tanh", "side_a", "side_b"), op("Add", "side side_b", "side_y")]
    after = [op("Abs", "y", "size"), op("Neg", "size", "z")]
    nodes = [*before, beside[0], *own[:1], beside[1], *own[1:], *after, beside[2]]
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer} | {"side_w": rand(0, 8, 8)}
    outer = {f"outer_{name}": -value for name, value in feeds.items()} | {"side": rand(1, 4, 8)}
    return build(nodes, outer, weights, outputs="z side_y", opset=model.opset_import[0].version)


@pytest.mark.parametrize("setting", [lambda *case: case, surrounded], ids=["alone", "surrounded"])
@pytest.mark.parametrize("name", FAILURES)
def test_each_gives_its_finding_and_no_other(webgpu, name, setting):
    verdict, nodes, *phrases = FAILURES[name]
    model, feeds = setting(*CASES[name]())
    diff = webgpu(model).diff(feeds)
    assert [(finding.verdict, finding.nodes) for finding in diff.culprits] == [(verdict, nodes.split())], diff
    assert (diff.table.placement[diff.table.placement != "host"] == "gpu").all(), diff
    for phrase in [
        *phrases,
        "Second opinion: wgpu on",
        "points to the model" if verdict == "overflow" else "provider.",
    ]:
        assert phrase in diff.culprits[0].message


def fused_layer_norm(tag):
    nodes = [*layernorm_chain("x", "unit"), op("Mul", "unit gain", "scaled"), op("Add", "scaled bias", "y")]
    shared = {"x", "two", "eps", "gain", "bias"}
    for node in nodes:
        node.name += tag
        for names in (node.input, node.output):
            names[:] = [name if name in shared else name + tag for name in names]
    nodes[0].input[0] = nodes[1].input[0] = f"x{tag}"
    return nodes


def test_one_pass_finds_a_failing_node_and_each_failing_group(webgpu):
    model, feeds = CASES["layernorm_decomposed_large_mean"]()
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    nodes = [op("Softmax", "odd", "soft", axis=1), *fused_layer_norm("1"), *fused_layer_norm("2")]
    feeds = {"odd": rand(0, 2, 3, 4, 5), "x1": feeds["x"], "x2": feeds["x"] + 1}
    diff = webgpu(build(nodes, feeds, weights, "soft y1 y2", opset=11)[0]).diff(feeds)
    found = [(finding.node, len(finding.nodes)) for finding in diff.culprits]
    assert found == [("Softmax_soft", 1), ("Add_y1", 9), ("Add_y2", 9)], diff


def test_the_inspector_shows_the_fused_result_and_not_the_right_one(webgpu):
    model, feeds = CASES["layernorm_decomposed_large_mean"]()
    diff = webgpu(model).diff(feeds)
    view = TensorDetails(diff._view_model, "y", "own", 0)
    assert view.summary()["labels"] == ["GPU, as one model", "GPU, node by node"]
    assert np.abs(view._got - diff.reference["y"]).max() > 50 * np.abs(diff.trace["y"] - diff.reference["y"]).max()


def test_the_fused_fault_is_gone_at_the_level_named(webgpu):
    model, feeds = CASES["layernorm_decomposed_large_mean"]()
    assert webgpu(model, optimization="basic").diff(feeds).ok


def test_a_node_that_fails_only_alone_says_so(webgpu):
    """onnxruntime folds a node of constants on the CPU, so the provider's kernel never runs."""
    nodes = [op("Softmax", "w", "soft", axis=1), op("Add", "x soft", "y")]
    model, feeds = build(nodes, {"x": rand(0, 5)}, {"w": rand(1, 2, 3, 4, 5)}, opset=11)
    (finding,) = webgpu(model).diff(feeds).culprits
    assert finding.node == "Softmax_soft"
    assert "The whole model does not show this" in finding.message


def test_run_names_the_node_that_crashes_and_the_session_lives_on(webgpu):
    nodes = [op("MatMul", "a b", "product"), op("Neg", "product", "y")]
    model, feeds = build(nodes, {"a": rand(0, 5, 2), "b": rand(1, 2, 7)}, dims={"a": [5, "k"], "b": ["k", 7]})
    session = webgpu(model)
    with pytest.raises(gpuonnx.NodeError, match="crashed") as raised:
        session.run(None, {"a": feeds["a"][:, :0], "b": feeds["b"][:0]})
    assert raised.value.node == "MatMul_product"
    np.testing.assert_allclose(session.run(None, feeds)[0], -feeds["a"] @ feeds["b"], atol=1e-6)


def test_a_wrong_shape_is_blamed_and_not_the_node_that_onnxruntime_names(webgpu):
    """The plugin reverses this slice, which must be empty, and the Add after it then fails."""
    model, feeds = CASES["slice_reverse_to_int64_max"]()
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    nodes = [model.graph.node[0], op("Add", "part none", "y")]
    model, feeds = build(nodes, feeds | {"none": np.zeros((1, 0), np.float32)}, weights, dims={"none": [1, "n"]})
    session = webgpu(model)
    (finding,) = session.diff(feeds).culprits
    assert (finding.node, finding.verdict) == ("Slice_part", "mismatch")
    assert "The whole model fails with a different error" in finding.message
    with pytest.raises(gpuonnx.NodeError) as raised:
        session.run(None, feeds)
    assert raised.value.node == "Slice_part"


def test_a_failure_to_load_is_pinned_to_its_node(webgpu):
    nodes = [op("Neg", "x", "a"), op("Abs", "a", "b"), op("Exp", "b", "c"), op("Neg", "c", "y")]
    model, feeds = build(nodes, {"x": rand(0, 3)})
    model.graph.value_info.append(helper.make_tensor_value_info("c", onnx.TensorProto.INT64, [3]))
    (finding,) = webgpu(model).diff(feeds).culprits
    assert (finding.verdict, finding.nodes) == ("error", ["Exp_c"])
    assert "cannot be loaded" in finding.message
    assert finding.cpu_rejects


@pytest.mark.parametrize("flaw", ["ir_version", "opset", "names"])
def test_a_file_that_onnxruntime_will_not_load_is_checked_and_no_node_is_blamed(webgpu, flaw):
    model, feeds = build([op("Neg", "x", "a"), op("Abs", "a", "y")], {"x": rand(0, 3)})
    model.ir_version = 99 if flaw == "ir_version" else model.ir_version
    model.opset_import[0].version = onnx.defs.onnx_opset_version() if flaw == "opset" else 21
    model.graph.node[1].name = "Neg_a" if flaw == "names" else "Abs_y"
    session = webgpu(model)
    diff = session.diff(feeds)
    assert (diff.culprits, diff.coverage) == ([], 1)
    assert "onnxruntime cannot load the whole model, even on the CPU" in repr(diff)
    if flaw == "opset":
        with pytest.warns(UserWarning, match="run node by node, since as a whole it cannot be loaded: ONNX Runtime"):
            assert session.run(None, feeds)[0].tolist() == abs(feeds["x"]).tolist()


def test_a_failure_that_no_group_shows_is_reported_once_for_the_whole_graph(webgpu, monkeypatch):
    def fail(*arguments):
        raise gpuonnx.ProviderError("out of memory")

    monkeypatch.setattr("gpuonnx.providers.ort.provider.OrtProvider.run_original", fail)
    model, feeds = build([op("Neg", "x", "a"), op("Abs", "a", "y")], {"x": rand(0, 3)})
    (finding,) = webgpu(model).diff(feeds).culprits
    assert (finding.verdict, len(finding.nodes), finding.cpu_rejects) == ("error", 2, False)
    assert "no smaller group shows it" in finding.message


def test_an_ill_conditioned_row_does_not_excuse_the_others(webgpu):
    model, feeds = CASES["layernorm_decomposed_large_mean"]()
    feeds["x"][0, 0] = 1000
    assert [finding.nodes for finding in webgpu(model).diff(feeds).culprits] == [FUSED.split()]


def test_a_tolerance_reaches_groups(webgpu):
    model, feeds = CASES["layernorm_decomposed_large_mean"]()
    assert webgpu(model).diff(feeds, rtol=0.5).ok


def test_keeping_the_faulty_node_on_the_cpu_blames_no_other(webgpu):
    model, feeds = surrounded(*CASES["matmul_fp16_long_inner_dimension"]())
    diff = webgpu(model, on_cpu=["MatMul_y"]).diff(feeds)
    assert diff.ok, diff
    assert "The whole model, where on_cpu has no effect, is off by" in repr(diff)


def test_a_culprit_is_not_credited_with_an_output_that_it_does_not_reach(webgpu):
    model, feeds = CASES["layernorm_decomposed_large_mean"]()
    dead, more = CASES["matmul_fp16_long_inner_dimension"]()
    model.graph.node.insert(0, op("MatMul", "a b", "unused"))
    model.graph.input.extend(dead.graph.input)
    first, second = webgpu(model).diff(feeds | more).culprits
    assert (first.node, second.node) == ("MatMul_unused", "Add_y")
    assert "does not show this" in first.message


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        ([op("Log", "x", "y")], 1 + rand(0, 99, scale=1e-3)),
        ([op("Tanh", "x", "a"), op("Sin", "a", "y")], rand(0, 99, scale=1e-3)),
        ([op("Neg", "x", "a"), op("Cast", "a", "y", to=onnx.TensorProto.BFLOAT16)], rand(0, 9)),
    ],
)
def test_small_healthy_models_raise_no_alarm(webgpu, nodes, x):
    diff = webgpu(build(nodes, {"x": x})[0]).diff({"x": x})
    assert diff.ok, diff


@pytest.mark.parametrize("name", ["minilm", "minilm-int8", "resnet-50"])
def test_healthy_real_models_raise_no_alarm(webgpu, name):
    if name == "resnet-50":
        diff = webgpu(resnet_50()).diff({"image": rand(0, 1, 3, 32, 32)})
    else:
        diff = webgpu(downloaded(name)).diff(padded_sentence())
    assert diff.ok, diff
    assert diff.coverage > 0.8
    assert "The whole model, at optimization 'all', agrees" in repr(diff)
