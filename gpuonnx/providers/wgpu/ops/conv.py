"""Convolution, as a matrix product whose second factor is gathered on the fly."""

import math
from collections.abc import Sequence
from typing import Any

from gpuonnx.graph.attributes.conv_pool import Windows, sliding_windows
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.checks import require, require_rank, require_shape
from gpuonnx.providers.wgpu.primitives.gemm import Layout, product
from gpuonnx.providers.wgpu.primitives.strided import convert, elementwise
from gpuonnx.runtime.provider.kernel import kernel


def filter_taps(x: Tensor, w: Tensor, kernel_shape: Sequence[int] | None) -> list[int]:
    require_rank("X", x, 3)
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
        require_shape("B", bias, [filters])
        reads["bias"] = bias
    positions, depth = math.prod(params["count"]), math.prod(w.shape[1:])
    layout = Layout(group, filters // group, positions, depth, along_depth=(True, False), samples=batch)
    params["channels"] = filter_channels
    y = product(ctx, "ops/conv.wgsl", layout, reads, params, rank=len(sizes), is_pointwise=math.prod(taps) == 1)
    return ctx.view(y, (batch, filters, *params["count"]))


def add_channel_bias(ctx: Context, y: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    if bias is None:
        return convert(ctx, y, like.dtype)
    require_shape("B", bias, y.shape[1:2])
    return elementwise(ctx, "y + b", like.dtype, y=y, b=ctx.view(bias, bias.shape + (1,) * (y.ndim - 2)))


@kernel("", "Conv")
def conv(ctx: Context, x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor:
    return convert(ctx, convolve(ctx, x, w, b, **attributes), x.dtype)
