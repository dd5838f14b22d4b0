"""Resize and Upsample. Every mode is separable, so each axis takes one pass."""

from typing import Any

import numpy as np

from gpuonnx.errors import Unsupported
from gpuonnx.graph.attributes.resize import resampling
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.ops.addresses import require_table_fits
from gpuonnx.providers.wgpu.ops.gather import take
from gpuonnx.providers.wgpu.ops.sweep import sweep
from gpuonnx.providers.wgpu.primitives.dtypes import wgsl_type
from gpuonnx.providers.wgpu.primitives.strided import convert
from gpuonnx.runtime.provider.kernel import kernel


@kernel("", "Resize", since=10)
def resize(ctx: Context, x: Tensor, *parameters: Tensor | None, **attributes: Any) -> Tensor:
    values = [None if tensor is None else ctx.read(tensor) for tensor in parameters]
    method, axes = resampling(x.shape, ctx.opset, values, attributes)
    if method.mode != "nearest" and wgsl_type(x.dtype) != "f32":
        raise Unsupported(f"ONNX does not say how {method.mode} interpolation is rounded to {x.dtype.name}")
    y, masks = x, []
    for along in axes:
        require_table_fits(ctx, along.count * method.width(along))
        sources, weights, outside = method.taps(along)
        if method.mode == "nearest":
            y = take(ctx, y, ctx.tensor(sources[:, 0], np.int32), along.axis)
        else:
            shape = (*y.shape[: along.axis], along.count, *y.shape[along.axis + 1 :])
            reads = {"x": y, "sources": ctx.tensor(sources, np.int32), "weights": ctx.tensor(weights, np.float32)}
            y = sweep(ctx, "ops/resize.wgsl", shape, along.axis, weights.shape[1], "add", reads, {"size": along.size})
        if outside.any():
            masks.append((along.axis, np.where(outside, along.count, np.arange(along.count))))
    y = convert(ctx, y, x.dtype)
    for axis, kept in masks:
        y = take(ctx, y, ctx.tensor(kept, np.int32), axis, ctx.tensor(method.extrapolation(x.dtype)))
    return y


upsample = kernel("", "Upsample", since=7)(resize.function)
