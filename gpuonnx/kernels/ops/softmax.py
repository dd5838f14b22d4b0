"""The softmax family."""

from collections.abc import Sequence

import numpy as np

from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import kernel
from gpuonnx.kernels.toolkit.checks import checked_axis
from gpuonnx.kernels.toolkit.fold import fold
from gpuonnx.kernels.toolkit.strided import elementwise


def _normalized_axes(ctx: Context, x: Tensor, axis: int) -> Sequence[int]:
    """Before opset 13, every axis from `axis` on is normalized as one."""
    axis = checked_axis(axis, x.ndim)
    return [axis] if ctx.opset >= 13 else range(axis, x.ndim)


@kernel("", "Softmax")
def softmax(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    axes = _normalized_axes(ctx, x, axis)
    weights = elementwise(ctx, "exponential(x - peak)", np.float32, x=x, peak=fold(ctx, x, axes, "max"))
    return elementwise(ctx, "weight / total", x.dtype, weight=weights, total=fold(ctx, weights, axes, "add"))
