"""The softmax family."""

import math
from collections.abc import Sequence

import numpy as np

from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import kernel
from gpuonnx.kernels.ops.reduction import position_of
from gpuonnx.kernels.toolkit.checks import checked_axis
from gpuonnx.kernels.toolkit.fold import fold
from gpuonnx.kernels.toolkit.strided import around, elementwise


def _normalized_axes(ctx: Context, x: Tensor, axis: int) -> Sequence[int]:
    """Before opset 13, every axis from `axis` on is normalized as one."""
    axis = checked_axis(axis, x.ndim)
    return [axis] if ctx.opset >= 13 else range(axis, x.ndim)


@kernel("", "Softmax")
def softmax(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    axes = _normalized_axes(ctx, x, axis)
    weights = elementwise(ctx, "exponential(x - peak)", np.float32, x=x, peak=fold(ctx, x, axes, "max"))
    return elementwise(ctx, "weight / total", x.dtype, weight=weights, total=fold(ctx, weights, axes, "add"))


@kernel("", "LogSoftmax")
def log_softmax(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    axes = _normalized_axes(ctx, x, axis)
    # Stored, so that the compiler cannot add the logarithm to a large peak first.
    shifted = elementwise(ctx, "x - peak", np.float32, x=x, peak=fold(ctx, x, axes, "max"))
    # The peak's own 1 is left out of the sum, which keeps a log-probability near zero accurate.
    ties = fold(ctx, shifted, axes, "add", "f32(equal_f32(x, 0.0))")
    rest = fold(ctx, shifted, axes, "add", "choose(exponential(x), 0.0, equal_f32(x, 0.0))")
    formula = "shifted - log_one_plus(rest + max(ties - 1.0, 0.0))"
    return elementwise(ctx, formula, x.dtype, shifted=shifted, rest=rest, ties=ties)


@kernel("", "Hardmax")
def hardmax(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    axes = _normalized_axes(ctx, x, axis)
    rows = ctx.view(x, (*x.shape[: axes[0]], math.prod(x.shape[at] for at in axes), *x.shape[axes[-1] + 1 :]))
    _, length, inner = around(rows.shape, axes[0])
    first, sizes = position_of(ctx, rows, axes[0], "max"), {"inner": inner, "length": length}
    y = elementwise(ctx, "f32(i / params.inner % params.length == first)", x.dtype, sizes, rows=rows, first=first)
    return ctx.view(y, x.shape)
