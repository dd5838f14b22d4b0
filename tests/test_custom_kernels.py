import numpy as np
import pytest

import gpuonnx
from tests.support.graphs import blamed, model_of, op, rand, verdicts

SQUARE = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&x) { y[id.x] = x[id.x] * x[id.x]; }
}
"""
FEEDS = {"x": rand(0, 5, 7)}
MODEL = model_of(
    [op("SquareThenProject", "x w", "a", domain="com.example"), op("Neg", "a", "y")], FEEDS, {"w": rand(1, 7, 3)}
)


def square_then_project(ctx, x, w):
    squared = ctx.empty(x.shape, x.dtype)
    ctx.dispatch(SQUARE, [x, squared], workgroups=((x.size + 63) // 64,))
    return ctx.op("MatMul", squared, w)


def as_kernel(function, reference=lambda x, w: (x * x) @ w):
    return gpuonnx.kernel("com.example", "SquareThenProject", since=1, reference=reference)(function)


def test_a_custom_operator_is_judged_against_its_reference():
    assert gpuonnx.Session(MODEL, kernels=[as_kernel(square_then_project)]).diff(FEEDS).coverage == 1
    wrong = as_kernel(lambda ctx, x, w: ctx.op("MatMul", x, w))
    diff = gpuonnx.Session(MODEL, kernels=[wrong]).diff(FEEDS)
    assert verdicts(diff) == {"SquareThenProject_a": "mismatch", "Neg_y": "inherited"}


@pytest.mark.parametrize(("reference", "reason"), [(None, "reference="), (lambda x, w: 1 / 0, "ZeroDivisionError")])
def test_without_a_working_reference_it_is_unchecked(reference, reason):
    diff = gpuonnx.Session(MODEL, kernels=[as_kernel(square_then_project, reference)]).diff(FEEDS)
    assert verdicts(diff) == {"SquareThenProject_a": "unchecked", "Neg_y": "ok"}
    assert reason in diff.table.reason[0]
    assert diff.coverage == 0.5


def test_a_reference_that_strays_into_float64_is_not_held_against_the_kernel():
    kernel = as_kernel(square_then_project, lambda x, w: (x * x * np.ones(7)) @ w)
    assert gpuonnx.Session(MODEL, kernels=[kernel]).diff(FEEDS).ok


def test_declining_gives_the_fallback_reason():
    def declines(ctx, x, w):
        raise gpuonnx.Unsupported("only even widths")

    diff = gpuonnx.Session(MODEL, kernels=[as_kernel(declines)]).diff(FEEDS)
    assert list(diff.table.loc[0, ["placement", "verdict", "reason"]]) == ["cpu", "unchecked", "only even widths"]
    np.testing.assert_allclose(diff.trace["y"], -(FEEDS["x"] ** 2) @ rand(1, 7, 3), rtol=1e-5)


def test_registering_again_replaces_the_kernel_and_stale_results_do_not_pass():
    first, second = (gpuonnx.Session(MODEL, kernels=[as_kernel(square_then_project)]) for _ in range(2))
    assert first.diff(FEEDS).ok
    first.register(as_kernel(lambda ctx, x, w: ctx.op("MatMul", ctx.empty(x.shape, x.dtype), w)))
    assert blamed(first.diff(FEEDS)) == [("SquareThenProject_a", "mismatch")]
    assert second.diff(FEEDS).ok


@pytest.mark.parametrize(("opset", "axis"), [(11, 1), (13, -1)])
def test_a_replacement_gets_its_opsets_defaults_and_can_call_the_built_in(opset, axis):
    seen = []

    @gpuonnx.kernel("", "Softmax")
    def spy(ctx, x, axis):
        seen.append((ctx.opset, axis))
        return ctx.op("Softmax", x, axis=axis)

    too_new = gpuonnx.kernel("", "Softmax", since=14)(lambda ctx, x, axis: x)
    feeds = {"x": rand(0, 2, 3, 4)}
    assert (
        gpuonnx.Session(model_of([op("Softmax", "x", "y")], feeds, opset=opset), kernels=[spy, too_new]).diff(feeds).ok
    )
    assert seen == [(opset, axis)]


def test_a_kernel_that_works_in_place_does_not_frame_other_readers_of_its_input():
    wgsl = """
    @group(0) @binding(0) var<storage, read_write> x: array<f32>;
    @compute @workgroup_size(1)
    fn main(@builtin(global_invocation_id) id: vec3u) { x[id.x] *= params.factor; }
    """

    @gpuonnx.kernel("", "Neg")
    def in_place(ctx, x):
        ctx.dispatch(wgsl, [x], workgroups=(x.size,), params={"factor": -1.0})
        return x

    model = model_of([op("Neg", "w", "a"), op("Mul", "a w", "y")], {}, {"w": rand(0, 6)})
    session = gpuonnx.Session(model, kernels=[in_place])
    for _ in range(2):
        assert verdicts(session.diff({})) == {"Neg_a": "ok", "Mul_y": "ok"}


def test_a_binding_has_the_tensors_size_not_the_pools():
    wgsl = """
    @group(0) @binding(0) var<storage, read> x: array<f32>;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;
    @group(0) @binding(2) var<storage, read> unused: array<f32>;
    @compute @workgroup_size(1)
    fn main() { y[0] = f32(arrayLength(&x)); }
    """

    def length(ctx, x, w):
        y = ctx.empty((), np.float32)
        ctx.dispatch(wgsl, [x, y, ctx.empty((0,), np.float32)], workgroups=(1,))
        return y

    assert gpuonnx.Session(MODEL, kernels=[as_kernel(length)]).run(["a"], FEEDS) == [35]
