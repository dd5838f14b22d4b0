"""Placement, copies and times on graphs small enough to work out."""

import json
from itertools import pairwise

import numpy as np
import pytest
from onnx import parser

import gpuonnx
from gpuonnx.cli import main
from tests.providers.wgpu.test_custom_kernels import FEEDS as CUSTOM_FEEDS
from tests.providers.wgpu.test_custom_kernels import MODEL as CUSTOM_MODEL
from tests.providers.wgpu.test_custom_kernels import as_kernel, square_then_project
from tests.runtime import test_control_flow as control
from tests.support.graphs import model_of, one_node, op, rand
from tests.support.shaders import shader

FEEDS = {"x": rand(0, 4, 25)}  # 400 bytes
NODES = [
    op("Neg", "x", "a"),
    op("Shape", "a", "shape"),
    op("Abs", "a", "b"),
    op("Sum", "a b", "c"),
    op("Reshape", "c shape", "d"),
    op("Relu", "d", "e"),
    op("Sum", "d e", "f"),
    op("ReduceMax", "f", "g"),
    op("Exp", "g", "y"),
]
MODEL = model_of(NODES, FEEDS)


@pytest.fixture(scope="module")
def profile():
    return gpuonnx.Session(MODEL, on_cpu=["Sum", "ReduceMax_g"]).profile(FEEDS)


def test_partitions_are_unbroken_by_shape_arithmetic(profile):
    assert profile.partitions[["placement", "nodes", "first", "last"]].values.tolist() == [
        ["gpu", 2, "Neg_a", "Abs_b"],
        ["cpu", 1, "Sum_c", "Sum_c"],
        ["gpu", 2, "Reshape_d", "Relu_e"],
        ["cpu", 2, "Sum_f", "ReduceMax_g"],
        ["gpu", 1, "Exp_y", "Exp_y"],
    ]
    nodes = profile.nodes.set_index("node")
    assert list(nodes.partition.fillna(-1)) == [0, -1, 0, 1, 2, 2, 3, 3, 4]
    assert (nodes.placement["Shape_shape"], nodes.reason["Sum_c"]) == ("host", "kept on the CPU by on_cpu")
    assert "by design" in nodes.reason["Shape_shape"]


def test_every_copy_has_its_tensor_bytes_and_cause(profile):
    assert profile.transfers.drop(columns="ms").values.tolist() == [
        ["x", "upload", 400, "Neg_a", "input", ""],
        ["a", "download", 400, "Sum_c", "fallback", "Sum_c"],
        ["b", "download", 400, "Sum_c", "fallback", "Sum_c"],
        ["c", "upload", 400, "Reshape_d", "fallback", "Sum_c"],
        ["d", "download", 400, "Sum_f", "fallback", "Sum_f"],
        ["e", "download", 400, "Sum_f", "fallback", "Sum_f"],
        ["g", "upload", 4, "Exp_y", "fallback", "ReduceMax_g"],
        ["y", "download", 4, "(outputs)", "output", ""],
    ]
    assert (profile.transfers.ms > 0).all()


def test_fallbacks_are_ranked_by_their_cost(profile):
    table = profile.fallbacks
    assert sorted(table[["op_type", "nodes", "copies", "bytes"]].values.tolist()) == [
        ["ReduceMax", 1, 1, 4],
        ["Sum", 2, 5, 2000],
    ]
    assert (table.transfer_ms + table.cpu_ms).is_monotonic_decreasing
    assert profile.nodes.query("placement == 'cpu'").transfer_ms.sum() == pytest.approx(table.transfer_ms.sum())
    assert "2 Sum nodes cause 5 copies (1.953 KiB): kept on the CPU by on_cpu" in repr(profile)


def declining(ctx, x, *, mode):
    raise gpuonnx.Unsupported(f"mode {mode} is not written")


def own(function=declining, **options):
    return gpuonnx.kernel("com.example", "Own", reference=lambda x, mode: x, **options)(function)


