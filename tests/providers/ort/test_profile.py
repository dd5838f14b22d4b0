"""The profile of ONNX Runtime's real WebGPU plugin, which has no kernel for Sum or Celu."""

import onnx
import pytest
from onnx import parser

import gpuonnx
from tests.support.graphs import ints, model_of, one_node, op, rand
from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence


def placements(profile):
    return dict(zip(profile.nodes.node, profile.nodes.placement, strict=True))


def copies(profile):
    return sorted(profile.transfers[["tensor", "direction", "bytes", "fallback"]].values.tolist())


def test_real_placement_copies_and_simulated_memory(webgpu):
    feeds = {"x": rand(0, 4, 25)}
    nodes = [
        op("Neg", "x", "a"),
        op("Abs", "a", "b"),
        op("Sum", "a b", "c"),
        op("Relu", "c", "d"),
        op("Celu", "d", "e"),
        op("Identity", "e", "f"),
        op("Exp", "f", "y"),
    ]
    with webgpu(model_of(nodes, feeds, dims={"x": ["n", 25]})) as session:
        profile, growth = session.profile(feeds), session.growth([feeds, {"x": rand(0, 40, 25)}])
    assert list(profile.nodes.placement) == ["gpu", "gpu", "cpu", "gpu", "cpu", "host", "gpu"]
    assert list(profile.partitions.nodes) == [2, 1, 1, 1, 1]
    assert copies(profile) == [
        ["a", "download", 400, "Sum_c"],
        ["b", "download", 400, "Sum_c"],
        ["c", "upload", 400, "Sum_c"],
        ["d", "download", 400, "Celu_e"],
        ["e", "upload", 400, "Celu_e"],
        ["x", "upload", 400, ""],
        ["y", "download", 400, ""],
    ]
    assert profile.fallbacks[["op_type", "copies"]].values.tolist() == [["Sum", 3], ["Celu", 2]]
    assert profile.fallbacks.reason[0].endswith("kernel not found in registries for Op type: Sum (float32, opset 21)")

    assert profile.nodes.query("placement == 'gpu'").gpu_ms.isna().all()
    assert profile.transfers.ms.isna().all()
    assert "no true GPU time" in repr(profile)
    assert profile.policies().simulated.all()
    assert (profile.memory().peak_live, profile.memory().peak_reserved) == (2 * 400, 2 * 512)
    assert profile.memory("ort:dml").peak_reserved == 2 * 65536
    assert list(growth.table.query("policy == 'ort:webgpu (simulated)'").peak_reserved) == [1024, 1024 + 2 * 4096]


@pytest.mark.parametrize("is_named", [True, False], ids=["named", "unnamed with external data"])
def test_nodes_are_followed_through_fusion_and_a_change_of_layout(webgpu, is_named, tmp_path):
    feeds = {"x": rand(0, 1, 4, 8, 8)}
    nodes = [
        op("Conv", "x w", "a"),
        op("BatchNormalization", "a s s s s", "b"),
        op("Relu", "b", "c"),
        op("Celu", "c", "d"),
        op("Conv", "d w", "e"),
        op("MaxPool", "e", "y", kernel_shape=[2, 2]),
    ]
    for node in nodes:
        node.name *= is_named
    model = model_of(nodes, feeds, {"w": rand(1, 4, 4, 1, 1), "s": abs(rand(2, 4)) + 1})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=not is_named, size_threshold=0)
    with webgpu(tmp_path / "model.onnx") as session:
        profile = session.profile(feeds)
    table, celu = profile.nodes, "Celu_d" if is_named else "Celu_3"
    assert list(table.op_type) == [node.op_type for node in nodes]
    assert list(table.placement) == ["gpu", "gpu", "gpu", "cpu", "gpu", "gpu"]
    assert table.ran_as[0] == table.ran_as[1] == table.ran_as[2] != table.ran_as[4]
    assert copies(profile)[:2] == [["c", "download", 1024, celu], ["d", "upload", 1024, celu]]


def test_a_fallback_within_a_function_is_not_lost(webgpu):
    text = """<ir_version: 10, opset_import: ["": 21, "local": 1]>
    g (float[4] x) => (float[4] y) { [call] y = local.F(x) }
    <domain: "local", opset_import: ["": 21]> F (p) => (r) { q = Abs(p) c = Celu(q) r = Relu(c) }"""
    with webgpu(parser.parse_model(text)) as session:
        profile = session.profile()
    assert list(profile.nodes.placement) == ["gpu", "cpu", "gpu"]
    assert profile.fallbacks[["op_type", "copies"]].values.tolist() == [["Celu", 2]]
    assert profile.fallbacks["first"][0].startswith("call/(")


def test_minilm_agrees_with_onnxruntimes_own_record_of_placement(webgpu):
    feeds = padded_sentence(length=8, tokens=6)
    with webgpu(downloaded("minilm")) as session, pytest.warns(UserWarning, match="4 nodes fell back"):
        profile = session.profile(feeds)
        session.run(None, feeds)
        recorded = set(session._provider.on_cpu)
    nodes = profile.nodes
    assert sorted(nodes.node) == sorted(node.name for node in onnx.load(downloaded("minilm")).graph.node)
    assert set(nodes.node[nodes.placement == "cpu"]) <= recorded <= set(nodes.node[nodes.placement != "gpu"])
    assert nodes.placement.value_counts()[["gpu", "cpu"]].tolist() == [316, 4]
    norms = nodes[nodes.ran_as.str.startswith("LayerNormalization")]
    assert list(norms.groupby("ran_as").size()) == [9] * 13


def test_a_model_that_fails_names_its_node():
    model, feeds = one_node("Gather", rand(0, 3), ints(7))
    with gpuonnx.Session(model, "ort:cpu") as session, pytest.raises(gpuonnx.NodeError) as raised:
        session.profile(feeds)
    assert raised.value.node == "Gather_y"


def test_on_cpu_is_refused():
    session = gpuonnx.Session(gpuonnx.demo.MODEL, "ort:cpu", on_cpu=["Softmax"])
    with session, pytest.raises(gpuonnx.InputError, match="on_cpu cannot change"):
        session.profile()


def test_the_cpu_provider_has_no_fallback():
    with gpuonnx.Session(gpuonnx.demo.MODEL, "ort:cpu") as session:
        profile = session.profile()
    assert (list(profile.partitions.placement), len(profile.fallbacks), len(profile.transfers)) == (["cpu"], 0, 0)
    assert profile.nodes.cpu_ms.sum() > 0


def test_a_session_with_graph_capture_is_profiled_without_it(webgpu):
    model, feeds = one_node("Neg", rand(0, 3))
    with webgpu(model, provider_options={"enableGraphCapture": 1}) as session:
        profile = session.profile(feeds)
    assert placements(profile) == {"Neg_y": "gpu"}
    assert "without IO binding and graph capture" in repr(profile)
