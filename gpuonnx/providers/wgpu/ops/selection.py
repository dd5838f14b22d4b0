"""Operators whose output has as many entries as an input has non-zero elements."""

import numpy as np

from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.ops.gather import take
from gpuonnx.providers.wgpu.primitives.checks import checked_axis
from gpuonnx.providers.wgpu.primitives.launch import launch
from gpuonnx.providers.wgpu.primitives.strided import Strided, dense_strides, elementwise, rearrange
from gpuonnx.runtime.provider.kernel import kernel


def _non_zero_positions(ctx: Context, x: Tensor) -> Tensor:
    flags = elementwise(ctx, "i32(bool_from_$T(x))", np.int32, x=ctx.view(x, (x.size,)))
    counts = ctx.op("CumSum", flags, ctx.tensor(0, np.int64))
    total = int(ctx.read(rearrange(ctx, Strided(counts, [], x.size - 1), ()))) if x.size else 0
    positions = ctx.empty((total,), np.int32)
    launch(ctx, "ops/selection.wgsl", x.size, {"flags": flags, "counts": counts}, {"positions": positions})
    return positions


@kernel("", "NonZero")
def non_zero(ctx: Context, x: Tensor) -> Tensor:
    at = _non_zero_positions(ctx, x)
    stride, size = (ctx.tensor(np.reshape(values, (-1, 1)), np.int32) for values in (dense_strides(x.shape), x.shape))
    return elementwise(ctx, "int64_from_i32(at / stride % size)", np.int64, at=at, stride=stride, size=size)


@kernel("", "Compress")
def compress(ctx: Context, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (ctx.view(x, (x.size,)), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    used = rearrange(ctx, Strided(condition, [1]), [min(condition.size, x.shape[axis])])
    return take(ctx, x, _non_zero_positions(ctx, used), axis)
