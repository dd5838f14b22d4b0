"""Sequences of tensors. A sequence is a list on the host, and its tensors stay on the GPU."""

import itertools

from gpuonnx.graph.attributes.sequences import checked_position, split_sizes
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.device.tensor import TensorSequence
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, kernel, require


def _of_one_type(*tensors: Tensor) -> TensorSequence:
    for tensor in tensors:
        prim.require_dtype("a tensor of the sequence", tensor, tensors[0].dtype)
    return TensorSequence(tensors)


@kernel("", "SequenceEmpty", since=11)
def sequence_empty(ctx: Context, *, dtype: int = 1) -> TensorSequence:
    return TensorSequence()


@kernel("", "SequenceConstruct", since=11)
def sequence_construct(ctx: Context, *tensors: Tensor) -> TensorSequence:
    return _of_one_type(*tensors)


@kernel("", "SequenceInsert", since=11)
def sequence_insert(ctx: Context, items: TensorSequence, x: Tensor, position: Tensor | None = None) -> TensorSequence:
    at = checked_position(ctx.read(position) if position else None, len(items), len(items))
    _of_one_type(*items[:1], x)
    return TensorSequence([*items[:at], x, *items[at:]])


@kernel("", "SequenceErase", since=11)
def sequence_erase(ctx: Context, items: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    at = checked_position(ctx.read(position) if position else None, len(items), len(items) - 1)
    return TensorSequence([*items[:at], *items[at + 1 :]])


@kernel("", "SequenceAt", since=11)
def sequence_at(ctx: Context, items: TensorSequence, position: Tensor) -> Tensor:
    return items[checked_position(ctx.read(position), len(items), len(items) - 1)]


@kernel("", "SequenceLength", since=11)
def sequence_length(ctx: Context, items: TensorSequence) -> Tensor:
    return ctx.tensor(len(items), "int64")


@kernel("", "ConcatFromSequence", since=11)
def concat_from_sequence(ctx: Context, items: TensorSequence, *, axis: int, new_axis: int) -> Tensor:
    require(items, "the sequence is empty, but must hold a tensor")
    y: Tensor = ctx.op("Concat", *(ctx.op("Unsqueeze", x, [axis]) if new_axis else x for x in items), axis=axis)
    return y


@kernel("", "SplitToSequence", since=11)
def split_to_sequence(
    ctx: Context, x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int
) -> TensorSequence:
    axis, strides = prim.checked_axis(axis, x.ndim), prim.dense_strides(x.shape)
    sizes, parts = split_sizes(ctx.read(split) if split else None, x.shape[axis]), TensorSequence()
    for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        part = prim.rearrange(ctx, Strided(x, strides, start * strides[axis]), (*before, size, *after))
        parts.append(part if split or keepdims else ctx.view(part, (*before, *after)))
    return parts
