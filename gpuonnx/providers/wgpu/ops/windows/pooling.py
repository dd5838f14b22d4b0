"""Pooling. Maxima and sums are separable, so each axis takes one pass."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from gpuonnx.graph.attributes.conv_pool import Windows, pooling_windows, transposed_windows
from gpuonnx.graph.values import Array
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.indexing.scatter import scatter_rows
from gpuonnx.providers.wgpu.ops.reduction.reduce import mean
from gpuonnx.providers.wgpu.primitives import Context, Tensor, elementwise, kernel, require


def _windows(x: Tensor, **geometry: Any) -> list[Windows]:
    prim.require_rank("X", x, 3)
    return pooling_windows(x.shape[2:], **geometry)


def _pool_axis(
    ctx: Context, x: Tensor, axis: int, along: Windows, operation: str, term: str = "x", **given: Tensor
) -> Tensor:
    """As `fold`, for each window along one axis."""
    shape = (*x.shape[:axis], along.count, *x.shape[axis + 1 :])
    reads = {"x": x, **given}
    return prim.sweep(
        ctx, "pooling.wgsl", shape, axis, along.taps, operation, reads, vars(along), formula=term, given=tuple(given)
    )


def _pool(ctx: Context, x: Tensor, windows: Sequence[Windows], operation: str) -> Tensor:
    for axis, along in enumerate(windows, start=2):
        x = _pool_axis(ctx, x, axis, along, operation)
    return x


@kernel("", "MaxPool")
def max_pool(ctx: Context, x: Tensor, *, storage_order: int = 0, **geometry: Any) -> Tensor | tuple[Tensor, Tensor]:
    windows = _windows(x, **geometry)
    y = prim.convert(ctx, _pool(ctx, x, windows, "max"), x.dtype)
    if ctx.output_count == 1:
        return y
    # A key's high word is the value and its low word the inverted index, so the first maximum has the greatest key.
    best = _pool(ctx, elementwise(ctx, "vec2u(~u32(i), sort_key_$T(x).x)", np.uint64, x=x), windows, "max")
    at, sizes = "i32(~best.x)", x.shape[2:]
    index = at
    if storage_order:
        terms = [f"{at} / params.stride_{k} % params.size_{k} * params.moved_{k}" for k in range(len(sizes))]
        index = " + ".join([f"{at} / params.plane * params.plane", *terms])
    layout = {"size": sizes, "stride": prim.dense_strides(sizes), "moved": prim.dense_strides(sizes[::-1])[::-1]}
    formula = f"int64_from_i32(select({index}, -1, {at} < 0))"  # -1 for a window that is all padding
    return y, elementwise(ctx, formula, np.int64, {**layout, "plane": math.prod(sizes)}, best=best)


@kernel("", "AveragePool")
def average_pool(ctx: Context, x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    windows = _windows(x, **geometry)
    total = _pool(ctx, x, windows, "add")
    counts = reduce(np.multiply.outer, [_counted_taps(along, bool(count_include_pad)) for along in windows])
    return elementwise(ctx, "total / count", x.dtype, total=total, count=ctx.tensor(counts, np.float32))


def _counted_taps(along: Windows, with_padding: bool) -> Array:
    """With ceil_mode, a window can reach beyond the padding too, and those taps never count."""
    origins = np.arange(along.count) * along.stride - along.before
    limits = (-along.before, along.size + along.after) if with_padding else (0, along.size)
    first, end = ((-((origins - limit) // along.dilation)).clip(0, along.taps) for limit in limits)
    return np.asarray(end - first)


def _norm(ctx: Context, p: float, combine: Callable[..., Tensor]) -> Tensor:
    """`combine(operation, term, **given)` folds or pools the elements."""
    require(p > 0, f"p is {p}, but must be positive")
    order, largest = prim.literal(p, np.float32), combine("max", "abs_f32(x)")
    total = combine("add", f"norm_term(x, largest, {order})", largest=largest)
    return elementwise(ctx, f"norm_of_terms(total, largest, {order})", np.float32, total=total, largest=largest)


@kernel("", "LpPool")
def lp_pool(ctx: Context, x: Tensor, *, p: float, **geometry: Any) -> Tensor:
    y = x
    for axis, along in enumerate(_windows(x, **geometry), start=2):
        y = _norm(ctx, p, partial(_pool_axis, ctx, y, axis, along))
    return prim.convert(ctx, y, x.dtype)


@kernel("", "GlobalLpPool")
def global_lp_pool(ctx: Context, x: Tensor, *, p: float) -> Tensor:
    prim.require_rank("X", x, 2)
    return prim.convert(ctx, _norm(ctx, p, partial(prim.fold, ctx, x, range(2, x.ndim))), x.dtype)


@kernel("", "GlobalAveragePool")
def global_average_pool(ctx: Context, x: Tensor) -> Tensor:
    prim.require_rank("X", x, 2)
    return mean(ctx, x, range(2, x.ndim))


@kernel("", "GlobalMaxPool")
def global_max_pool(ctx: Context, x: Tensor) -> Tensor:
    prim.require_rank("X", x, 2)
    return prim.convert(ctx, prim.fold(ctx, x, range(2, x.ndim), "max"), x.dtype)


@kernel("", "MaxUnpool")
def max_unpool(ctx: Context, x: Tensor, indices: Tensor, output_shape: Tensor | None = None, **geometry: Any) -> Tensor:
    prim.require_rank("X", x, 3)
    prim.require_shape("I", indices, x.shape)
    shape = prim.integers(ctx, output_shape)
    if shape is None:
        shape = [*x.shape[:2], *(along.size for along in transposed_windows(x.shape[2:], **geometry))]
    require(
        len(shape) == x.ndim and min(shape) >= 0, f"output_shape is {shape}, but must hold {x.ndim} sizes of at least 0"
    )
    zeros = prim.filled(ctx, tuple(shape), np.zeros(1, x.dtype))
    prim.require_within(ctx, "I", indices, 0, zeros.size - 1)
    return scatter_rows(ctx, zeros, prim.convert(ctx, indices, np.int32), x)
