"""Session config entries, IO binding and graph capture, on the real WebGPU provider."""

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx.fixes.repro.anonymize import private_settings
from gpuonnx.graph.io.load import load_graph
from gpuonnx.providers.ort.settings import BY_NAME, OrtSettings
from gpuonnx.runtime.provider.abilities import Switch
from tests.support.graphs import assert_passes, ints, model_of, op, rand
from tests.support.reported_cases import graph_capture_replay

CAPTURE = {"enableGraphCapture": True}
NO_FALLBACK = "session.disable_cpu_ep_fallback"


def test_session_config_reaches_each_node_and_the_whole_model(webgpu):
    feeds = {"x": rand(1, 4)}
    model = model_of([op("Exp", "x", "first"), op("Exp", "first", "y")], feeds)
    with webgpu(model, session_config={"session.name_based_layer_assignment": "cpu(Exp_first)"}) as session:
        assert list(session.diff(feeds).table.placement) == ["cpu", "gpu"]
        assert session._provider.on_cpu == ["Exp_first"]
    with pytest.raises(gpuonnx.InputError, match="session_config must map"):
        webgpu(model, session_config=["a=1"])


@pytest.mark.slow
def test_a_captured_graph_is_replayed_on_each_sample(webgpu):
    model, samples = graph_capture_replay()
    with webgpu(model, provider_options=CAPTURE) as session:
        diffs = list(session.diff(samples=samples).samples.values())
    for diff in diffs:
        assert_passes(diff)
    assert "first to capture its graph" in str(diffs[0])
    assert all("as a replay of the graph that an earlier run captured" in str(diff) for diff in diffs[1:])


@pytest.mark.parametrize("how", [{"provider_options": CAPTURE}, {"io_binding": True}])
def test_bound_runs_follow_new_values_and_new_shapes(webgpu, how):
    model = model_of([op("Exp", "x", "y")], {"x": rand(0, 2, 3)}, dims={"x": ["n", 3]})
    with webgpu(model, **how) as session:
        samples = [rand(seed, rows, 3) for seed, rows in enumerate([2, 2, 5, 2, 5])]
        outputs = [session.run(None, {"x": x})[0] for x in samples]
    for x, y in zip(samples, outputs, strict=True):
        np.testing.assert_allclose(y, np.exp(x), rtol=1e-5)


@pytest.mark.slow
def test_a_value_frozen_into_the_captured_graph_is_found_reproduced_and_worked_around(webgpu, tmp_path):
    """Slice reads its bounds on the host, so a replay keeps those of the first run."""
    samples = [{"x": rand(at, 8), "start": ints(at), "end": ints(at + 3)} for at in (0, 4)]
    model = model_of([op("Slice", "x start end", "part"), op("Exp", "part", "y")], samples[0])
    with webgpu(model, io_binding=True) as session:
        assert session.diff(samples=samples).ok
    with webgpu(model, provider_options=CAPTURE) as session:
        diff = session.diff(samples=samples)
    assert diff.samples[0].ok
    (finding,) = diff.samples[1].culprits
    assert finding.cause == "earlier_run"
    assert "as a replay" in finding.message
    assert "It is right without graph capture" in finding.message
    assert finding.repro(tmp_path / "bug").reproduced
    workaround = diff.workaround()
    assert workaround.provider_options == {"enableGraphCapture": "0"}
    assert "{'enableGraphCapture': '0'})  # the workaround" in workaround.code


def test_only_the_kept_session_gets_the_engine_cache():
    """TensorRT cannot be run here."""
    options = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": "engines", "trt_fp16_enable": "True"}
    options |= {"trt_cuda_graph_enable": "True", "trt_profile_min_shapes": "x:1x3", "storageBufferCacheMode": "simple"}
    settings = OrtSettings([("TensorrtExecutionProvider", options)], session_config={"ep.context_enable": "1"})
    assert (settings.as_shipped().provider_options, settings.as_shipped().session_config) == (options, {})
    assert options.keys() - settings.uncached().provider_options == {"trt_engine_cache_enable", "trt_engine_cache_path"}
    assert list(settings.for_sub_models().provider_options) == ["trt_fp16_enable", "storageBufferCacheMode"]
    assert (settings.uncached().binding, settings.for_sub_models().binding) == (("cuda", 0, True), None)


def test_strings_cannot_be_bound_and_blame_no_node(webgpu):
    feeds = {"text": np.array(["1.5"], object)}
    with pytest.raises(gpuonnx.InputError, match="only numeric tensors, which 'text' is not"):
        webgpu(model_of([op("Cast", "text", "y", to=1)], feeds), io_binding=True)


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"provider_options": CAPTURE}, {"session_config": {NO_FALLBACK: "1"}}])
def test_settings_that_allow_no_fallback_name_the_node_that_falls_back(webgpu, how):
    feeds = {"x": rand(1, 3, 4, 4)}
    model = model_of([op("Relu", "x", "a"), op("Det", "a", "b"), op("Exp", "b", "y")], feeds)
    with webgpu(model, **how) as session:
        diff = session.diff(feeds)
    (finding,) = diff.culprits
    assert (finding.node, finding.cause) == ("Det_b", "provider_error")
    assert "allow no node on the CPU, where onnxruntime places 'Det_b'" in finding.message
    assert "Second opinion" not in finding.message
    workaround = diff.workaround()
    assert list((workaround.provider_options | workaround.session_config).values()) == ["0"]


def test_a_workaround_keeps_the_nodes_that_an_earlier_one_put_on_the_cpu(webgpu):
    feeds = {"x": rand(1, 4)}
    model = model_of([op("Exp", "x", "a"), op("Sin", "a", "b"), op("Cos", "b", "y")], feeds)
    earlier = OrtSettings([("WebGpuExecutionProvider", {})], session_config={BY_NAME: "cpu(Exp_a)"})
    with webgpu(model, session_config=earlier.switched(Switch("", {BY_NAME: "cpu(Cos_y)"})).session_config) as session:
        assert list(session.diff(feeds).table.placement) == ["cpu", "gpu", "cpu"]


def test_a_cache_in_the_session_config_reaches_no_sub_model():
    config = {"ep.openvinoexecutionprovider.cache_dir": "blobs", "ep.x.load_config": '{"CPU": {"CACHE_DIR": "blobs"}}'}
    settings = OrtSettings([("OpenVINOExecutionProvider", {})], session_config=config)
    assert settings.for_sub_models().session_config == {"ep.x.load_config": '{"CPU": {}}'}


@pytest.mark.parametrize(
    ("argument", "value", "is_private"),
    [
        ("session_config", "cpu(anything)", True),
        ("session_config", "1", False),
        ("provider_options", "acme.onnx", True),
        ("provider_options", "secret", True),
        ("provider_options", "NCHW", False),
    ],
)
def test_settings_that_may_hold_a_name_are_not_anonymous(argument, value, is_private):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]> g (bool c, float[2] x) => (y) {
        y = If(c) <then_branch = a () => (p) { [secret_inner] p = Exp(x) }, else_branch = b () => (q) { q = Neg(x) }>
    }""")
    assert private_settings({argument: {"key": value}}, load_graph(model)) == [f"{argument}.key"] * is_private
