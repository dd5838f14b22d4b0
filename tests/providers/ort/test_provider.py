import sys

import numpy as np
import onnx
import pytest
from onnx import parser

import gpuonnx
from gpuonnx import demo
from gpuonnx.cli import main
from gpuonnx.providers.ort.device_selection import choose
from gpuonnx.providers.ort.provider import OrtProvider
from gpuonnx.providers.ort.worker import Runtime
from tests.runtime import test_control_flow as control
from tests.support.cases import CASES
from tests.support.graphs import blamed, model_of, one_node, op, rand, verdicts
from tests.support.lowered import replace_execute


def test_run_trace_and_diff_work_as_on_wgpu(webgpu):
    with webgpu(demo.MODEL, provider="WebGpuExecutionProvider") as session:
        expected = gpuonnx.Session(demo.MODEL, "cpu").trace()
        np.testing.assert_allclose(session.run(None, expected.feeds)[0], expected["hidden"], atol=1e-5)
        assert list(session.trace()) == list(expected)
        diff = session.diff(patch={"/attention/Softmax_output": lambda x: x * 1.001})
    assert blamed(diff) == [("/attention/Softmax", "mismatch")]
    assert (diff.provider, diff.coverage) == ("ort:webgpu", 1)
    assert "Second opinion" not in diff.culprits[0].message
    assert any("webgpu" in library["path"] for library in diff.environment["libraries"])


def test_bodies_and_random_nodes_raise_no_alarm(webgpu):
    diff = webgpu(parser.parse_model(control.HEADER + control.LOOP)).diff(control.loop_feeds(3))
    assert diff.ok, diff
    assert verdicts(diff)["loop/iteration 2/grow"] == "ok"
    feeds = {"x": rand(0, 9)}
    diff = webgpu(model_of([op("RandomNormalLike", "x", "noise"), op("Add", "x noise", "y")], feeds)).diff(feeds)
    assert diff.ok, diff
    assert "its outputs cannot be compared" in repr(diff)


def test_a_node_that_onnxruntime_puts_on_the_cpu_is_unchecked(webgpu):
    model, feeds = CASES["int64_values_beyond_32_bits"]()
    session = webgpu(model)
    diff = session.diff(feeds)
    assert (diff.ok, set(diff.table.placement), set(diff.table.verdict)) == (False, {"cpu"}, {"unchecked"})
    assert "kernel not found in registries for Op type: Sub" in diff.table.reason[0]
    with pytest.warns(UserWarning, match="2 nodes fell back to the CPU"):
        session.run(None, feeds)


@pytest.mark.parametrize("provider", ["ort:cpu", "CPUExecutionProvider", "ort:azure"])
def test_a_classic_provider_that_leaves_all_to_the_cpu_is_no_pass(provider):
    diff = gpuonnx.Session(demo.MODEL, provider).diff()
    assert (diff.ok, diff.coverage, diff.culprits) == (False, 0, [])


def test_provider_options_reach_the_provider(webgpu):
    with pytest.raises(gpuonnx.ProviderError, match=r"(?s)fails to start.*sideways"):
        webgpu(demo.MODEL, provider_options={"preferredLayout": "sideways"})


def test_options_under_which_nothing_runs_blame_no_node(webgpu):
    with pytest.raises(gpuonnx.ProviderError, match="fails to start"):
        webgpu(demo.MODEL, session_config={"session.load_model_format": "ORT"})


def test_a_node_that_an_option_sends_to_the_cpu_is_unchecked(webgpu):
    diff = webgpu(demo.MODEL, provider_options={"forceCpuNodeNames": "/attention/Softmax"}, timeout=np.inf).diff()
    assert verdicts(diff)["/attention/Softmax"] == "unchecked"


def test_a_model_file_that_changes_under_the_session_is_refused(tmp_path):
    onnx.save(one_node("Neg", rand(0, 3))[0], tmp_path / "model.onnx")
    session = gpuonnx.Session(tmp_path / "model.onnx", "ort:cpu")
    onnx.save(one_node("Sqrt", rand(0, 3))[0], tmp_path / "model.onnx")
    with pytest.raises(gpuonnx.ModelError, match="has changed"):
        session.run(None, rand(0, 3))


def test_devices_are_chosen_among_the_providers_own(webgpu):
    assert webgpu(demo.MODEL, adapter=0).diff().ok
    with pytest.raises(gpuonnx.AdapterError, match=r"(?s)No device of WebGpuExecutionProvider.*0: "):
        webgpu(demo.MODEL, adapter="no such")


def test_a_custom_op_library_serves_the_provider_and_the_reference(webgpu):
    extensions = pytest.importorskip("onnxruntime_extensions", reason="needs `uv sync --group ci`")
    feeds = {"x": rand(0, 2, 2)}
    model = model_of([op("NegPos", "x", "below above", domain="ai.onnx.contrib"), op("Neg", "above", "y")], feeds)
    assert not webgpu(model).diff(feeds).ok
    diff = webgpu(model, custom_op_libraries=[extensions.get_library_path()]).diff(feeds)
    assert verdicts(diff) == {"NegPos_below": "unchecked", "Neg_y": "ok"}, diff
    np.testing.assert_array_equal(diff.trace["y"], -np.maximum(feeds["x"], 0))


