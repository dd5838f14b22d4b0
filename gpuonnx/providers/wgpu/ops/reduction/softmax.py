"""The softmax family."""

import math
from collections.abc import Sequence

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.reduction.reduce import position_of
from gpuonnx.providers.wgpu.primitives import Context, Stage, Tensor, elementwise, kernel


def _normalized_axes(ctx: Context, x: Tensor, axis: int) -> Sequence[int]:
    """Before opset 13, every axis from `axis` on is normalized as one."""
    axis = prim.checked_axis(axis, x.ndim)
    return [axis] if ctx.opset >= 13 else range(axis, x.ndim)


@kernel("", "Softmax")
def softmax(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    stages = [
        Stage("peak", "x", "max"),
        Stage("weight", "exponential(x - peak)"),
        Stage("weights", "weight", "add"),
        Stage("y", "weight / weights"),
    ]
    return prim.along_rows(ctx, x, _normalized_axes(ctx, x, axis), stages, {"y": x.dtype})[0]


@kernel("", "LogSoftmax")
def log_softmax(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    stages = [
        Stage("peak", "x", "max"),
        Stage("shifted", "x - peak"),
        # The peak's own 1 is left out of the sum, which keeps a log-probability near zero accurate.
        Stage("ties", "f32(equal_f32(shifted, 0.0))", "add"),
        Stage("rest", "choose(exponential(shifted), 0.0, equal_f32(shifted, 0.0))", "add"),
        Stage("y", "shifted - log_one_plus(rest + max(ties - 1.0, 0.0))"),
    ]
    return prim.along_rows(ctx, x, _normalized_axes(ctx, x, axis), stages, {"y": x.dtype})[0]


@kernel("", "Hardmax")
def hardmax(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    axes = _normalized_axes(ctx, x, axis)
    rows = ctx.view(x, (*x.shape[: axes[0]], math.prod(x.shape[at] for at in axes), *x.shape[axes[-1] + 1 :]))
    _, length, inner = prim.around(rows.shape, axes[0])
    first, sizes = position_of(ctx, rows, axes[0], "max"), {"inner": inner, "length": length}
    y = elementwise(ctx, "f32(i / params.inner % params.length == first)", x.dtype, sizes, rows=rows, first=first)
    return ctx.view(y, x.shape)
