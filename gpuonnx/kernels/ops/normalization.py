"""Normalization layers. Statistics are taken in float32, whatever `stash_type` says."""

import math
from collections.abc import Sequence

import numpy as np

from gpuonnx.errors import Unsupported
from gpuonnx.gpu.tensor import Tensor
from gpuonnx.graph.values import dtype_of
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import kernel
from gpuonnx.kernels.ops.reduction import euclidean_norm, mean, sum_in_units
from gpuonnx.kernels.toolkit.checks import checked_axes, checked_axis, require, require_rank, require_shape
from gpuonnx.kernels.toolkit.launch import LOOP_BUDGET, launch
from gpuonnx.kernels.toolkit.operands import require_broadcasts_to
from gpuonnx.kernels.toolkit.strided import around, convert, elementwise

_SCALED = "div_f32(x, padded_deviation(rms, params.epsilon)) * scale"


def _root_mean_square(ctx: Context, x: Tensor, axes: Sequence[int]) -> Tensor:
    return euclidean_norm(ctx, x, axes, math.prod(x.shape[axis] for axis in axes))


def _centered(ctx: Context, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """x less its mean, the mean, and the standard deviation. A second pass removes a large mean's rounding error."""
    center = mean(ctx, x, axes, np.float32)
    roughly = elementwise(ctx, "x - center", np.float32, x=x, center=center)
    centered = elementwise(ctx, "x - center", np.float32, x=roughly, center=mean(ctx, roughly, axes))
    return centered, center, _root_mean_square(ctx, centered, axes)


def _standardized(
    ctx: Context, x: Tensor, axes: Sequence[int], epsilon: float, scale: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The layer's output, and the mean and standard deviation of its input."""
    centered, center, rms = _centered(ctx, x, axes)
    formula, shift = (_SCALED, {}) if bias is None else (f"{_SCALED} + bias", {"bias": bias})
    y = elementwise(ctx, formula, x.dtype, {"epsilon": float(epsilon)}, x=centered, rms=rms, scale=scale, **shift)
    return y, center, rms


def _per_channel(ctx: Context, x: Tensor, spatial: bool = True, **vectors: Tensor) -> list[Tensor]:
    """The vectors, shaped to broadcast from axis 1 of `x`."""
    shape = (x.shape[1:2] if spatial else x.shape[1:]) or (1,)
    for name, vector in vectors.items():
        require_shape(name, vector, shape)
    return [ctx.view(vector, shape + (1,) * (x.ndim - 1 - len(shape))) for vector in vectors.values()]


@kernel("", "BatchNormalization", since=7)
def batch_normalization(
    ctx: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    center: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor | tuple[Tensor, ...]:
    require_rank("X", x, 1)
    if ctx.opset < 14 and ctx.output_count > 1:
        raise Unsupported("before opset 14, ONNX does not define what training mode's outputs hold")
    shape = center.shape
    given = {"scale": scale, "B": bias, "mean": center, "var": variance}
    scale, bias, center, variance = _per_channel(ctx, x, bool(spatial), **given)
    if not training_mode:
        require(ctx.output_count == 1, f"it has {ctx.output_count} outputs, but must have 1 unless training_mode is 1")
        formula = "(x - center) / square_root(variance + params.epsilon) * scale + bias"
        operands = {"x": x, "center": center, "variance": variance, "scale": scale, "bias": bias}
        return elementwise(ctx, formula, x.dtype, {"epsilon": float(epsilon)}, **operands)
    y, batch_center, rms = _standardized(ctx, x, [0, *range(2, x.ndim)], epsilon, scale, bias)
    weights = {"kept": float(momentum), "added": 1.0 - momentum}
    updated = [
        elementwise(ctx, f"old * params.kept + {current} * params.added", old.dtype, weights, old=old, batch=batch)
        for old, current, batch in [(center, "batch", batch_center), (variance, "squared(batch)", rms)]
    ]
    return y, *(ctx.view(statistic, shape) for statistic in updated)


@kernel("", "InstanceNormalization", since=6)
def instance_normalization(ctx: Context, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    require_rank("input", x, 3)
    return _standardized(ctx, x, range(2, x.ndim), epsilon, *_per_channel(ctx, x, scale=scale, B=bias))[0]


@kernel("", "GroupNormalization", since=18)
def group_normalization(
    ctx: Context, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Tensor:
    require_rank("X", x, 2)
    batch, channels, inner = around(x.shape, 1)
    message = f"num_groups is {num_groups}, but must divide X's {channels} channels"
    require(num_groups > 0 and channels % num_groups == 0, message)
    shape = (num_groups, channels // num_groups if ctx.opset >= 21 else 1, 1)  # once a value for each group
    require_shape("scale", scale, [math.prod(shape)])
    require_shape("bias", bias, [math.prod(shape)])
    groups = ctx.view(x, (batch, num_groups, channels // num_groups, inner))
    return ctx.view(
        _standardized(ctx, groups, [2, 3], epsilon, ctx.view(scale, shape), ctx.view(bias, shape))[0], x.shape
    )


@kernel("", "LayerNormalization", since=17)
def layer_normalization(
    ctx: Context, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int
) -> Tensor | tuple[Tensor, ...]:
    require_broadcasts_to("Scale", scale, x)
    require_broadcasts_to("B", bias or scale, x)
    y, center, rms = _standardized(ctx, x, range(checked_axis(axis, x.ndim), x.ndim), epsilon, scale, bias)
    if ctx.output_count == 1:
        return y
    formula, stashed = "div_f32(1.0, padded_deviation(rms, params.epsilon))", dtype_of(stash_type)
    return y, convert(ctx, center, stashed), elementwise(ctx, formula, stashed, {"epsilon": float(epsilon)}, rms=rms)


@kernel("", "RMSNormalization", since=23)
def rms_normalization(ctx: Context, x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    require_broadcasts_to("scale", scale, x)
    rms = _root_mean_square(ctx, x, range(checked_axis(axis, x.ndim), x.ndim))
    return elementwise(ctx, _SCALED, scale.dtype, {"epsilon": float(epsilon)}, x=x, rms=rms, scale=scale)


@kernel("", "MeanVarianceNormalization", since=9)
def mean_variance_normalization(ctx: Context, x: Tensor, *, axes: Sequence[int], epsilon: float = 1e-9) -> Tensor:
    centered, _, rms = _centered(ctx, x, checked_axes(axes, x.ndim) or range(x.ndim))
    formula = "div_f32(x, rms + params.epsilon)"
    return elementwise(ctx, formula, x.dtype, {"epsilon": float(epsilon)}, x=centered, rms=rms)


@kernel("", "LpNormalization")
def lp_normalization(ctx: Context, x: Tensor, *, axis: int, p: int) -> Tensor:
    require(p in (1, 2), f"p is {p}, but must be 1 or 2")
    axes = [checked_axis(axis, x.ndim)]
    term, norm = ("abs_f32", "total") if p == 1 else ("squared", "square_root(total)")
    formula = f"choose(in_units(x, peak) / {norm}, 0.0, magnitude_bits(peak) == 0u)"
    return elementwise(ctx, formula, x.dtype, None, x=x, **sum_in_units(ctx, x, axes, term))


@kernel("", "LRN")
def local_response_normalization(
    ctx: Context, x: Tensor, *, size: int, alpha: float, beta: float, bias: float
) -> Tensor:
    require_rank("X", x, 2)
    require(size > 0, f"size is {size}, but must be at least 1")
    _, channels, inner = around(x.shape, 1)
    if min(size, channels) > LOOP_BUDGET:
        raise Unsupported(f"the kernel sums at most {LOOP_BUDGET} channels")
    window = {"before": min((size - 1) // 2, channels), "after": min(size // 2, channels)}
    weights = {"weight": alpha / size, "beta": float(beta), "bias": float(bias)}
    y = ctx.empty(x.shape, x.dtype)
    launch(ctx, "ops/lrn.wgsl", x.size, {"x": x}, {"y": y}, {"channels": channels, "inner": inner, **window, **weights})
    return y
