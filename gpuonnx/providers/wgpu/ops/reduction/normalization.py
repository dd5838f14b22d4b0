"""Normalization layers and the softmax family. Statistics are taken in float32, whatever `stash_type` says."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from gpuonnx.graph.values import dtype_of
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.reduction.reduce import mean_of, position_of, root_mean_square_of, sum_in_units
from gpuonnx.providers.wgpu.primitives import Context, Stage, Tensor, Unsupported, elementwise, kernel, require

# A second pass removes the rounding error of a large mean.
_CENTERED = [
    *mean_of("center", "x"),
    Stage("roughly", "x - center"),
    *mean_of("residue", "roughly"),
    Stage("centered", "roughly - residue"),
    *root_mean_square_of("rms", "centered"),
]
_DEVIATION = Stage("deviation", "padded_deviation(rms, params.epsilon)")


def _normalized(
    ctx: Context,
    x: Tensor,
    axes: Sequence[int],
    epsilon: float,
    stages: Sequence[Stage],
    results: Mapping[str, DTypeLike],
    **operands: Tensor,
) -> list[Tensor]:
    params = {"count": float(math.prod(x.shape[axis] for axis in axes)), "epsilon": float(epsilon)}
    return prim.along_rows(ctx, x, axes, stages, results, params, **operands)


def standardized(
    ctx: Context, x: Tensor, axes: Sequence[int], epsilon: float, scale: Tensor, bias: Tensor | None, **more: DTypeLike
) -> list[Tensor]:
    """The layer's output, and then any of its input's `center`, `rms` and `inverse` deviation."""
    stages = [*_CENTERED, _DEVIATION, Stage("y", "div_f32(centered, deviation) * scale" + (" + bias" if bias else ""))]
    stages += [Stage("inverse", "div_f32(1.0, deviation)")] if "inverse" in more else []
    operands = {"scale": scale} | ({"bias": bias} if bias else {})
    return _normalized(ctx, x, axes, epsilon, stages, {"y": x.dtype, **more}, **operands)


def rms_normalized(
    ctx: Context, x: Tensor, axes: Sequence[int], epsilon: float, scale: Tensor, dtype: DTypeLike, **more: DTypeLike
) -> list[Tensor]:
    """The layer's output, and then its input's `inverse` root mean square if that is asked for."""
    stages = [*root_mean_square_of("rms", "x"), _DEVIATION, Stage("y", "div_f32(x, deviation) * scale")]
    stages += [Stage("inverse", "div_f32(1.0, deviation)")] if "inverse" in more else []
    return _normalized(ctx, x, axes, epsilon, stages, {"y": dtype, **more}, scale=scale)


def _per_channel(ctx: Context, x: Tensor, spatial: bool = True, **vectors: Tensor) -> list[Tensor]:
    """The vectors, shaped to broadcast from axis 1 of `x`."""
    shape = (x.shape[1:2] if spatial else x.shape[1:]) or (1,)
    for name, vector in vectors.items():
        prim.require_shape(name, vector, shape)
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
    prim.require_rank("X", x, 1)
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
    axes = [0, *range(2, x.ndim)]
    y, batch_center, rms = standardized(ctx, x, axes, epsilon, scale, bias, center=np.float32, rms=np.float32)
    weights = {"kept": float(momentum), "added": 1.0 - momentum}
    updated = [
        elementwise(ctx, f"old * params.kept + {current} * params.added", old.dtype, weights, old=old, batch=batch)
        for old, current, batch in [(center, "batch", batch_center), (variance, "squared(batch)", rms)]
    ]
    return y, *(ctx.view(statistic, shape) for statistic in updated)


@kernel("", "InstanceNormalization", since=6)
def instance_normalization(ctx: Context, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    prim.require_rank("input", x, 3)
    return standardized(ctx, x, range(2, x.ndim), epsilon, *_per_channel(ctx, x, scale=scale, B=bias))[0]


@kernel("", "GroupNormalization", since=18)
def group_normalization(
    ctx: Context, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Tensor:
    prim.require_rank("X", x, 2)
    batch, channels, inner = prim.around(x.shape, 1)
    message = f"num_groups is {num_groups}, but must divide X's {channels} channels"
    require(num_groups > 0 and channels % num_groups == 0, message)
    shape = (num_groups, channels // num_groups if ctx.opset >= 21 else 1, 1)  # one value a group before opset 21
    prim.require_shape("scale", scale, [math.prod(shape)])
    prim.require_shape("bias", bias, [math.prod(shape)])
    groups = ctx.view(x, (batch, num_groups, channels // num_groups, inner))
    (y,) = standardized(ctx, groups, [2, 3], epsilon, ctx.view(scale, shape), ctx.view(bias, shape))
    return ctx.view(y, x.shape)


@kernel("", "LayerNormalization", since=17)
def layer_normalization(
    ctx: Context, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Tensor, ...]:
    prim.require_broadcasts_to("Scale", scale, x)
    prim.require_broadcasts_to("B", bias or scale, x)
    statistics = dict.fromkeys(["center", "inverse"], dtype_of(stash_type)) if ctx.output_count > 1 else {}
    axes = range(prim.checked_axis(axis, x.ndim), x.ndim)
    return tuple(standardized(ctx, x, axes, epsilon, scale, bias, **statistics))


@kernel("", "RMSNormalization", since=23)
def rms_normalization(ctx: Context, x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    prim.require_broadcasts_to("scale", scale, x)
    axes = range(prim.checked_axis(axis, x.ndim), x.ndim)
    return rms_normalized(ctx, x, axes, epsilon, scale, scale.dtype)[0]


@kernel("", "MeanVarianceNormalization", since=9)
def mean_variance_normalization(ctx: Context, x: Tensor, *, axes: Sequence[int], epsilon: float = 1e-9) -> Tensor:
    stages = [*_CENTERED, Stage("y", "div_f32(centered, rms + params.epsilon)")]
    return _normalized(ctx, x, prim.checked_axes(axes, x.ndim) or range(x.ndim), epsilon, stages, {"y": x.dtype})[0]


@kernel("", "LpNormalization")
def lp_normalization(ctx: Context, x: Tensor, *, axis: int, p: int) -> Tensor:
    require(p in (1, 2), f"p is {p}, but must be 1 or 2")
    term, norm = ("abs_f32", "y_units") if p == 1 else ("squared", "square_root(y_units)")
    formula = f"choose(in_units(x, y_peak) / {norm}, 0.0, magnitude_bits(y_peak) == 0u)"
    stages = [*sum_in_units("y", "x", term), Stage("y", formula)]
    return prim.along_rows(ctx, x, [prim.checked_axis(axis, x.ndim)], stages, {"y": x.dtype})[0]


@kernel("", "LRN")
def local_response_normalization(
    ctx: Context, x: Tensor, *, size: int, alpha: float, beta: float, bias: float
) -> Tensor:
    prim.require_rank("X", x, 2)
    require(size > 0, f"size is {size}, but must be at least 1")
    _, channels, inner = prim.around(x.shape, 1)
    if min(size, channels) > prim.LOOP_BUDGET:
        raise Unsupported(f"the kernel sums at most {prim.LOOP_BUDGET} channels")
    window = {"before": min((size - 1) // 2, channels), "after": min(size // 2, channels)}
    weights = {"weight": alpha / size, "beta": float(beta), "bias": float(bias)}
    y = ctx.empty(x.shape, x.dtype)
    prim.launch(ctx, "lrn.wgsl", x.size, {"x": x}, {"y": y}, {"channels": channels, "inner": inner} | window | weights)
    return y


def _softmax_axes(ctx: Context, x: Tensor, axis: int) -> Sequence[int]:
    """Before opset 13, every axis from `axis` on is normalized as one."""
    axis = prim.checked_axis(axis, x.ndim)
    return [axis] if ctx.opset >= 13 else range(axis, x.ndim)


@kernel("", "Softmax")
def softmax(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    stages = [
        Stage("peak", "x", "max"),
        Stage("weight", "exponential(x - peak)"),
        Stage("weights", "weight", "add"),
        Stage("y", "weight / weights"),
    ]
    return prim.along_rows(ctx, x, _softmax_axes(ctx, x, axis), stages, {"y": x.dtype})[0]


@kernel("", "LogSoftmax")
def log_softmax(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    stages = [
        Stage("peak", "x", "max"),
        Stage("shifted", "x - peak"),
        # The peak's own 1 is left out of the sum, which keeps a log-probability near zero accurate.
        Stage("ties", "f32(equal_f32(shifted, 0.0))", "add"),
        Stage("rest", "choose(exponential(shifted), 0.0, equal_f32(shifted, 0.0))", "add"),
        Stage("y", "shifted - log_one_plus(rest + max(ties - 1.0, 0.0))"),
    ]
    return prim.along_rows(ctx, x, _softmax_axes(ctx, x, axis), stages, {"y": x.dtype})[0]


@kernel("", "Hardmax")
def hardmax(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    axes = _softmax_axes(ctx, x, axis)
    rows = ctx.view(x, (*x.shape[: axes[0]], math.prod(x.shape[at] for at in axes), *x.shape[axes[-1] + 1 :]))
    _, length, inner = prim.around(rows.shape, axes[0])
    first, sizes = position_of(ctx, rows, axes[0], "max"), {"inner": inner, "length": length}
    y = elementwise(ctx, "f32(i / params.inner % params.length == first)", x.dtype, sizes, rows=rows, first=first)
    return ctx.view(y, x.shape)