@pytest.mark.parametrize(
    ("case", "kernels", "reason"),
    [
        (one_node("Det", rand(0, 2, 2)), [], "no kernel for Det at opset 21"),
        (one_node("Exp", rand(0, 3, dtype=np.float64)), [], "float64"),
        (one_node("Own", rand(0, 3), domain="com.example", mode=3), [own()], "mode 3 is not written"),
        (
            one_node("Det", rand(0, 2, 2)),
            [gpuonnx.kernel("", "Det", since=22)(declining)],
            "at opset 21 (near it: Det from opset 22)",
        ),
        (
            one_node("Own", rand(0, 3), domain="com.example", mode=3),
            [own(lambda ctx, x, mode: ctx.empty((1 << 40,), x.dtype))],
            "limit max-buffer-size",
        ),
    ],
    ids=["kernel", "dtype", "attribute", "opset", "limit"],
)
def test_a_fallback_says_why(case, kernels, reason):
    model, feeds = case
    profile = gpuonnx.Session(model, kernels=kernels).profile(feeds)
    assert list(profile.nodes.placement) == ["cpu"]
    assert reason in profile.nodes.reason[0]
    assert profile.transfers.empty


def test_a_loop_is_listed_by_iteration_and_its_copies_are_blamed_through_it():
    model = parser.parse_model(control.HEADER + control.LOOP)
    profile = gpuonnx.Session(model, on_cpu=["loop/iteration 1/grow"]).profile(control.loop_feeds(3))
    grown = profile.nodes[profile.nodes.node.str.endswith("/grow")]
    assert list(grown.placement) == ["gpu", "cpu", "gpu"]
    blamed = profile.transfers.query("cause == 'fallback'")
    assert (sorted(blamed.direction), set(blamed.fallback)) == (["download", "upload"], {"loop/iteration 1/grow"})


def test_each_pass_and_scratch_tensor_of_a_custom_kernel_lies_under_its_node():
    profile = gpuonnx.Session(CUSTOM_MODEL, kernels=[as_kernel(square_then_project)]).profile(CUSTOM_FEEDS)
    node = "SquareThenProject_a"
    passes = profile.passes.query("node == @node")
    assert passes[["op_type", "reads", "writes"]].values.tolist() == [
        ["SquareThenProject", ("x",), ("scratch 1",)],
        ["MatMul", ("scratch 1", "w"), ("a",)],
    ]
    assert (passes.gpu_ms > 0).all()
    assert profile.nodes.gpu_ms[0] == pytest.approx(passes.gpu_ms.sum())
    assert profile.scratch.values.tolist() == [[node, "scratch 1", "SquareThenProject", "float32", (5, 7), 140]]
    scratch = profile.memory().allocations.query("kind == 'scratch'")
    assert scratch[["node", "requested", "birth", "death"]].values.tolist() == [[node, 140, 0, 0]]


def test_gpu_time_goes_to_the_pass_that_does_the_work():
    """One pass has 10,000 times the work of the others. There are more of them than one set of queries holds."""
    wgsl = shader("var sum = x[0]; for (var k = 0; k < params.n; k++) { sum = sin(sum + f32(i)); } y[i] = sum;")

    @gpuonnx.kernel("com.example", "Own")
    def spin(ctx, x):
        y = ctx.empty((64 * 20,), x.dtype)
        for at in range(260):
            ctx.dispatch(wgsl, [x, y], 20 * (at != 3), params={"n": 10_000 if at == 258 else 1})
        return y

    model, feeds = one_node("Own", rand(0, 3), domain="com.example")
    profile = gpuonnx.Session(model, kernels=[spin]).profile(feeds)
    times = profile.passes.gpu_ms
    assert (len(times), times[3], times.isna().any()) == (260, 0, False)
    assert times[258] > 10 * times.median()
    assert profile.nodes.compile_ms[0] > 0


def test_a_time_that_is_not_known_is_not_shown(monkeypatch, tmp_path):
    monkeypatch.setattr("gpuonnx.providers.wgpu.device.timing._seconds_per_tick", lambda device: 0.0)
    profile = gpuonnx.Session(MODEL).profile(FEEDS)
    assert profile.passes.gpu_ms.isna().all()
    assert "no timestamp queries" in repr(profile)
    assert "Time: CPU" in repr(profile)
    assert profile.to_dict()["total"]["gpu_ms"] is None
    assert not lane_events(profile, tmp_path)["GPU"]


