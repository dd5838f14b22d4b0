"""Resize and Upsample. Every mode is separable, so each axis takes one pass."""

from typing import Any

import numpy as np

from gpuonnx.graph.attributes.resize import resampling
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.indexing.gather import take
from gpuonnx.providers.wgpu.primitives import Context, Tensor, Unsupported, kernel


@kernel("", "Resize", since=10)
def resize(ctx: Context, x: Tensor, *parameters: Tensor | None, **attributes: Any) -> Tensor:
    values = [None if tensor is None else ctx.read(tensor) for tensor in parameters]
    method, axes = resampling(x.shape, ctx.opset, values, attributes)
    if method.mode != "nearest" and prim.wgsl_type(x.dtype) != "f32":
        raise Unsupported(f"ONNX does not say how {method.mode} interpolation is rounded to {x.dtype.name}")
    y, masks = x, []
    for along in axes:
        prim.require_table_fits(ctx, along.count * method.width(along))
        sources, weights, outside = method.taps(along)
        if method.mode == "nearest":
            y = take(ctx, y, ctx.tensor(sources[:, 0], np.int32), along.axis)
        else:
            shape = (*y.shape[: along.axis], along.count, *y.shape[along.axis + 1 :])
            reads = {"x": y, "sources": ctx.tensor(sources, np.int32), "weights": ctx.tensor(weights, np.float32)}
            y = prim.sweep(ctx, "resize.wgsl", shape, along.axis, weights.shape[1], "add", reads, {"size": along.size})
        if outside.any():
            masks.append((along.axis, np.where(outside, along.count, np.arange(along.count))))
    y = prim.convert(ctx, y, x.dtype)
    for axis, kept in masks:
        y = take(ctx, y, ctx.tensor(kept, np.int32), axis, ctx.tensor(method.extrapolation(x.dtype)))
    return y


upsample = kernel("", "Upsample", since=7)(resize.function)
