"""Comparisons, logic, bitwise operators and Where."""

import numpy as np

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.elementwise.arithmetic import binary, unary
from gpuonnx.providers.wgpu.primitives import Context, Tensor, elementwise, kernel, require

FORMULAS = [
    binary("Equal", "equal_$T(a, b)", np.bool_),
    binary("Greater", "less_$T(b, a)", np.bool_),
    binary("GreaterOrEqual", "less_$T(b, a) || equal_$T(a, b)", np.bool_),
    binary("Less", "less_$T(a, b)", np.bool_),
    binary("LessOrEqual", "less_$T(a, b) || equal_$T(a, b)", np.bool_),
    binary("And", "a && b"),
    binary("Or", "a || b"),
    binary("Xor", "a != b"),
    unary("Not", "!x", since=1),
    binary("BitwiseAnd", "a & b"),
    binary("BitwiseOr", "a | b"),
    binary("BitwiseXor", "a ^ b"),
    unary("BitwiseNot", "~$T(x)"),
]


@kernel("", "BitShift", since=11)
def bit_shift(ctx: Context, x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"), f"direction is {direction!r}, but must be 'LEFT' or 'RIGHT'")
    wide = "uint64_from_$T(x), uint64_from_$T(count)"
    shifted = f"shift_left({wide})" if direction == "LEFT" else f"shift_right({wide}, less_$T(x, $T()))"
    return elementwise(ctx, f"$T_from_uint64({shifted})", x.dtype, x=x, count=count)


@kernel("", "IsNaN", since=9)
def is_nan(ctx: Context, x: Tensor) -> Tensor:
    return elementwise(ctx, "is_nan(x)", np.bool_, x=x)


@kernel("", "IsInf", since=10)
def is_inf(ctx: Context, x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    wanted = {"negative": int(bool(detect_negative)), "positive": int(bool(detect_positive))}
    formula = "is_inf(x) && select(params.positive, params.negative, is_negative(x)) != 0"
    return elementwise(ctx, formula, np.bool_, wanted, x=x)


@kernel("", "Where", since=9)
def where(ctx: Context, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    sides = {"x": prim.as_bits(ctx, x), "y": prim.as_bits(ctx, y)}
    chosen = elementwise(ctx, "select(y, x, condition)", prim.bits_dtype(x.dtype), None, condition=condition, **sides)
    return ctx.view(chosen, chosen.shape, x.dtype)
