"""Convolutions as matrix products.

Conv gathers its second factor on the fly. ConvTranspose computes each input position's window, and adds the
overlapping windows up as Col2Im does.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuonnx.graph.attributes.conv_pool import Windows, sliding_windows, transposed_windows
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Tensor, elementwise, kernel, require


def filter_taps(x: Tensor, w: Tensor, kernel_shape: Sequence[int] | None) -> list[int]:
    prim.require_rank("X", x, 3)
    require(w.ndim == x.ndim, f"W has rank {w.ndim}, but must have X's rank, {x.ndim}")
    taps = list(w.shape[2:])
    require(list(kernel_shape or taps) == taps, f"kernel_shape is {kernel_shape}, but must be W's, {taps}")
    return taps


def window_params(windows: Sequence[Windows]) -> dict[str, Any]:
    fields = ("size", "count", "taps", "stride", "dilation", "before")
    return {field: [getattr(axis, field) for axis in windows] for field in fields}


def convolve(
    ctx: Context,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    """Conv, in the working dtype."""
    taps = filter_taps(x, w, kernel_shape)
    batch, channels, *sizes = x.shape
    filters, filter_channels = w.shape[:2]
    require(group > 0 and filters % group == 0, f"group is {group}, but must divide W's {filters} filters")
    require(
        channels == filter_channels * group,
        f"X has {channels} channels, but must have {filter_channels * group}: W's {filter_channels} "
        f"for each of {group} groups",
    )
    params = window_params(sliding_windows(sizes, taps, **geometry))
    reads = {"x": x, "w": w}
    if bias:
        prim.require_shape("B", bias, [filters])
        reads["bias"] = bias
    positions, depth = math.prod(params["count"]), math.prod(w.shape[1:])
    layout = prim.Layout(group, filters // group, positions, depth, along_depth=(True, False), samples=batch)
    params["channels"] = filter_channels
    y = prim.product(ctx, "conv.wgsl", layout, reads, params, rank=len(sizes), is_pointwise=math.prod(taps) == 1)
    return ctx.view(y, (batch, filters, *params["count"]))


def add_channel_bias(ctx: Context, y: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    if bias is None:
        return prim.convert(ctx, y, like.dtype)
    prim.require_shape("B", bias, y.shape[1:2])
    return elementwise(ctx, "y + b", like.dtype, y=y, b=ctx.view(bias, bias.shape + (1,) * (y.ndim - 2)))


@kernel("", "Conv")
def conv(ctx: Context, x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor:
    return prim.convert(ctx, convolve(ctx, x, w, b, **attributes), x.dtype)


def _overlap_add(ctx: Context, x: Tensor, planes: tuple[int, int], windows: Sequence[Windows]) -> Tensor:
    """[*planes, *taps, *counts] to [*planes, *sizes]. Each position collects the taps that land on it."""
    taps, sizes = [along.taps for along in windows], [along.count for along in windows]
    for axis, along in enumerate(windows):
        prim.require_table_fits(ctx, along.size)
        # Those are the taps with tap * dilation = position + before, modulo the stride.
        common = math.gcd(along.stride, along.dilation)
        step = along.stride // common
        whole, rest = np.divmod(np.arange(along.size) + along.before, common)
        nearest = np.where(rest, along.taps, whole * pow(along.dilation // common, -1, step) % step)
        sizes[axis] = along.size
        middle = math.prod([*taps[axis + 1 :], *sizes[:axis]])
        x = prim.sweep(
            ctx,
            "overlap_add.wgsl",
            (math.prod(planes) * middle, *sizes[axis:]),
            1,
            -(-along.taps // step),
            "add",
            {"x": x, "nearest_taps": ctx.tensor(nearest, np.int32)},
            {**vars(along), "window_taps": along.taps, "tap_step": step, "middle": middle},
        )
    return ctx.view(x, (*planes, *sizes))


@kernel("", "ConvTranspose")
def conv_transpose(
    ctx: Context,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    group: int,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    taps = filter_taps(x, w, kernel_shape)
    batch, channels, *counts = x.shape
    require(channels == w.shape[0], f"X has {channels} channels, but must have W's {w.shape[0]}")
    require(group > 0 and channels % group == 0, f"group is {group}, but must divide X's {channels} channels")
    windows = transposed_windows(counts, taps, **geometry)
    layout = prim.Layout(group, math.prod(w.shape[1:]), math.prod(counts), channels // group, (False, False), batch)
    columns = prim.product(ctx, "conv_transpose.wgsl", layout, {"x": x, "w": w}, {})
    return add_channel_bias(ctx, _overlap_add(ctx, columns, (batch, w.shape[1] * group), windows), b, like=x)


@kernel("", "Col2Im")
def col2im(ctx: Context, x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any) -> Tensor:
    require(x.ndim == 3, f"the input has rank {x.ndim}, but must have rank 3")
    sizes, taps = prim.integers(ctx, image_shape) or [], prim.integers(ctx, block_shape) or []
    require(min(sizes, default=-1) >= 0, f"image_shape is {sizes}, but must hold sizes of at least 0")
    require(
        len(taps) == len(sizes) and min(taps) > 0, f"block_shape is {taps}, but must hold {len(sizes)} positive sizes"
    )
    windows = sliding_windows(sizes, taps, **geometry)
    channels, rest = divmod(x.shape[1], math.prod(taps))
    blocks = math.prod(along.count for along in windows)
    require(rest == 0, f"the input has {x.shape[1]} rows, but must have a multiple of a block's {math.prod(taps)}")
    require(x.shape[2] == blocks, f"the input has {x.shape[2]} blocks, but must have the image's {blocks}")
    return prim.convert(ctx, _overlap_add(ctx, x, (x.shape[0], channels), windows), x.dtype)
