"""Operators that sort."""

import numpy as np

from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.checks import checked_axis, integers, require
from gpuonnx.providers.wgpu.primitives.launch import launch
from gpuonnx.providers.wgpu.primitives.reduce_scan import fold
from gpuonnx.providers.wgpu.primitives.sort import search, sort, sort_keys
from gpuonnx.providers.wgpu.primitives.strided import Strided, around, as_bits, convert, elementwise, permute, rearrange
from gpuonnx.runtime.provider.kernel import kernel


@kernel("", "TopK")
def top_k(
    ctx: Context, x: Tensor, k: Tensor | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    axis = checked_axis(axis, x.ndim)
    outer, length, inner = around(x.shape, axis)
    given = integers(ctx, k if isinstance(k, Tensor) else [k]) or []
    require(len(given) == 1 and 0 <= given[0] <= length, f"K is {given}, but must be one number in [0, {length}]")
    rows = permute(ctx, ctx.view(x, (outer, length, inner)), [0, 2, 1])
    _, order = sort(ctx, sort_keys(ctx, rows, descending=bool(largest)))
    shape = (*x.shape[:axis], given[0], *x.shape[axis + 1 :])
    values, indices = ctx.empty(shape, x.dtype), ctx.empty(shape, np.int64)
    reads, writes = {"x": as_bits(ctx, x), "order": order}, {"values": as_bits(ctx, values), "indices": indices}
    launch(ctx, "ops/sorting_pick.wgsl", values.size, reads, writes, {"k": given[0], "length": length, "inner": inner})
    return values, indices


@kernel("", "Unique", since=11)
def unique(ctx: Context, x: Tensor, *, sorted: int, axis: int | None = None) -> list[Tensor]:
    if axis is None:
        x, axis = ctx.view(x, [x.size]), 0
    axis = checked_axis(axis, x.ndim)
    outer, length, inner = around(x.shape, axis)
    slices = ctx.view(permute(ctx, ctx.view(x, (outer, length, inner)), [1, 0, 2]), (length, outer * inner))
    keys = _row_keys(ctx, sort_keys(ctx, slices))
    ordered, origins = sort(ctx, keys)
    rank = search(ctx, ordered, keys)
    first = ctx.op("Gather", origins, rank)  # for each slice, the first that equals it
    count = int(ctx.read(fold(ctx, elementwise(ctx, "i32(first == i)", np.int32, first=first), [0], "add")).item())

    # A second sort brings the first occurrences to the front, in the order asked for.
    place = sort_keys(ctx, rank if sorted else first)
    places, firsts = sort(
        ctx, elementwise(ctx, "place | vec2u(0u, u32(first != i))", np.uint64, place=place, first=first)
    )
    indices = rearrange(ctx, Strided(firsts, [1]), [count])
    counts = elementwise(ctx, "end - start", np.int32, start=rank, end=search(ctx, ordered, keys, after_equals=True))
    numbers = [indices, search(ctx, places, place), ctx.op("Gather", counts, indices)]
    return [ctx.op("Gather", x, indices, axis=axis), *(convert(ctx, tensor, np.int64) for tensor in numbers)]


def _row_keys(ctx: Context, keys: Tensor) -> Tensor:
    """One key for each row of keys, in the rows' dictionary order. Neighbours join as the pair of their ranks."""
    rows, width = keys.shape
    if width == 0:
        return ctx.tensor(np.zeros(rows, np.uint64))
    while width > 1:
        ranks = search(ctx, sort(ctx, ctx.view(keys, [keys.size]))[0], keys)
        # The pairs of an odd width overlap once, which does not change the order.
        starts = np.minimum(np.arange(0, width, 2), width - 2)
        left, right = (ctx.op("Gather", ranks, ctx.tensor(columns), axis=1) for columns in (starts, starts + 1))
        keys, width = elementwise(ctx, "vec2u(u32(right), u32(left))", np.uint64, left=left, right=right), len(starts)
    return ctx.view(keys, [rows])
