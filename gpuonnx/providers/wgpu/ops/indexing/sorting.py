"""Operators that sort."""

import numpy as np

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, elementwise, kernel, require


@kernel("", "TopK")
def top_k(
    ctx: Context, x: Tensor, k: Tensor | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    axis = prim.checked_axis(axis, x.ndim)
    outer, length, inner = prim.around(x.shape, axis)
    given = prim.integers(ctx, k if isinstance(k, Tensor) else [k]) or []
    require(len(given) == 1 and 0 <= given[0] <= length, f"K is {given}, but must be one number in [0, {length}]")
    rows = prim.permute(ctx, ctx.view(x, (outer, length, inner)), [0, 2, 1])
    _, order = prim.sort(ctx, prim.sort_keys(ctx, rows, descending=bool(largest)))
    shape = (*x.shape[:axis], given[0], *x.shape[axis + 1 :])
    values, indices = ctx.empty(shape, x.dtype), ctx.empty(shape, np.int64)
    reads, writes = (
        {"x": prim.as_bits(ctx, x), "order": order},
        {"values": prim.as_bits(ctx, values), "indices": indices},
    )
    prim.launch(ctx, "top_k.wgsl", values.size, reads, writes, {"k": given[0], "length": length, "inner": inner})
    return values, indices


@kernel("", "Unique", since=11)
def unique(ctx: Context, x: Tensor, *, sorted: int, axis: int | None = None) -> list[Tensor]:
    if axis is None:
        x, axis = ctx.view(x, [x.size]), 0
    axis = prim.checked_axis(axis, x.ndim)
    outer, length, inner = prim.around(x.shape, axis)
    slices = ctx.view(prim.permute(ctx, ctx.view(x, (outer, length, inner)), [1, 0, 2]), (length, outer * inner))
    keys = _row_keys(ctx, prim.sort_keys(ctx, slices))
    ordered, origins = prim.sort(ctx, keys)
    rank = prim.search(ctx, ordered, keys)
    first = ctx.op("Gather", origins, rank)  # for each slice, the first that equals it
    count = int(ctx.read(prim.fold(ctx, elementwise(ctx, "i32(first == i)", np.int32, first=first), [0], "add")).item())

    # A second sort brings the first occurrences to the front, in the order asked for.
    place = prim.sort_keys(ctx, rank if sorted else first)
    repeats_last = elementwise(ctx, "place | vec2u(0u, u32(first != i))", np.uint64, place=place, first=first)
    places, firsts = prim.sort(ctx, repeats_last)
    indices = prim.rearrange(ctx, Strided(firsts, [1]), [count])
    end = prim.search(ctx, ordered, keys, after_equals=True)
    counts = elementwise(ctx, "end - start", np.int32, start=rank, end=end)
    numbers = [indices, prim.search(ctx, places, place), ctx.op("Gather", counts, indices)]
    return [ctx.op("Gather", x, indices, axis=axis), *(prim.convert(ctx, tensor, np.int64) for tensor in numbers)]


def _row_keys(ctx: Context, keys: Tensor) -> Tensor:
    """One key for each row of keys, in the rows' dictionary order. Neighbours join as the pair of their ranks."""
    rows, width = keys.shape
    if width == 0:
        return ctx.tensor(np.zeros(rows, np.uint64))
    while width > 1:
        ranks = prim.search(ctx, prim.sort(ctx, ctx.view(keys, [keys.size]))[0], keys)
        # The pairs of an odd width overlap once, which does not change the order.
        starts = np.minimum(np.arange(0, width, 2), width - 2)
        left, right = (ctx.op("Gather", ranks, ctx.tensor(columns), axis=1) for columns in (starts, starts + 1))
        keys, width = (elementwise(ctx, "vec2u(u32(right), u32(left))", np.uint64, left=left, right=right), len(starts))
    return ctx.view(keys, [rows])
