"""RoiAlign."""

import math

import numpy as np

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Tensor, Unsupported, kernel, require

_SHIFTS = {"half_pixel": 0.5, "output_half_pixel": 0.0}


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
        coordinate_transformation_mode in _SHIFTS,
        f"coordinate_transformation_mode is {coordinate_transformation_mode!r}, but must be {' or '.join(_SHIFTS)}",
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
    shift = _SHIFTS[coordinate_transformation_mode]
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
