"""Reduces a window of taps for each position of one axis: the pass behind pooling, Col2Im and Resize."""

from collections.abc import Mapping
from typing import Any

from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.dtypes import wgsl_type, working_dtype
from gpuonnx.providers.wgpu.primitives.launcher import launch
from gpuonnx.providers.wgpu.primitives.reduce_scan import fold, identity_of
from gpuonnx.providers.wgpu.primitives.strided import around

_TAPS_PER_THREAD = 512


def sweep(
    ctx: Context,
    template: str,
    shape: tuple[int, ...],
    axis: int,
    taps: int,
    operation: str,
    reads: Mapping[str, Tensor],
    params: Mapping[str, Any],
    **constants: Any,
) -> Tensor:
    """A tensor of this shape, in the working dtype of `reads["x"]`. The template extends tap_sweep.wgsl."""
    x, (outer, positions, inner) = reads["x"], around(shape, axis)
    parts = max(1, -(-taps // _TAPS_PER_THREAD))
    y = ctx.empty((outer * positions, parts, inner), working_dtype(x.dtype))
    launch(
        ctx,
        template,
        y.size,
        reads,
        {"y": y},
        {**params, "positions": positions, "parts": parts, "inner": inner, "taps": taps},
        combine=f"{operation}_{wgsl_type(x.dtype)}",
        identity=identity_of(operation, x),
        taps_per_thread=_TAPS_PER_THREAD,
        **constants,
    )
    return ctx.view(y if parts == 1 else fold(ctx, y, [1], operation), shape)
