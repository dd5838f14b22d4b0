"""Operators that read where a tensor of indices says."""

import numpy as np

from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.ops.addresses import as_matrix, element_addresses, require_within, tuple_addresses
from gpuonnx.providers.wgpu.primitives.checks import checked_axis, require, require_indices, require_rank, require_shape
from gpuonnx.providers.wgpu.primitives.dtypes import wgsl_type
from gpuonnx.providers.wgpu.primitives.launch import launch
from gpuonnx.providers.wgpu.primitives.strided import Strided, around, as_bits, evaluate
from gpuonnx.runtime.provider.kernel import kernel


def take(ctx: Context, x: Tensor, indices: Tensor, axis: int, fill: Tensor | None = None) -> Tensor:
    """Gather, with indices known to be valid. With a `fill`, an index past the end gives that."""
    _, size, inner = around(x.shape, axis)
    y = ctx.empty((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    launch(
        ctx,
        "ops/gather.wgsl",
        y.size,
        {"x": as_bits(ctx, x), "indices": indices} | ({"fill": as_bits(ctx, fill)} if fill else {}),
        {"y": as_bits(ctx, y)},
        {"size": size, "count": indices.size, "inner": inner},
        I=wgsl_type(indices.dtype),
        fills=fill is not None,
    )
    return y


def _take_rows(ctx: Context, x: Tensor, addresses: Tensor, row_axes: int) -> Tensor:
    return ctx.view(take(ctx, as_matrix(ctx, x, row_axes), addresses, 0), addresses.shape + x.shape[row_axes:])


@kernel("", "Gather")
def gather(ctx: Context, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    require_indices(ctx, indices, x.shape[axis], axis)
    return take(ctx, x, indices, axis)


@kernel("", "GatherElements")
def gather_elements(ctx: Context, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return _take_rows(ctx, x, element_addresses(ctx, x, indices, axis), x.ndim)


@kernel("", "GatherND")
def gather_nd(ctx: Context, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return _take_rows(ctx, x, tuple_addresses(ctx, x, indices, batch_dims), batch_dims + indices.shape[-1])


@kernel("", "ReverseSequence")
def reverse_sequence(ctx: Context, x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    require_rank("the input", x, 2)
    require(
        {batch_axis, time_axis} == {0, 1},
        f"batch_axis and time_axis are {batch_axis} and {time_axis}, but one must be 0 and the other 1",
    )
    require_shape("sequence_lens", lengths, [x.shape[batch_axis]])
    require_within(ctx, "sequence_lens", lengths, 0, x.shape[time_axis])
    addresses = ctx.empty(x.shape[:2], np.int32)
    strides = x.shape[1], 1
    time = "(i / params.stride % params.steps)"
    evaluate(
        ctx,
        f"i + select(0, i32(n.x) - 1 - 2 * {time}, {time} < i32(n.x)) * params.stride",
        addresses.shape,
        {"n": Strided(lengths, (time_axis, batch_axis))},
        Strided(addresses, strides),
        {"stride": strides[time_axis], "steps": x.shape[time_axis]},
    )
    return _take_rows(ctx, x, addresses, 2)
