"""Operators that write where a tensor of indices says.

The updates are sorted by address, so those for one place are combined in a fixed order, without atomics.
"""

import numpy as np
from numpy.typing import DTypeLike

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.indexing.gather import as_matrix, element_addresses, take, tuple_addresses
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, elementwise, kernel, require

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")
_COMBINED_ROWS = 64


def scatter_rows(ctx: Context, x: Tensor, addresses: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """`updates` holds, for each address, a value for the axes of `x` that addresses do not span."""
    require(reduction in _REDUCTIONS, f"reduction is {reduction!r}, but must be one of {', '.join(_REDUCTIONS)}")
    if not updates.size:
        return x
    keys, order = prim.sort(ctx, prim.convert(ctx, ctx.view(addresses, (addresses.size,)), np.uint64))
    rows = take(ctx, as_matrix(ctx, updates, addresses.ndim), order, 0)
    if reduction == "none":
        return ctx.view(_applied(ctx, prim.as_bits(ctx, x), keys, prim.as_bits(ctx, rows), ""), x.shape, x.dtype)
    if reduction == "mean":
        return _mean(ctx, x, keys, rows)
    if x.dtype == np.bool_:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    return _reduced(ctx, x, keys, prim.convert(ctx, rows, prim.working_dtype(x.dtype)), reduction)


def _reduced(ctx: Context, x: Tensor, keys: Tensor, rows: Tensor, operation: str) -> Tensor:
    """Overwrites `rows`."""
    combine = f"{operation}_{prim.wgsl_type(x.dtype)}"
    (count, inner), step = rows.shape, 1
    while step < count:
        params = {"count": count, "inner": inner, "step": step, "span": min(step * _COMBINED_ROWS, count)}
        prim.launch(ctx, "scatter_combine.wgsl", rows.size, {"keys": keys}, {"rows": rows}, params, combine=combine)
        step *= _COMBINED_ROWS
    return _applied(ctx, x, keys, rows, combine)


def _applied(ctx: Context, x: Tensor, keys: Tensor, rows: Tensor, combine: str) -> Tensor:
    y = ctx.empty(x.shape, x.dtype)
    params = {"count": rows.shape[0], "inner": rows.shape[1]}
    prim.launch(ctx, "scatter.wgsl", y.size, {"x": x, "keys": keys, "rows": rows}, {"y": y}, params, combine=combine)
    return y


def _mean(ctx: Context, x: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
    def total(term: str, dtype: DTypeLike) -> Tensor:
        own, added = (elementwise(ctx, term, dtype, x=values) for values in (x, rows))
        return _reduced(ctx, own, keys, added, "add")

    kind = prim.wgsl_type(x.dtype)
    require(kind != "bool", "reduction is 'mean', so the data must be numbers, not bool")
    counts = total("1", np.int32)
    if kind == "f32":
        sums = {"total": total("x", np.float32), "shrunk": total("x * 0x1p-32f", np.float32)}
        return elementwise(ctx, "mean_of_sums(total, shrunk, n)", x.dtype, None, n=counts, **sums)
    high = total("vec2u(x.y, 0u)" if kind == "uint64" else "int64_from_i32(i32(int64_from_$T(x).y))", np.int64)
    low = total("vec2u(int64_from_$T(x).x, 0u)", np.int64)
    return elementwise(ctx, f"{kind}_from_int64(wide_floor_mean(high, low, n))", x.dtype, high=high, low=low, n=counts)


@kernel("", "ScatterElements")
def scatter_elements(
    ctx: Context, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    prim.require_shape("updates", updates, indices.shape)
    return scatter_rows(ctx, x, element_addresses(ctx, x, indices, axis), updates, reduction)


scatter = kernel("", "Scatter")(scatter_elements.function)


@kernel("", "ScatterND")
def scatter_nd(ctx: Context, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    addresses = tuple_addresses(ctx, x, indices)
    prim.require_shape("updates", updates, addresses.shape + x.shape[indices.shape[-1] :])
    return scatter_rows(ctx, x, addresses, updates, reduction)


@kernel("", "TensorScatter")
def tensor_scatter(
    ctx: Context, cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    require(mode in ("linear", "circular"), f"mode is {mode!r}, but must be linear or circular")
    axis = prim.checked_axis(axis, cache.ndim)
    require(axis > 0, "axis names the batch's axis, but must name a later one")
    room = cache.shape[axis]
    length = min(update.shape[axis], room) if update.ndim == cache.ndim else room
    prim.require_shape("update", update, (*cache.shape[:axis], length, *cache.shape[axis + 1 :]))
    starts = write_indices or ctx.tensor(np.zeros(cache.shape[0], np.int64))
    prim.require_shape("write_indices", starts, cache.shape[:1])
    prim.require_within(ctx, "write_indices", starts, 0, room - length if mode == "linear" else 2**63 - 1)
    start = "i32(start.x - div_uint64(start, int64_from_i32(params.room)).x * u32(params.room))"
    formula = f"i / params.length * params.room + ({start} + i % params.length) % params.room"
    sources, params = {"start": Strided(starts, [1] + [0] * axis)}, {"length": length, "room": room}
    addresses = prim.evaluate(ctx, formula, np.int32, update.shape[: axis + 1], sources, params)
    return scatter_rows(ctx, cache, addresses, update)
