"""Each planted fault passes the check of values, so that only the sanitizer can find it."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import gpuonnx
from tests.support.cases import CASES
from tests.support.graphs import assert_passes, blamed, ints, model_of, one_node, op, rand, verdicts
from tests.support.shaders import shader, unary

RELU = "if i < n { y[i] = max(x[i], 0.0); }"
X = np.abs(rand(0, 5, 7))
X[-1, -1] = -1


def sanitized(kernel, x=X):
    feeds = {"x": x}
    nodes = [op("Neg", "x", "a"), op("Neg", "a", "b"), op("Relu", "b", "c"), op("Add", "b c", "y")]
    session = gpuonnx.Session(model_of(nodes, feeds), kernels=[kernel])
    assert session.diff(feeds).ok
    return session.diff(feeds, sanitize=True)


def fault_of(kernel, x=X):
    diff = sanitized(kernel, x)
    assert verdicts(diff) == {"Neg_a": "ok", "Neg_b": "ok", "Relu_c": "mismatch", "Add_y": "ok"}
    (fault,) = activities(diff)[2].faults
    assert diff.culprits[0].message == f"Relu node 'Relu_c' (opset 21) fails the sanitizer: {fault}"
    return fault


def activities(diff):
    return [judgement.step.kernel_log for judgement in diff._judgements]


def test_an_output_element_that_is_never_written():
    fault = fault_of(unary(shader("if i < n && x[i] > 0.0 { y[i] = x[i]; }")))
    assert "never written: 1 of 35 elements of 'c', float32[5, 7], the first at [4, 6]" in fault


def test_an_unwritten_element_that_shares_its_word():
    wgsl = shader(
        "if i < n - 1u { let bits = 0xffu << (i % 4u * 8u); atomicAnd(&y[i / 4u], ~bits); }", "", "read", "u32"
    )
    wgsl = wgsl.replace("y: array<u32>", "y: array<atomic<u32>>")
    assert "1 of 7 elements of 'c', int8[7], the first at [6]" in fault_of(unary(wgsl), np.full(7, -3, np.int8))


@pytest.mark.parametrize(
    ("body", "indices"),
    [
        ("y[i] = max(x[min(i, n - 1u)], 0.0);", "indices 35 to 63"),
        ("if i <= arrayLength(&y) { y[i] = max(x[min(i, n - 1u)], 0.0); }", "index 35."),
        (RELU + "if i == n - 1u { y[n + 2u] += f32(n - 35u); }", "index 37."),
    ],
)
def test_a_write_past_the_end(body, indices):
    fault = fault_of(unary(shader(body)))
    assert f"pass 1 writes past the end of `y`, which is 'c', float32[5, 7]: at flat {indices}" in fault


def test_a_write_past_the_end_of_scratch_in_a_later_pass():
    @gpuonnx.kernel("", "Relu")
    def relu(ctx, x):
        doubled, short = ctx.op("Add", x, x), ctx.empty((30,), x.dtype)
        ctx.dispatch(shader(RELU), [doubled, short], 1, params={"n": x.size})
        return ctx.op("Relu", x)

    assert "pass 2 writes past the end of `y`, which is 'scratch 2', float32[30]" in fault_of(relu)


def test_a_modified_input():
    fault = fault_of(unary(shader("if i < n { x[i] = max(x[i], 0.0); y[i] = x[i]; }", x="read_write")))
    assert "an input is modified: 1 of 35 elements of 'b', float32[5, 7], the first at [4, 6]" in fault


def test_an_input_modified_by_raw_commands():
    @gpuonnx.kernel("", "Relu")
    def relu(ctx, x):
        y = ctx.op("Relu", x)
        with ctx.encoder() as encoder:
            encoder.clear_buffer(ctx.buffer(x), 0, 8)
        return y

    assert "an input is modified: 2 of 35 elements of 'b'" in fault_of(relu)


def test_a_shader_that_counts_on_zeros():
    fault = fault_of(unary(shader("if i < n { y[i] += max(x[i], 0.0); }")))
    assert "memory is read that was never written" in fault
    assert "ctx.zeros" in fault


def test_scratch_that_is_read_but_partly_unwritten():
    @gpuonnx.kernel("", "Relu")
    def relu(ctx, x):
        partial = ctx.empty(x.shape, x.dtype)
        ctx.dispatch(shader(RELU), [x, partial], 1, params={"n": x.size - 1})
        return ctx.op("Abs", partial)

    assert "Never written: 1 of 35 elements of 'scratch 1', float32[5, 7], the first at [4, 6]" in fault_of(relu)


# The invocation that comes first errs by one bit, which is within any bound. Which one it is, nothing decides.
TICKET = shader(
    "if i < n { y[i] = max(x[i], 0.0) * select(1.0, 1.0000002, atomicAdd(&tickets, 1u) == 0u); }",
    "@group(0) @binding(2) var<storage, read_write> tickets: atomic<u32>;",
)


@pytest.mark.parametrize("size", [35, 640])
def test_results_that_depend_on_the_order_of_invocations(size):
    @gpuonnx.kernel("com.example", "Racy", reference=lambda x: x)
    def racy(ctx, x):
        y = ctx.empty(x.shape, x.dtype)
        ctx.dispatch(TICKET, [x, y, ctx.zeros((), np.uint32)], (x.size + 63) // 64, params={"n": x.size})
        return y

    model, feeds = one_node("Racy", 1 + np.abs(rand(0, size)), domain="com.example")
    session = gpuonnx.Session(model, kernels=[racy])
    assert session.diff(feeds).ok
    diff = session.diff(feeds, sanitize=True)
    assert blamed(diff) == [("Racy_y", "mismatch")]
    assert "results differ between repeats" in diff.culprits[0].message


@pytest.mark.parametrize("barrier", ["", "workgroupBarrier();"])
def test_a_missing_barrier(barrier):
    body = f"tile[lane] = x[i]; {barrier} y[i] = tile[255u - lane];"
    wgsl = shader(body, "var<workgroup> tile: array<f32, 256>; var<workgroup> unused: atomic<u32>;", size=256)

    @gpuonnx.kernel("com.example", "Reverse")
    def reverse(ctx, x):
        y = ctx.empty(x.shape, x.dtype)
        ctx.dispatch(wgsl, [x, y], 1, params={"n": x.size})
        return y

    model, feeds = one_node("Reverse", rand(0, 256), domain="com.example")
    diff = gpuonnx.Session(model, kernels=[reverse]).diff(feeds, sanitize=True)
    assert ["results differ between repeats" in found.message for found in diff.culprits] == [True] * (not barrier)
    assert not activities(diff)[0].blind_spots


def test_results_that_depend_on_an_earlier_run():
    turns = itertools.count()

    @gpuonnx.kernel("com.example", "Dither", reference=lambda x: x)
    def dither(ctx, x):
        y = ctx.empty(x.shape, x.dtype)
        wgsl = shader("if i < n { y[i] = bitcast<f32>(bitcast<i32>(x[i]) + params.turn); }")
        ctx.dispatch(wgsl, [x, y], 1, params={"n": x.size, "turn": next(turns)})
        return y

    model, feeds = one_node("Dither", X, domain="com.example")
    (finding,) = gpuonnx.Session(model, kernels=[dither]).diff(feeds, sanitize=True).culprits
    assert "results differ between repeats: values change in 35 of 35 elements of 'y'" in finding.message
    assert "differs from the CPU" not in finding.message


@pytest.mark.parametrize(
    "wgsl",
    [
        shader(RELU, x="read_write"),
        shader("if i < arrayLength(&x) { y[i] = max(x[i], 0.0); }"),
        shader("if i < arrayLength( /* a /* b */ &x */ &y) { y[i] = max(x[i], 0.0); }"),
        shader("if i < n { let at = arrayLength(&y) - 1u - i; y[at] = max(x[at], 0.0); }"),
        shader("let out = &y; for (var at = i; at < arrayLength(out); at += 64u) { (*out)[at] = max(x[at], 0.0); }"),
        shader("if i < arrayLength(&y.rest) { y.rest[i] = max(x[i + 1u], 0.0); } y.first = max(x[0], 0.0);").replace(
            "y: array<f32>;", "y: Split; struct Split { first: f32, rest: array<f32> }"
        ),
        shader(
            "tile[63u - lane] = x[min(i, n - 1u)]; workgroupBarrier(); if i < n { y[i] = max(tile[63u - lane], 0.0); }",
            "const SIZE = 64; var<workgroup> tile: array<f32, max(SIZE, 1) * 16>;"
            "var<workgroup> rows: array<array<vec2<f32>, 4>, 2>; var<workgroup> flag: bool;",
            size="max(SIZE, 1), 1,",
        ),
    ],
)
def test_a_correct_shader_passes_and_is_fully_checked(wgsl):
    diff = sanitized(unary(wgsl))
    assert diff.ok, diff
    assert not activities(diff)[2].blind_spots


@pytest.mark.parametrize(
    "x", [np.array([0x7FA5A5A5, 0xCA5A5A5A, 0], np.uint32), np.arange(7, dtype=np.uint8), np.zeros(0, np.uint8)]
)
def test_poison_may_be_a_right_value_and_padding_may_be_written(x):
    copy = unary(shader("if i < arrayLength(&y) { y[i] = x[i]; }", element="u32"), "Identity")
    model, feeds = one_node("Identity", x)
    assert_passes(gpuonnx.Session(model, kernels=[copy]).diff(feeds, sanitize=True))


def test_what_could_not_be_checked_is_reported():
    wgsl = shader("let p = &y; let q = p; if i < arrayLength(q) { y[i] = max(x[i], 0.0); }")
    diff = sanitized(unary(wgsl))
    assert diff.ok
    (spot,) = activities(diff)[2].blind_spots
    assert spot.startswith("Pass 1 was not checked for writes past a tensor's end")
    assert list(diff.table.reason).index(f"Sanitizer: {spot}") == 2
    assert f"Sanitizer, 1 node: {spot}" in repr(diff)


def test_a_node_without_a_reference_is_sanitized_too():
    model, feeds = one_node("Own", X, domain="com.example")
    session = gpuonnx.Session(model, kernels=[unary(shader("if i < 9u { y[i] = 1.0; }"), "Own", "com.example")])
    assert blamed(session.diff(feeds, sanitize=True)) == [("Own_y", "mismatch")]


HALF = rand(0, 3, 5, dtype=np.float16)


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        one_node("Less", HALF, HALF[0]),
        one_node("Concat", HALF, HALF[:, :2], axis=1),
        one_node("MatMul", rand(0, 9, 70), rand(1, 70, 5)),
        one_node("Softmax", rand(0, 3, 300)),
        one_node("TopK", rand(0, 2, 9), ints(3), outputs=2),
        one_node("NonZero", HALF > 0),
        one_node("ScatterElements", rand(0, 5), ints(1, 1, 3, 1), rand(1, 4), reduction="add"),
        CASES["matmul_empty_inner_dimension"](),
    ],
    ids=lambda given: given.graph.node[0].op_type if hasattr(given, "graph") else "",
)
def test_built_in_kernels_pass(model, feeds):
    diff = gpuonnx.Session(model).diff(feeds, sanitize=True)
    assert diff.ok, diff
    assert diff.coverage == 1
    assert not any(activity.blind_spots for activity in activities(diff))


def test_staggering_for_hardware_changes_no_right_result(monkeypatch):
    session = gpuonnx.Session(model := one_node("Softmax", rand(0, 3, 70))[0])
    device = session._provider.stream.device
    monkeypatch.setattr(device, "adapter", replace(device.adapter, type="discrete"))
    diff = session.diff({model.graph.input[0].name: rand(0, 3, 70)}, sanitize=True)
    assert diff.ok, diff
    assert not activities(diff)[0].blind_spots
