"""Operators that read elements by index or by mask.

Indices become addresses, which scatters use too: row numbers of the data, viewed as a matrix.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, elementwise, kernel, require
from gpuonnx.text import shape_text


def as_matrix(ctx: Context, x: Tensor, row_axes: int) -> Tensor:
    return ctx.view(x, (math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])))


def element_addresses(ctx: Context, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Each index replaces one of its own coordinates."""
    axis = prim.checked_axis(axis, x.ndim)
    require(indices.ndim == x.ndim, f"indices has rank {indices.ndim}, but must have the data's rank, {x.ndim}")
    for at, (size, most) in enumerate(zip(indices.shape, x.shape, strict=True)):
        require(at == axis or size <= most, f"indices has size {size} on axis {at}, but must have at most {most}")
    prim.require_indices(ctx, indices, x.shape[axis], axis)
    own = prim.dense_strides(x.shape)
    stride, own[axis] = own[axis], 0
    return _addresses(ctx, indices, indices.shape, own, {"size": [x.shape[axis]], "stride": [stride]})


def tuple_addresses(ctx: Context, x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """The last axis of `indices` holds coordinates for the axes that follow the batch's."""
    prim.require_rank("data", x, 1)
    prim.require_rank("indices", indices, 1)
    most = min(x.ndim, indices.ndim) - 1
    require(0 <= batch_dims <= most, f"batch_dims is {batch_dims}, but must be in [0, {most}]")
    batch, width = x.shape[:batch_dims], indices.shape[-1]
    sizes = x.shape[batch_dims : batch_dims + width]
    require(len(sizes) == width, f"indices holds tuples of {width}, but they must be of at most {len(sizes)}")
    require(
        indices.shape[:batch_dims] == batch or math.prod(batch) == 1,  # onnxruntime broadcasts a batch of one
        f"indices has shape {shape_text(indices.shape)}, but must start with the data's {shape_text(batch)}",
    )
    prim.require_within(ctx, "indices", indices, [-size for size in sizes], [size - 1 for size in sizes])
    shape = math.prod(batch), math.prod(indices.shape[:-1]) // max(math.prod(batch), 1)
    found = _addresses(ctx, indices, shape, (math.prod(sizes), 0), {"size": sizes, "stride": prim.dense_strides(sizes)})
    return ctx.view(found, indices.shape[:-1])


def _addresses(
    ctx: Context, indices: Tensor, shape: Sequence[int], own_strides: Sequence[int], axes: Mapping[str, Sequence[int]]
) -> Tensor:
    found = ctx.empty(shape, np.int32)
    prim.launch(
        ctx,
        "addresses.wgsl",
        found.size,
        {"indices": indices},
        {"addresses": found},
        {"shape": shape, "own_stride": own_strides, **axes},
        I=prim.wgsl_type(indices.dtype),
        rank=len(shape),
        width=len(axes["size"]),
    )
    return found


def take(ctx: Context, x: Tensor, indices: Tensor, axis: int, fill: Tensor | None = None) -> Tensor:
    """Gather, with indices known to be valid. With a `fill`, an index past the end gives that."""
    _, size, inner = prim.around(x.shape, axis)
    y = ctx.empty((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    reads = {"x": prim.as_bits(ctx, x), "indices": indices} | ({"fill": prim.as_bits(ctx, fill)} if fill else {})
    params = {"size": size, "count": indices.size, "inner": inner}
    writes, index_type = {"y": prim.as_bits(ctx, y)}, prim.wgsl_type(indices.dtype)
    prim.launch(ctx, "gather.wgsl", y.size, reads, writes, params, I=index_type, fills=fill is not None)
    return y


def _take_rows(ctx: Context, x: Tensor, addresses: Tensor, row_axes: int) -> Tensor:
    return ctx.view(take(ctx, as_matrix(ctx, x, row_axes), addresses, 0), addresses.shape + x.shape[row_axes:])


@kernel("", "Gather")
def gather(ctx: Context, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = prim.checked_axis(axis, x.ndim)
    prim.require_indices(ctx, indices, x.shape[axis], axis)
    return take(ctx, x, indices, axis)


@kernel("", "GatherElements")
def gather_elements(ctx: Context, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return _take_rows(ctx, x, element_addresses(ctx, x, indices, axis), x.ndim)


@kernel("", "GatherND")
def gather_nd(ctx: Context, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return _take_rows(ctx, x, tuple_addresses(ctx, x, indices, batch_dims), batch_dims + indices.shape[-1])


@kernel("", "ReverseSequence")
def reverse_sequence(ctx: Context, x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    prim.require_rank("the input", x, 2)
    require(
        {batch_axis, time_axis} == {0, 1},
        f"batch_axis and time_axis are {batch_axis} and {time_axis}, but one must be 0 and the other 1",
    )
    prim.require_shape("sequence_lens", lengths, [x.shape[batch_axis]])
    prim.require_within(ctx, "sequence_lens", lengths, 0, x.shape[time_axis])
    time = "(i / params.stride % params.steps)"
    formula = f"i + select(0, i32(n.x) - 1 - 2 * {time}, {time} < i32(n.x)) * params.stride"
    params = {"stride": (x.shape[1], 1)[time_axis], "steps": x.shape[time_axis]}
    sources = {"n": Strided(lengths, (time_axis, batch_axis))}
    addresses = prim.evaluate(ctx, formula, np.int32, x.shape[:2], sources, params)
    return _take_rows(ctx, x, addresses, 2)


def _non_zero_positions(ctx: Context, x: Tensor) -> Tensor:
    flags = elementwise(ctx, "i32(bool_from_$T(x))", np.int32, x=ctx.view(x, (x.size,)))
    counts = ctx.op("CumSum", flags, ctx.tensor(0, np.int64))
    total = int(ctx.read(prim.rearrange(ctx, Strided(counts, [], x.size - 1), ()))) if x.size else 0
    positions = ctx.empty((total,), np.int32)
    prim.launch(ctx, "non_zero.wgsl", x.size, {"flags": flags, "counts": counts}, {"positions": positions})
    return positions


@kernel("", "NonZero")
def non_zero(ctx: Context, x: Tensor) -> Tensor:
    at = _non_zero_positions(ctx, x)
    stride = ctx.tensor(np.reshape(prim.dense_strides(x.shape), (-1, 1)), np.int32)
    size = ctx.tensor(np.reshape(x.shape, (-1, 1)), np.int32)
    return elementwise(ctx, "int64_from_i32(at / stride % size)", np.int64, at=at, stride=stride, size=size)


@kernel("", "Compress")
def compress(ctx: Context, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (ctx.view(x, (x.size,)), 0) if axis is None else (x, prim.checked_axis(axis, x.ndim))
    used = prim.rearrange(ctx, Strided(condition, [1]), [min(condition.size, x.shape[axis])])
    return take(ctx, x, _non_zero_positions(ctx, used), axis)
