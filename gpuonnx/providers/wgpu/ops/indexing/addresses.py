"""Turns the indices of gathers and scatters into addresses: rows of the data, seen as a matrix."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Tensor, require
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
