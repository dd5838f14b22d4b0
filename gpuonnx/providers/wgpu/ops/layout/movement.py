"""Operators that copy elements to places that shapes and parameters alone decide."""

import itertools
from collections.abc import Sequence

import numpy as np

from gpuonnx.graph.values import Array
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.indexing.gather import take
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, kernel, require
from gpuonnx.text import shape_text

Integers = Tensor | Sequence[int]
_PAD_MODES = ("constant", "reflect", "edge", "wrap")


@kernel("", "Transpose")
def transpose(ctx: Context, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = list(perm or reversed(range(x.ndim)))
    require(sorted(order) == list(range(x.ndim)), f"perm is {order}, but must list each of {x.ndim} axes once")
    return prim.permute(ctx, x, order)


@kernel("", "Concat", since=4)
def concat(ctx: Context, *parts: Tensor, axis: int) -> Tensor:
    axis = prim.checked_axis(axis, parts[0].ndim)
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    for at, part in enumerate(parts):
        require(
            part.ndim == parts[0].ndim and (part.shape[:axis], part.shape[axis + 1 :]) == (before, after),
            f"input {at} has shape {shape_text(part.shape)}, but must have {shape_text([*before, None, *after])}",
        )
    result = ctx.empty((*before, sum(part.shape[axis] for part in parts), *after), parts[0].dtype)
    strides, offset = prim.dense_strides(result.shape), 0
    for part in parts:
        prim.move(ctx, Strided(part, prim.dense_strides(part.shape)), Strided(result, strides, offset), part.shape)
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
    firsts, lasts = prim.integers(ctx, starts) or [], prim.integers(ctx, ends) or []
    sliced = prim.checked_axes(prim.integers(ctx, axes) or range(len(firsts)), x.ndim)
    strides = prim.integers(ctx, steps) or [1] * len(firsts)
    lengths = [len(values) for values in (firsts, lasts, sliced, strides)]
    require(len(set(lengths)) == 1, f"starts, ends, axes and steps have lengths {lengths}, which must be equal")
    require(0 not in strides, f"steps is {strides}, but must not hold a 0")
    shape, source, offset = list(x.shape), prim.dense_strides(x.shape), 0
    for axis, first, last, step in zip(sliced, firsts, lasts, strides, strict=True):
        size = x.shape[axis]
        first, last = (at + size if at < 0 else at for at in (first, last))
        top = size if step > 0 else size - 1
        taken = range(min(max(first, 0), top), min(max(last, 0 if step > 0 else -1), top), step)
        shape[axis] = len(taken)
        offset += taken.start * source[axis]
        source[axis] *= step if len(taken) > 1 else 0
    return prim.rearrange(ctx, Strided(x, source, offset), shape)


@kernel("", "Split", since=2)
def split_(
    ctx: Context, x: Tensor, split: Integers | None = None, *, axis: int, num_outputs: int | None = None
) -> list[Tensor]:
    axis = prim.checked_axis(axis, x.ndim)
    size, parts, sizes = x.shape[axis], ctx.output_count, prim.integers(ctx, split)
    require(num_outputs in (None, parts), f"num_outputs is {num_outputs}, but the node has {parts} outputs")
    require(not (sizes and num_outputs), "split and num_outputs are both given, but only one may be")
    if not sizes:
        require(ctx.opset >= 18 or size % parts == 0, f"{parts} equal parts must divide axis {axis}, of size {size}")
        most = -(-size // parts)
        sizes = [most] * (parts - 1) + [size - most * (parts - 1)]
    require(
        len(sizes) == parts and min(sizes) >= 0 and sum(sizes) == size,
        f"split is {sizes}, but must hold {parts} sizes of at least 0 that add up to {size}",
    )
    strides = prim.dense_strides(x.shape)
    return [
        prim.rearrange(ctx, Strided(x, strides, start * strides[axis]), (*x.shape[:axis], length, *x.shape[axis + 1 :]))
        for start, length in zip(itertools.accumulate([0, *sizes]), sizes, strict=False)
    ]


@kernel("", "Expand")
def expand(ctx: Context, x: Tensor, shape: Integers) -> Tensor:
    asked = prim.integers(ctx, shape) or []
    require(min(asked, default=0) >= 0, f"shape is {asked}, but its sizes must be at least 0")
    target = prim.broadcast_shape(x.shape, asked)
    return prim.rearrange(ctx, Strided(x, prim.broadcast_strides(x.shape, target)), target)


@kernel("", "Tile", since=6)
def tile(ctx: Context, x: Tensor, repeats: Tensor) -> Tensor:
    times = prim.integers(ctx, repeats) or []
    require(
        len(times) == x.ndim and min(times, default=0) >= 0,
        f"repeats is {times}, but must hold {x.ndim} counts of at least 0",
    )
    pairs = list(zip(times, x.shape, strict=True))
    strides = [step for stride in prim.dense_strides(x.shape) for step in (0, stride)]
    tiled = prim.rearrange(ctx, Strided(x, strides), [size for pair in pairs for size in pair])
    return ctx.view(tiled, [count * size for count, size in pairs])


def _require_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    require(x.ndim == 4, f"the input has rank {x.ndim}, but must have rank 4")
    require(blocksize > 0, f"blocksize is {blocksize}, but must be at least 1")
    require(mode in ("DCR", "CRD"), f"mode is {mode!r}, but must be DCR or CRD")


@kernel("", "DepthToSpace")
def depth_to_space(ctx: Context, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _require_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    channels, rest = divmod(depth, blocksize**2)
    require(rest == 0, f"blocksize is {blocksize}, but its square must divide the input's {depth} channels")
    if mode == "DCR":
        y = prim.permute(ctx, ctx.view(x, (batch, blocksize, blocksize, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        y = prim.permute(ctx, ctx.view(x, (batch, channels, blocksize, blocksize, height, width)), (0, 1, 4, 2, 5, 3))
    return ctx.view(y, (batch, channels, height * blocksize, width * blocksize))


@kernel("", "SpaceToDepth")
def space_to_depth(ctx: Context, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _require_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    require(
        height % blocksize == width % blocksize == 0,
        f"blocksize is {blocksize}, but must divide the input's height and width, {height} and {width}",
    )
    rows, columns = height // blocksize, width // blocksize
    blocks = ctx.view(x, (batch, channels, rows, blocksize, columns, blocksize))
    y = prim.permute(ctx, blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ctx.view(y, (batch, channels * blocksize**2, rows, columns))


@kernel("", "Pad", since=2)
def pad(
    ctx: Context,
    x: Tensor,
    pads: Integers,
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
    value: float = 0.0,
) -> Tensor:
    """A gather along each padded axis."""
    require(mode in _PAD_MODES, f"mode is {mode!r}, but must be one of {', '.join(_PAD_MODES)}")
    padded = range(x.ndim) if axes is None else prim.checked_axes(prim.integers(ctx, axes) or [], x.ndim)
    amounts = prim.integers(ctx, pads) or []
    require(len(amounts) == 2 * len(padded), f"pads is {amounts}, but must hold {2 * len(padded)} values")
    fill = constant_value or ctx.tensor(value, x.dtype)
    require(fill.size == 1 or mode != "constant", f"constant_value has {fill.size} elements, but must have one")
    for axis, before, after in zip(padded, amounts, amounts[len(padded) :], strict=False):
        size = x.shape[axis]
        require(size + before + after >= 0, f"pads take {-before - after} from axis {axis}, which has only {size}")
        if before or after:
            prim.require_table_fits(ctx, size + before + after)
            x = take(ctx, x, ctx.tensor(_pad_sources(axis, size, before, after, mode), np.int32), axis, fill)
    return x


def _pad_sources(axis: int, size: int, before: int, after: int, mode: str) -> Array:
    """The position that each output reads; `size` means the constant. Negative pads crop first."""
    first = max(-before, 0)
    kept = size - first - max(-after, 0)
    at = np.arange(size + before + after) - max(before, 0)
    if mode == "constant" or not at.size:
        return np.where((at >= 0) & (at < kept), at + first, size)
    require(kept > 0, f"mode is {mode!r}, which must have an element to repeat, but axis {axis} keeps none")
    if mode == "reflect":
        return np.asarray(first + kept - 1 - np.abs(at % max(2 * kept - 2, 1) - (kept - 1)))
    return np.asarray(first + (at % kept if mode == "wrap" else at.clip(0, kept - 1)))
