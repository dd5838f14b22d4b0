"""How CUDA's kernels and copies reach a profile. tests/integration/cuda.py has the real CUPTI."""

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx.analysis.profile.timeline import lanes
from gpuonnx.providers.ort.client import OrtRuntime
from gpuonnx.providers.ort.profile.gpu_work import kernel_name
from tests.support.graphs import model_of, op, rand


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_ZN11onnxruntime4cuda17_UnaryElementWiseIffNS0_6OP_NegIfEELi256ELi4EEEvPKT_PT0_T1_i", "_UnaryElementWise"),
        ("_ZN7cutlass7Kernel2I20cutlass_80_s1688gemmEEvNT_6ParamsE", "cutlass_80_s1688gemm"),
        ("_Z4fill5Shape", "fill"),
        ("sm80_xmma_gemm_f32f32", "sm80_xmma_gemm_f32f32"),
        ("3x3_conv", "3x3_conv"),
    ],
)
def test_a_kernel_is_shown_by_its_own_name(symbol, name):
    assert kernel_name(symbol) == name


def recording(monkeypatch, record):
    """Gives the WebGPU provider's real profile the GPU work that `record` makes of its events."""
    real = OrtRuntime.profile

    def profile(*arguments):
        runs = real(*arguments)
        return runs._replace(gpu_work=record(runs.events))

    monkeypatch.setattr(OrtRuntime, "profile", profile)


def late_work(events):
    """Each GPU node launches a kernel of a millisecond for each letter of its op type, which runs a second later."""
    work = []
    for event in events:
        middle, op_type = (event["ts"] + event["dur"] / 2) / 1e6, event["args"].get("op_name", "")
        if event["name"] == "model_run":
            work += [(middle, middle + 1, 0.25, "upload", 400), (middle, middle + 2, 0.5, "download", 400)]
        elif event["name"].endswith("_kernel_time") and not op_type.startswith(("Memcpy", "Loop", "Scan")):
            work.append((middle, middle + 1, len(op_type) / 1e3, "kernel", 0, f"_Z{len(op_type)}{op_type}v", (2, 1, 1)))
    return work


def test_work_counts_for_the_node_that_launched_it(webgpu, monkeypatch):
    recording(monkeypatch, late_work)
    feeds = {"x": rand(0, 4, 25)}
    model = model_of([op("Tanh", "x", "a"), op("Identity", "a", "b"), op("Exp", "b", "y")], feeds)
    with webgpu(model) as session:
        profile = session.profile(feeds)
    assert list(profile.nodes.gpu_ms) == pytest.approx([4, 0, 3])
    assert profile.passes[["node", "kernel"]].values.tolist() == [["Tanh_a", "Tanh"], ["Exp_y", "Exp"]]
    assert list(profile.transfers.ms) == [250, 500]
    assert "Time: GPU 7 ms; copies 750 ms." in repr(profile)
    assert profile.plot().axes[0].get_xlabel() == "ms"


@pytest.mark.parametrize(
    ("recorded", "note"),
    [("it is not installed", "needs NVIDIA's CUPTI library, but it is not installed."), ([], "CUPTI recorded no work")],
)
def test_without_records_the_profile_says_why_no_gpu_time_is_known(webgpu, monkeypatch, recorded, note):
    recording(monkeypatch, lambda events: recorded)
    feeds = {"x": rand(0, 4)}
    with webgpu(model_of([op("Exp", "x", "y")], feeds)) as session:
        profile = session.profile(feeds)
    assert profile.nodes.gpu_ms.isna().all()
    assert note in repr(profile)


LOOP = """<ir_version: 8, opset_import: ["": 17]> g (float[4] x) => (float[4] y) <int64 n = {2}> {
    a = Tanh(x)
    b = Loop(n, "", a) <body = g (int64 i, bool c, float[4] v) => (bool d, float[4] w) { d = Identity(c) w = Sin(v) }>
    e = Identity(b)
    y = Exp(e)
}"""
OLD_SCAN = """<ir_version: 3, opset_import: ["": 8]> g (float[1, 2, 4] x) => (float[1, 2, 4] y) {
    y = Scan("", x) <num_scan_inputs = 1, body = turn (float[4] v) => (float[4] w) { w = Sin(v) }>
}"""


@pytest.mark.parametrize(("text", "shape"), [(LOOP, [4]), (OLD_SCAN, [1, 2, 4])], ids=["entered", "shown as one"])
def test_work_in_a_body_is_counted_and_each_node_has_a_bar(webgpu, monkeypatch, text, shape):
    recording(monkeypatch, late_work)
    with webgpu(onnx.parser.parse_model(text)) as session:
        profile = session.profile({"x": rand(0, *shape)})
    assert list(profile.passes.kernel).count("Sin") == 2
    assert [bar.position for bar in lanes(profile._run)[1][: len(profile.nodes)]] == list(profile.nodes.index)


def test_a_fused_product_gives_its_time_to_the_matmul():
    feeds = {"x": rand(0, 64, 64), "k": rand(1, 64, 64)}
    model = model_of([op("Mul", "x scale", "q"), op("MatMul", "q k", "y")], feeds, {"scale": np.float32(0.125)})
    with gpuonnx.Session(model, "ort:cpu") as session:
        nodes = session.profile(feeds).nodes
    assert nodes.ran_as.str.startswith("FusedMatMul").all()
    assert list(nodes.op_type[nodes.cpu_ms > 0]) == ["MatMul"]
