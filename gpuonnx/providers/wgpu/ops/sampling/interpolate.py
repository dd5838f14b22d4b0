"""Operators that interpolate at positions given by another tensor, and AffineGrid, which makes such positions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuonnx.graph.attributes.conv_pool import sliding_windows
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.windows.conv import add_channel_bias, convolve, filter_taps, window_params
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, Unsupported, kernel, require
from gpuonnx.text import shape_text

_PADDINGS = ("zeros", "border", "reflection")
_ROI_SHIFTS = {"half_pixel": 0.5, "output_half_pixel": 0.0}
_MAX_AXIS = 2**19  # the shader counts 512ths of an element in an i32


@kernel("", "GridSample")
def grid_sample(ctx: Context, x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    prefix = "bi" if ctx.opset < 20 else ""
    widths = {"nearest": 1, f"{prefix}linear": 2, f"{prefix}cubic": 4}
    require(mode in widths, f"mode is {mode!r}, but must be one of {', '.join(widths)}")
    require(padding_mode in _PADDINGS, f"padding_mode is {padding_mode!r}, but must be one of {', '.join(_PADDINGS)}")
    prim.require_rank("X", x, 3)
    batch, channels, *sizes = x.shape
    rank = len(sizes)
    require(
        grid.ndim == x.ndim and (grid.shape[0], grid.shape[-1]) == (batch, rank),
        f"grid has shape {shape_text(grid.shape)}, but must have {shape_text([batch, *[None] * rank, rank])}",
    )
    if prim.wgsl_type(x.dtype) != "f32" or prim.wgsl_type(grid.dtype) != "f32":
        raise Unsupported(f"the kernel samples floats, not {x.dtype.name}")
    if max(sizes) > _MAX_AXIS or widths[mode] ** rank > prim.LOOP_BUDGET:
        raise Unsupported(f"the kernel samples axes of up to {_MAX_AXIS:,}, with up to {prim.LOOP_BUDGET:,} taps")
    y = ctx.empty((batch, channels, *grid.shape[1:-1]), x.dtype)
    require(x.size or not y.size, f"X has shape {shape_text(x.shape)}, but must have an element to sample")
    points = math.prod(y.shape[2:])
    params = {"size": sizes, "channels": channels, "points": points, "align_corners": bool(align_corners)}
    reads, width = {"x": x, "grid": grid}, widths[mode]
    prim.launch(ctx, "grid_sample.wgsl", y.size, reads, {"y": y}, params, rank=rank, width=width, padding=padding_mode)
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
    prim.require_shape("offset", offset, (batch, offset_group * all_taps * len(sizes), *counts))
    reads = {"x": x, "offset": offset}
    if mask is not None:
        prim.require_shape("mask", mask, (batch, offset_group * all_taps, *counts))
        reads["mask"] = mask
    read = ctx.empty((batch, channels * all_taps, math.prod(counts)), np.float32)
    params |= {"points": read.shape[2], "all_taps": all_taps, "sharing_channels": channels // offset_group}
    prim.launch(ctx, "deform_conv.wgsl", read.size, reads, {"y": read}, params, rank=len(sizes), masks=mask is not None)
    y = convolve(ctx, read, ctx.view(w, (w.shape[0], w.shape[1] * all_taps, 1)), group=group)
    return add_channel_bias(ctx, ctx.view(y, (*y.shape[:2], *counts)), b, like=x)


@kernel("", "AffineGrid", since=20)
def affine_grid(ctx: Context, theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    """Its function body fails on a batch of one, and divides by zero on an axis of size 1."""
    sizes = prim.integers(ctx, size) or []
    require(len(sizes) in (4, 5) and min(sizes) >= 0, f"size is {sizes}, but must be [N, C, H, W] or [N, C, D, H, W]")
    batch, _, *spatial = sizes
    rank = len(spatial)
    prim.require_shape("theta", theta, (batch, rank, rank + 1))
    along_theta = (rank * (rank + 1), *[0] * rank, rank + 1)
    sources = {f"theta{column}": Strided(theta, along_theta, column) for column in range(rank + 1)}
    for column, length in enumerate(reversed(spatial)):
        edge = 1 if align_corners else 1 - 1 / max(length, 1)
        strides = [int(axis == rank - column) for axis in range(rank + 2)]
        sources[f"position{column}"] = Strided(ctx.tensor(np.linspace(-edge, edge, length), np.float32), strides)
    formula = "".join(f"theta{column} * position{column} + " for column in range(rank)) + f"theta{rank}"
    return prim.evaluate(ctx, formula, theta.dtype, (batch, *spatial, rank), sources)


@kernel("", "RoiAlign")
def roi_align(
    ctx: Context,
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    bins, mode = (output_height, output_width), mode.lower()
    require(mode in ("avg", "max"), f"mode is {mode!r}, but must be avg or max")
    require(
        coordinate_transformation_mode in _ROI_SHIFTS,
        f"coordinate_transformation_mode is {coordinate_transformation_mode!r}, but must be {' or '.join(_ROI_SHIFTS)}",
    )
    require(min(bins) > 0, f"output_height and output_width are {bins}, but must be positive")
    require(sampling_ratio >= 0, f"sampling_ratio is {sampling_ratio}, but must be at least 0")
    require(x.ndim == 4 and min(x.shape[2:]) > 0, "X must have rank 4, and a height and a width of at least 1")
    prim.require_shape("batch_indices", images, [images.size])
    prim.require_shape("rois", rois, [images.size, 4])
    prim.require_within(ctx, "batch_indices", images, 0, x.shape[0] - 1)

    # The largest region says how many threads share a bin's samples.
    corners = ctx.read(rois).astype(np.float64) * spatial_scale
    if not np.isfinite(corners).all() or np.abs(corners).max(initial=0) > 2**15 * min(bins):
        raise Unsupported("a region is not finite, or has more samples than the kernel can count")
    extents = (corners[:, 2:] - corners[:, :2]).max(axis=0, initial=1)[::-1]
    taps = sampling_ratio**2 or math.prod(int(extent / count) + 2 for extent, count in zip(extents, bins, strict=True))
    shift = _ROI_SHIFTS[coordinate_transformation_mode]
    y = prim.sweep(
        ctx,
        "roi_align.wgsl",
        (images.size, x.shape[1], *bins),
        1,
        taps,
        "add" if mode == "avg" else "max",
        {"x": x, "rois": rois, "images": images},
        {"scale": float(spatial_scale), "shift": shift, "bins": bins, "ratio": sampling_ratio, "size": x.shape[2:]},
        I=prim.wgsl_type(images.dtype),
        averages=mode == "avg",
    )
    return prim.convert(ctx, y, x.dtype)
