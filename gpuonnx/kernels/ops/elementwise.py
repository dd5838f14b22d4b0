"""Operators that are one formula of their broadcast inputs."""

from gpuonnx.errors import InvalidNode
from gpuonnx.gpu.tensor import Tensor
from gpuonnx.graph.values import dtype_of
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import Kernel, kernel
from gpuonnx.kernels.toolkit.elements import wgsl_type
from gpuonnx.kernels.toolkit.strided import convert, elementwise


def _unary(op_type: str, formula: str) -> Kernel:
    return kernel("", op_type, since=6)(lambda ctx, x: elementwise(ctx, formula, x.dtype, x=x))


def _binary(op_type: str, formula: str) -> Kernel:
    return kernel("", op_type, since=7)(lambda ctx, a, b: elementwise(ctx, formula, a.dtype, a=a, b=b))


FORMULAS = [
    _unary("Abs", "abs_$T(x)"),
    _unary("Erf", "$T_from_f32(error_function(f32_from_$T(x)))"),
    _unary("Exp", "exponential(x)"),
    _unary("Neg", "neg_$T(x)"),
    _unary("Relu", "max_$T(x, $T())"),
    _unary("Sqrt", "square_root(x)"),
    _binary("Add", "add_$T(a, b)"),
    _binary("Mul", "mul_$T(a, b)"),
    _binary("Sub", "sub_$T(a, b)"),
]


@kernel("", "Div", since=7)
def div(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    if b.dtype.kind in "iu" and a.size and not ctx.read(b).all():
        raise InvalidNode("B holds a zero, but an integer divisor must not")
    return elementwise(ctx, "div_$T(a, b)", a.dtype, a=a, b=b)


@kernel("", "Pow", since=7)
def power(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    exponent = wgsl_type(b.dtype)
    if a.dtype.kind in "iu" and b.dtype.kind in "iu":
        return elementwise(ctx, f"whole_power_$T(a, int64_from_{exponent}(b))", a.dtype, a=a, b=b)
    return elementwise(ctx, f"$T_from_f32(power(f32_from_$T(a), f32_from_{exponent}(b)))", a.dtype, a=a, b=b)


@kernel("", "Cast", since=6)
def cast(ctx: Context, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(ctx, x, dtype_of(to))