def test_repeats_that_disagree_are_reported(webgpu, monkeypatch):
    """No race can be had on demand, so noise is added to what the real provider returns."""
    random, execute, run = np.random.default_rng(0), OrtProvider.execute, OrtProvider.run_original

    def noisy(values):
        return values * np.float32(random.uniform(1.1, 2))

    def racing_node(*arguments):
        return [type(held)(noisy(held.value)) for held in execute(*arguments)]

    replace_execute(monkeypatch, racing_node)
    monkeypatch.setattr(OrtProvider, "run_original", lambda *arguments: list(map(noisy, run(*arguments))))
    model, feeds = one_node("Neg", rand(0, 4))
    summary = repr(webgpu(model).diff(feeds))
    assert "A repeat on the same inputs disagrees" in summary
    assert "Two runs of the whole model on the same inputs disagree" in summary


def test_the_command_line_takes_the_provider(webgpu, tmp_path, capsys):
    onnx.save(CASES["softmax_opset11_flattens_trailing_axes"]()[0], tmp_path / "model.onnx")
    arguments = ["--provider", "ort:webgpu", "--optimization", "basic", "--option", "preferredLayout=NCHW"]
    assert main(["diff", str(tmp_path / "model.onnx"), *arguments, "--html", str(tmp_path / "report.html")]) == 1
    assert "Cannot reduce shape" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"provider": "ort:dml"}, "has no provider 'ort:dml'. It has .*ort:cpu.* Install onnxruntime-directml"),
        ({"provider": "ort:cudaa"}, "Did you mean 'cuda'"),
        ({"provider": "ort:cpu", "optimization": "most"}, "must be one of 'none'"),
        ({"provider": "ort:cpu", "timeout": 0}, "seconds above 0"),
        ({"provider": "ort:cpu", "custom_op_libraries": ["none.dll"]}, "none.dll does not exist"),
        ({"provider": "ort:cpu", "custom_op_libraries": [__file__]}, "fails to start"),
        ({"provider": "ort:cpu", "kernels": [demo.flawed_softmax]}, "custom_op_libraries"),
        ({"provider": "wgpu", "provider_options": {"a": 1}}, "is for ONNX Runtime"),
    ],
)
def test_what_cannot_start_says_why(options, cause):
    with pytest.raises(gpuonnx.Error, match=cause):
        gpuonnx.Session(demo.MODEL, **options)


def test_without_onnxruntime_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(gpuonnx.ProviderError, match="Install onnxruntime-gpu"):
        gpuonnx.Session(demo.MODEL, "ort:cuda")


@pytest.mark.parametrize("version", ["1.23.2", "1.9.0"])
def test_a_build_older_than_the_oldest_supported_is_refused(tmp_path, monkeypatch, version):
    """Only the worker imports the stub: the CPU reference has the real module already."""
    gpuonnx.Session(demo.MODEL, "cpu")
    (tmp_path / "onnxruntime.py").write_text(f"__version__ = {version!r}\ndisable_telemetry_events = list\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(gpuonnx.ProviderError, match=rf"onnxruntime {version} is too old.* 1\.24 or later"):
        gpuonnx.Session(demo.MODEL, "ort:cpu")


def survey_of(*providers, devices=()):
    return {"available": providers, "plugins": [], "devices": devices}


def test_classic_providers_get_their_device_and_companions():
    """These builds cannot be installed beside the one under test, so their surveys are written out."""
    gpus = [
        {"provider": "DmlExecutionProvider", "options": {"device_id": str(at)}, "name": name, "ids": (0, 0)}
        | {"vendor": name.split()[0], "type": "GPU"}
        for at, name in enumerate(["Intel Iris", "AMD Radeon"])
    ]
    chosen = choose("ort:directml", "radeon", {}, survey_of("DmlExecutionProvider", devices=gpus))
    assert (chosen.providers, chosen.device) == ([("DmlExecutionProvider", {"device_id": "1"})], "AMD Radeon (GPU)")
    nvidia = survey_of("TensorrtExecutionProvider", "CUDAExecutionProvider")
    assert choose("ort:tensorrt", 1, {"trt_fp16_enable": True}, nvidia).providers == [
        ("TensorrtExecutionProvider", {"trt_fp16_enable": "True", "device_id": "1"}),
        ("CUDAExecutionProvider", {"device_id": "1"}),
    ]


def test_directml_gets_the_options_that_it_requires():
    import onnxruntime

    runtime = Runtime()
    runtime._ort = onnxruntime
    options = runtime._options("extended", {"providers": [("DmlExecutionProvider", {})], "config": {}})
    assert not options.enable_mem_pattern
    assert options.execution_mode == onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
