"""Operators that interpolate at positions which another tensor gives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuonnx.errors import Unsupported
from gpuonnx.graph.attributes.conv_pool import sliding_windows
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.ops.conv import add_channel_bias, convolve, filter_taps, window_params
from gpuonnx.providers.wgpu.primitives.checks import require, require_rank, require_shape
from gpuonnx.providers.wgpu.primitives.dtypes import wgsl_type
from gpuonnx.providers.wgpu.primitives.launch import LOOP_BUDGET, launch
from gpuonnx.runtime.provider.kernel import kernel
from gpuonnx.text import shape_text

_PADDINGS = ("zeros", "border", "reflection")
_LONGEST_AXIS = 2**19  # the shader counts 512ths of an element in an i32


@kernel("", "GridSample")
def grid_sample(ctx: Context, x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    prefix = "bi" if ctx.opset < 20 else ""
    widths = {"nearest": 1, f"{prefix}linear": 2, f"{prefix}cubic": 4}
    require(mode in widths, f"mode is {mode!r}, but must be one of {', '.join(widths)}")
    require(padding_mode in _PADDINGS, f"padding_mode is {padding_mode!r}, but must be one of {', '.join(_PADDINGS)}")
    require_rank("X", x, 3)
    batch, channels, *sizes = x.shape
    rank = len(sizes)
    require(
        grid.ndim == x.ndim and (grid.shape[0], grid.shape[-1]) == (batch, rank),
        f"grid has shape {shape_text(grid.shape)}, but must have {shape_text([batch, *[None] * rank, rank])}",
    )
    if wgsl_type(x.dtype) != "f32" or wgsl_type(grid.dtype) != "f32":
        raise Unsupported(f"the kernel samples floats, not {x.dtype.name}")
    if max(sizes) > _LONGEST_AXIS or widths[mode] ** rank > LOOP_BUDGET:
        raise Unsupported(f"the kernel samples axes of up to {_LONGEST_AXIS:,}, with up to {LOOP_BUDGET:,} taps")
    y = ctx.empty((batch, channels, *grid.shape[1:-1]), x.dtype)
    require(x.size or not y.size, f"X has shape {shape_text(x.shape)}, but must have an element to sample")
    points = math.prod(y.shape[2:])
    params = {"size": sizes, "channels": channels, "points": points, "align_corners": bool(align_corners)}
    reads, width = {"x": x, "grid": grid}, widths[mode]
    launch(ctx, "ops/grid_sample.wgsl", y.size, reads, {"y": y}, params, rank=rank, width=width, padding=padding_mode)
    return y


@kernel("", "DeformConv")
def deform_conv(
    ctx: Context,
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    taps = filter_taps(x, w, kernel_shape)
    batch, channels, *sizes = x.shape
    require(channels == w.shape[1] * group, f"X has {channels} channels, but must have {w.shape[1] * group}")
    require(
        offset_group > 0 and channels % offset_group == 0,
        f"offset_group is {offset_group}, but must divide X's {channels} channels",
    )
    params = window_params(sliding_windows(sizes, taps, **geometry))
    counts, all_taps = params["count"], math.prod(taps)
    require_shape("offset", offset, (batch, offset_group * all_taps * len(sizes), *counts))
    reads = {"x": x, "offset": offset}
    if mask is not None:
        require_shape("mask", mask, (batch, offset_group * all_taps, *counts))
        reads["mask"] = mask
    read = ctx.empty((batch, channels * all_taps, math.prod(counts)), np.float32)
    params |= {"points": read.shape[2], "all_taps": all_taps, "sharing_channels": channels // offset_group}
    launch(ctx, "ops/deform_conv.wgsl", read.size, reads, {"y": read}, params, rank=len(sizes), masks=mask is not None)
    y = convolve(ctx, read, ctx.view(w, (w.shape[0], w.shape[1] * all_taps, 1)), group=group)
    return add_channel_bias(ctx, ctx.view(y, (*y.shape[:2], *counts)), b, like=x)
