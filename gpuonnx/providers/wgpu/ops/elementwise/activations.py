"""Activation functions, Clip and Dropout."""

import numpy as np

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.elementwise.arithmetic import unary
from gpuonnx.providers.wgpu.primitives import Context, Tensor, Unsupported, elementwise, kernel, require

FORMULAS = [
    unary("Celu", "choose(params.alpha * exp_minus_one(x / params.alpha), x, less_f32(0.0, x))"),
    unary("Elu", "choose(x, params.alpha * exp_minus_one(x), less_f32(x, 0.0))"),
    unary("HardSigmoid", "clip_to_unit(params.alpha * x + params.beta)"),
    unary("HardSwish", "x * clip_to_unit(x / 6.0 + 0.5)"),
    unary("LeakyRelu", "choose(x, params.alpha * x, less_f32(x, 0.0))"),
    unary("Mish", "x * hyperbolic_tangent(soft_plus(x))"),
    unary("Relu", "max_$T(x, $T())"),
    unary("Selu", "params.gamma * choose(x, params.alpha * exp_minus_one(x), less_f32(x, 0.0))"),
    unary("Shrink", "soft_shrink(x, params.lambd, params.bias)"),
    unary("Sigmoid", "logistic(x)"),
    unary("Softplus", "soft_plus(x)", since=1),
    unary("Softsign", "div_f32(x, 1.0 + abs(x))", since=1),
    unary("Swish", "x * logistic(params.alpha * x)"),
    unary("ThresholdedRelu", "choose(0.0, x, less_f32(params.alpha, x))"),
]


@kernel("", "Gelu", since=20)
def gelu(ctx: Context, x: Tensor, *, approximate: str) -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate is {approximate!r}, but must be 'none' or 'tanh'")
    return elementwise(ctx, "gelu_by_tanh(x)" if approximate == "tanh" else "gelu_by_erf(x)", x.dtype, x=x)


@kernel("", "SwiGLU", since=28)
def swiglu(ctx: Context, a: Tensor, b: Tensor, *, alpha: float) -> Tensor:
    prim.require_shape("B", b, a.shape)
    return elementwise(ctx, "a * logistic(params.alpha * a) * b", a.dtype, {"alpha": float(alpha)}, a=a, b=b)


@kernel("", "PRelu", since=7)
def prelu(ctx: Context, x: Tensor, slope: Tensor) -> Tensor:
    prim.require_broadcasts_to("slope", slope, x)
    pick = "choose" if prim.wgsl_type(x.dtype) == "f32" else "select"
    return elementwise(ctx, f"{pick}(x, mul_$T(x, slope), less_$T(x, $T()))", x.dtype, x=x, slope=slope)


@kernel("", "Clip", since=6)
def clip_to_attributes(ctx: Context, x: Tensor, *, min: float, max: float) -> Tensor:
    limits = dict(zip(("low", "high"), np.clip([min, max], *prim.finite_extremes(x.dtype)).tolist(), strict=True))
    return elementwise(ctx, "min_f32(max_f32(x, params.low), params.high)", x.dtype, limits, x=x)


@kernel("", "Clip", since=11)
def clip(ctx: Context, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    least, greatest = prim.finite_extremes(x.dtype)
    low = ctx.tensor(least, x.dtype) if low is None else prim.as_scalar(ctx, "min", low)
    high = ctx.tensor(greatest, x.dtype) if high is None else prim.as_scalar(ctx, "max", high)
    return elementwise(ctx, "min_$T(max_$T(x, low), high)", x.dtype, x=x, low=low, high=high)


@kernel("", "Dropout", since=7)
def dropout(
    ctx: Context, x: Tensor, ratio: Tensor | float | None = None, training: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, ...]:
    is_training = training is not None and ctx.read(prim.as_scalar(ctx, "training_mode", training))
    if is_training and (not isinstance(ratio, Tensor) or ctx.read(prim.as_scalar(ctx, "ratio", ratio))):
        raise Unsupported("in training mode it draws random numbers")
    if ctx.output_count == 1:
        return (x,)
    dtype = np.dtype(np.bool_) if ctx.opset >= 10 else x.dtype
    return x, elementwise(ctx, prim.literal(1, dtype), dtype, x=x)
