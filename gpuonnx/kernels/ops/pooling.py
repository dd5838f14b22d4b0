"""Pooling. Maxima and averages are separable, so each axis takes one pass."""

from collections.abc import Sequence
from typing import Any

from gpuonnx.errors import Unsupported
from gpuonnx.gpu.tensor import Tensor
from gpuonnx.graph.windows import sliding_windows
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import kernel
from gpuonnx.kernels.ops.reduction import mean
from gpuonnx.kernels.toolkit.checks import require_rank
from gpuonnx.kernels.toolkit.elements import wgsl_type, working_dtype
from gpuonnx.kernels.toolkit.fold import fold, identity_of
from gpuonnx.kernels.toolkit.launch import LOOP_BUDGET, launch
from gpuonnx.kernels.toolkit.strided import around, convert


def _pool(
    ctx: Context, x: Tensor, operation: str, divisor: str, kernel_shape: Sequence[int], **geometry: Any
) -> Tensor:
    require_rank("X", x, 3)
    y = x
    for axis, windows in enumerate(sliding_windows(x.shape[2:], kernel_shape, **geometry), start=2):
        if windows.taps > LOOP_BUDGET:
            raise Unsupported(f"the window has {windows.taps:,} taps on one axis; the kernel takes {LOOP_BUDGET:,}")
        shape = (*y.shape[:axis], windows.count, *y.shape[axis + 1 :])
        pooled = ctx.empty(shape, x.dtype if axis == x.ndim - 1 else working_dtype(x.dtype))
        launch(
            ctx,
            "ops/pooling.wgsl",
            pooled.size,
            {"x": y},
            {"y": pooled},
            {**vars(windows), "inner": around(shape, axis)[2]},
            combine=f"{operation}_{wgsl_type(x.dtype)}",
            identity=identity_of(operation, x),
            divisor=divisor,
        )
        y = pooled
    return y


@kernel("", "MaxPool")
def max_pool(ctx: Context, x: Tensor, *, storage_order: int = 0, **geometry: Any) -> Tensor:
    if ctx.output_count > 1:
        raise Unsupported("the kernel does not compute MaxPool's Indices output")
    return _pool(ctx, x, "max", "", **geometry)


@kernel("", "AveragePool")
def average_pool(ctx: Context, x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    return _pool(ctx, x, "add", "padded_taps" if count_include_pad else "real_taps", **geometry)


@kernel("", "GlobalAveragePool")
def global_average_pool(ctx: Context, x: Tensor) -> Tensor:
    require_rank("X", x, 2)
    return mean(ctx, x, range(2, x.ndim))


@kernel("", "GlobalMaxPool")
def global_max_pool(ctx: Context, x: Tensor) -> Tensor:
    require_rank("X", x, 2)
    return convert(ctx, fold(ctx, x, range(2, x.ndim), "max"), x.dtype)
