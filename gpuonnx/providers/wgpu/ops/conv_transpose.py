"""ConvTranspose, as a matrix product that gives each input position's window, and Col2Im, which adds them up."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuonnx.graph.attributes.conv_pool import Windows, sliding_windows, transposed_windows
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.ops.addresses import require_table_fits
from gpuonnx.providers.wgpu.ops.conv import add_channel_bias, filter_taps
from gpuonnx.providers.wgpu.ops.sweep import sweep
from gpuonnx.providers.wgpu.primitives.checks import integers, require
from gpuonnx.providers.wgpu.primitives.gemm import Layout, product
from gpuonnx.providers.wgpu.primitives.strided import convert
from gpuonnx.runtime.provider.kernel import kernel


def _overlap_add(ctx: Context, x: Tensor, planes: tuple[int, int], windows: Sequence[Windows]) -> Tensor:
    """[*planes, *taps, *counts] to [*planes, *sizes]. Each position collects the taps that land on it."""
    taps, sizes = [along.taps for along in windows], [along.count for along in windows]
    for axis, along in enumerate(windows):
        require_table_fits(ctx, along.size)
        # Those are the taps with tap * dilation = position + before, modulo the stride.
        common = math.gcd(along.stride, along.dilation)
        step = along.stride // common
        whole, rest = np.divmod(np.arange(along.size) + along.before, common)
        nearest = np.where(rest, along.taps, whole * pow(along.dilation // common, -1, step) % step)
        sizes[axis] = along.size
        middle = math.prod([*taps[axis + 1 :], *sizes[:axis]])
        x = sweep(
            ctx,
            "ops/overlap_add.wgsl",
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
    layout = Layout(group, math.prod(w.shape[1:]), math.prod(counts), channels // group, (False, False), batch)
    columns = product(ctx, "ops/conv_transpose.wgsl", layout, {"x": x, "w": w}, {})
    return add_channel_bias(ctx, _overlap_add(ctx, columns, (batch, w.shape[1] * group), windows), b, like=x)


@kernel("", "Col2Im")
def col2im(ctx: Context, x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any) -> Tensor:
    require(x.ndim == 3, f"the input has rank {x.ndim}, but must have rank 3")
    sizes, taps = integers(ctx, image_shape) or [], integers(ctx, block_shape) or []
    require(min(sizes, default=-1) >= 0, f"image_shape is {sizes}, but must hold sizes of at least 0")
    require(
        len(taps) == len(sizes) and min(taps) > 0, f"block_shape is {taps}, but must hold {len(sizes)} positive sizes"
    )
    windows = sliding_windows(sizes, taps, **geometry)
    channels, rest = divmod(x.shape[1], math.prod(taps))
    blocks = math.prod(along.count for along in windows)
    require(rest == 0, f"the input has {x.shape[1]} rows, but must have a multiple of a block's {math.prod(taps)}")
    require(x.shape[2] == blocks, f"the input has {x.shape[2]} blocks, but must have the image's {blocks}")
    return convert(ctx, _overlap_add(ctx, x, (x.shape[0], channels), windows), x.dtype)