def test_raw_commands_are_not_given_a_time():
    @gpuonnx.kernel("com.example", "Own")
    def copy(ctx, x):
        y = ctx.empty(x.shape, x.dtype)
        with ctx.encoder() as encoder:
            encoder.copy_buffer_to_buffer(ctx.buffer(x), 0, ctx.buffer(y), 0, y.nbytes)
        return y

    model, feeds = one_node("Own", rand(0, 3), domain="com.example")
    profile = gpuonnx.Session(model, kernels=[copy]).profile(feeds)
    assert np.isnan(profile.nodes.gpu_ms[0])
    assert "the GPU time of 'Own_y' is unknown" in repr(profile)


def test_totals_by_op_type_and_scope():
    profile = gpuonnx.Session(gpuonnx.demo.MODEL).profile()
    by_op, by_scope = profile.totals().set_index("op_type"), profile.totals("scope", 1).set_index("scope")
    assert by_scope.nodes.to_dict() == {"attention": 21, "feed_forward": 6, "embedding": 1}
    assert by_op.gpu_ms["MatMul"] == pytest.approx(profile.nodes.query("op_type == 'MatMul'").gpu_ms.sum())
    assert by_op.gpu_ms["Reshape"] == 0
    assert (by_op.gpu_ms + by_op.cpu_ms + by_op.transfer_ms).is_monotonic_decreasing


def lane_events(profile, folder):
    profile.to_chrome_trace(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text(), parse_constant=pytest.fail)["traceEvents"]
    lanes = {event["args"]["name"]: event["tid"] for event in events if event["ph"] == "M"}
    return {lane: [e for e in events if e["ph"] == "X" and e["tid"] == tid] for lane, tid in lanes.items()}


def test_the_chrome_trace_holds_every_node_pass_and_copy_without_overlap(profile, tmp_path):
    lanes = lane_events(profile, tmp_path)
    assert [event["name"] for event in lanes["CPU"]] == list(profile.nodes.node)
    assert [event["dur"] / 1e3 for event in lanes["GPU"]] == pytest.approx(list(profile.passes.gpu_ms))
    assert [event["args"]["bytes"] for event in lanes["transfers"]] == list(profile.transfers.bytes)
    for events in lanes.values():  # Perfetto drops slices that overlap
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in pairwise(events))


def test_profiling_leaves_the_session_as_it_was():
    session = gpuonnx.Session(MODEL)
    before = session.run(None, FEEDS)
    first, second = (each.profile(FEEDS).memory() for each in (session, gpuonnx.Session(MODEL)))
    assert (first.peak_live, first.peak_reserved) == (second.peak_live, second.peak_reserved)
    np.testing.assert_array_equal(session.run(None, FEEDS), before)
    assert session.diff(FEEDS).ok


def test_on_the_cpu_provider_nothing_is_a_fallback():
    profile = gpuonnx.Session(MODEL, "cpu").profile(FEEDS)
    assert (len(profile.partitions), len(profile.fallbacks), profile.memory().peak_reserved) == (1, 0, 0)


def test_the_command_line(tmp_path, capsys):
    page, trace = tmp_path / "profile.html", tmp_path / "trace.json"
    arguments = ["profile", str(gpuonnx.demo.MODEL), "--on-cpu", "Softmax"]
    assert main([*arguments, "--json", "--html", str(page), "--trace", str(trace)]) == 0
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [row["placement"] for row in result["partitions"]] == ["gpu", "cpu", "gpu"]
    assert "1 Softmax node causes 2 copies" in page.read_text(encoding="utf-8")
    assert json.loads(trace.read_text())["traceEvents"]
    assert main([*arguments, "--html", str(tmp_path / "absent" / "profile.html")]) == 2
    printed = capsys.readouterr()
    assert ("in 3 partitions" in printed.out, "Cannot write" in printed.err) == (True, True)
