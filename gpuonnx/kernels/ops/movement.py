"""Operators that copy elements to places that the shapes alone decide."""

from collections.abc import Sequence

from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import kernel
from gpuonnx.kernels.toolkit.checks import checked_axes, checked_axis, integers, require
from gpuonnx.kernels.toolkit.strided import Strided, dense_strides, move, permute, rearrange
from gpuonnx.text import shape_text

Integers = Tensor | Sequence[int]


@kernel("", "Transpose")
def transpose(ctx: Context, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = list(perm or reversed(range(x.ndim)))
    require(sorted(order) == list(range(x.ndim)), f"perm is {order}, but must list each of {x.ndim} axes once")
    return permute(ctx, x, order)


@kernel("", "Concat", since=4)
def concat(ctx: Context, *parts: Tensor, axis: int) -> Tensor:
    axis = checked_axis(axis, parts[0].ndim)
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    for at, part in enumerate(parts):
        require(
            part.ndim == parts[0].ndim and (part.shape[:axis], part.shape[axis + 1 :]) == (before, after),
            f"input {at} has shape {shape_text(part.shape)}, but must have {shape_text([*before, None, *after])}",
        )
    result = ctx.empty((*before, sum(part.shape[axis] for part in parts), *after), parts[0].dtype)
    strides, offset = dense_strides(result.shape), 0
    for part in parts:
        move(ctx, Strided(part, dense_strides(part.shape)), Strided(result, strides, offset), part.shape)
        offset += part.shape[axis] * strides[axis]
    return result


@kernel("", "Slice")
def slice_(
    ctx: Context,
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    firsts, lasts = integers(ctx, starts) or [], integers(ctx, ends) or []
    sliced = checked_axes(integers(ctx, axes) or range(len(firsts)), x.ndim)
    strides = integers(ctx, steps) or [1] * len(firsts)
    lengths = [len(values) for values in (firsts, lasts, sliced, strides)]
    require(len(set(lengths)) == 1, f"starts, ends, axes and steps have lengths {lengths}, which must be equal")
    require(0 not in strides, f"steps is {strides}, but must not hold a 0")
    shape, source, offset = list(x.shape), dense_strides(x.shape), 0
    for axis, first, last, step in zip(sliced, firsts, lasts, strides, strict=True):
        size = x.shape[axis]
        first, last = (at + size if at < 0 else at for at in (first, last))
        top = size if step > 0 else size - 1
        taken = range(min(max(first, 0), top), min(max(last, 0 if step > 0 else -1), top), step)
        shape[axis] = len(taken)
        offset += taken.start * source[axis]
        source[axis] *= step if len(taken) > 1 else 0
    return rearrange(ctx, Strided(x, source, offset), shape)
