"""Arithmetic and mathematical functions: one formula of the broadcast inputs."""

import numpy as np

from gpuonnx.graph.schema import default_attributes
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Kernel, Tensor, elementwise, kernel, require


def unary(op_type: str, formula: str, since: int = 6) -> Kernel:
    """The formula reads float attributes as `params.<name>`. One without `$T` serves floats alone."""

    @kernel("", op_type, since)
    def apply(ctx: Context, x: Tensor, **attributes: float) -> Tensor:
        if "$T" not in formula:
            prim.decline_integers(x)
        values = {**default_attributes("", op_type, ctx.opset), **attributes}
        return elementwise(ctx, formula, x.dtype, {name: float(value) for name, value in values.items()}, x=x)

    return apply


def binary(op_type: str, formula: str, dtype: type | None = None) -> Kernel:
    return kernel("", op_type, since=7)(lambda ctx, a, b: elementwise(ctx, formula, dtype or a.dtype, a=a, b=b))


def _variadic(op_type: str, formula: str, finish: str = "{}") -> Kernel:
    @kernel("", op_type, since=6)
    def apply(ctx: Context, total: Tensor, *rest: Tensor) -> Tensor:
        shapes = {tensor.shape for tensor in (total, *rest)}
        require(ctx.opset >= 8 or len(shapes) == 1, "the inputs' shapes differ, but must be equal before opset 8")
        if not rest:
            return total
        for b in rest[:-1]:
            total = elementwise(ctx, formula, prim.working_dtype(b.dtype), a=total, b=b)
        return elementwise(ctx, finish.format(formula), rest[-1].dtype, {"count": len(rest) + 1.0}, a=total, b=rest[-1])

    return apply


FORMULAS = [
    unary("Abs", "abs_$T(x)"),
    unary("Acos", "arc_cosine(x)"),
    unary("Acosh", "area_cosine(x)"),
    unary("Asin", "arc_sine(x)"),
    unary("Asinh", "area_sine(x)"),
    unary("Atan", "arc_tangent(x)"),
    unary("Atanh", "area_tangent(x)"),
    unary("Ceil", "keep_nan(x, ceil(x))"),
    unary("Cos", "cosine(x)"),
    unary("Cosh", "hyperbolic_cosine(x)"),
    unary("Erf", "error_function(x)"),
    unary("Exp", "exponential(x)"),
    unary("Expm1", "exp_minus_one(x)"),
    unary("Floor", "keep_nan(x, floor(x))"),
    unary("Log", "logarithm(x)"),
    unary("Log1p", "log_one_plus(x)"),
    unary("Neg", "neg_$T(x)"),
    unary("Reciprocal", "div_f32(1.0, x)"),
    unary("Round", "keep_nan(x, round(x))"),
    unary("Sign", "sign_$T(x)"),
    unary("Sin", "sine(x)"),
    unary("Sinh", "hyperbolic_sine(x)"),
    unary("Sqrt", "square_root(x)"),
    unary("Tan", "tangent(x)"),
    unary("Tanh", "hyperbolic_tangent(x)"),
    binary("Add", "add_$T(a, b)"),
    binary("Mul", "mul_$T(a, b)"),
    binary("Sub", "sub_$T(a, b)"),
    _variadic("Max", "max_$T(a, b)"),
    _variadic("Mean", "a + b", finish="({}) / params.count"),
    _variadic("Min", "min_$T(a, b)"),
    _variadic("Sum", "a + b"),
]


def _divided(ctx: Context, function: str, a: Tensor, b: Tensor) -> Tensor:
    if b.dtype.kind in "iu" and 0 not in prim.broadcast_shape(a.shape, b.shape):
        message = "B holds a zero, but an integer divisor must not"
        prim.check_values(ctx, b, lambda values: require(values.all(), message))
    return elementwise(ctx, f"{function}(a, b)", a.dtype, a=a, b=b)


@kernel("", "Div", since=7)
def div(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    return _divided(ctx, "exact_quotient" if prim.wgsl_type(a.dtype) == "f32" else "div_$T", a, b)


@kernel("", "Mod", since=10)
def mod(ctx: Context, a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    require(fmod in (0, 1), f"fmod is {fmod}, but must be 0 or 1")
    require(fmod or a.dtype.kind in "iu" or ctx.opset >= 28, "fmod is 0, but must be 1 for floats before opset 28")
    return _divided(ctx, "truncated_mod_$T" if fmod else "floored_mod_$T", a, b)


@kernel("", "Pow", since=7)
def power(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    exponent = prim.wgsl_type(b.dtype)
    if a.dtype.kind in "iu":
        if exponent == "f32":
            values = ctx.read(b).astype(np.float64)
            if not np.all((np.abs(values) < 2**63) & (values == np.floor(values))):
                prim.decline_integers(a)
        formula = f"integer_power_$T(a, int64_from_{exponent}(b), less_{exponent}(b, {exponent}()))"
    elif exponent == "f32":
        formula = "power(a, b)"
    else:  # float32 would lose whether a large exponent is odd
        is_odd = f"(u32_from_{exponent}(b) & 1u) == 1u"
        formula = f"with_sign(power(abs_f32(a), f32_from_{exponent}(b)), is_negative(a) && {is_odd})"
    return elementwise(ctx, formula, a.dtype, a=a, b=b)
