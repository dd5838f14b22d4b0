"""Conversions to and from quantized values."""

import ml_dtypes
import numpy as np

from gpuonnx.graph.values import DType, dtype_of
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.elementwise.casts import converted, is_integer, widened
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, elementwise, kernel, require
from gpuonnx.text import shape_text


def quantize(ctx: Context, formula: str, dtype: DType, zero: Tensor, **operands: Tensor) -> Tensor:
    """Round the formula's value, add the zero point, and saturate to the integer type."""
    info, zero = ml_dtypes.iinfo(dtype), widened(ctx, zero)
    whole = f"quantized({formula}, i32(zero), params.least, params.greatest)"
    limits, stored = {"least": info.min, "greatest": info.max}, dtype if info.bits >= 8 else np.dtype(np.int32)
    y = elementwise(ctx, f"{prim.wgsl_type(stored)}({whole})", stored, limits, **operands, zero=zero)
    return converted(ctx, y, dtype)


def _spread(ctx: Context, name: str, values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point, made to broadcast against `x`."""
    require(block_size >= 0, f"block_size is {block_size}, but must be at least 0")
    if values.size == 1 and values.ndim <= 1:
        return ctx.view(values, ())
    require(ctx.opset >= 13, f"{name} has shape {shape_text(values.shape)}, but must be a scalar before opset 13")
    axis = prim.checked_axis(axis, x.ndim)
    outer, length, inner = prim.around(x.shape, axis)
    if not block_size:
        prim.require_shape(name, values, [length])
        return ctx.view(values, (length,) + (1,) * (x.ndim - 1 - axis))
    blocks, block_size = -(-length // block_size), min(block_size, length)
    prim.require_shape(name, values, (*x.shape[:axis], blocks, *x.shape[axis + 1 :]))
    repeated = prim.rearrange(ctx, Strided(values, [inner, 0, 1]), (outer * blocks, block_size, inner))
    if blocks * block_size > length:
        repeated = prim.rearrange(ctx, Strided(repeated, [blocks * block_size * inner, 1]), (outer, length * inner))
    return ctx.view(repeated, x.shape)


def _parameters(
    ctx: Context, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int
) -> tuple[Tensor, Tensor]:
    if zero is not None and not zero.size == scale.size == 1:
        prim.require_shape("the zero point", zero, scale.shape)
    return (
        _spread(ctx, "the scale", widened(ctx, scale), x, axis, block_size),
        _spread(ctx, "the zero point", widened(ctx, zero or ctx.tensor(0, np.int32)), x, axis, block_size),
    )


@kernel("", "QuantizeLinear", since=10)
def quantize_linear(
    ctx: Context,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else zero.dtype if zero else np.dtype(np.uint8)
    require(not zero or zero.dtype == dtype, f"output_dtype is {dtype.name}, but must be the zero point's type")
    scale, zero = _parameters(ctx, x, scale, zero, axis, block_size)
    if precision:
        x, scale = (prim.convert(ctx, operand, dtype_of(precision)) for operand in (x, scale))
    formula = "exact_quotient(f32(x), f32(scale))"
    if scale.dtype.itemsize == 2:  # the division has the scale's precision
        x, formula = elementwise(ctx, formula, scale.dtype, x=x, scale=scale), "x"
    if is_integer(dtype):
        return quantize(ctx, formula, dtype, zero, x=x, scale=scale)
    shifted = elementwise(ctx, f"{formula} + f32(zero)", np.float32, x=x, scale=scale, zero=zero)
    return converted(ctx, shifted, dtype, bool(saturate))


@kernel("", "DequantizeLinear", since=10)
def dequantize_linear(
    ctx: Context,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    scale, zero = _parameters(ctx, x, scale, zero, axis, block_size)
    steps = "f32(i32(x) - i32(zero))" if is_integer(x.dtype) else "(x - f32(zero))"
    return elementwise(ctx, f"{steps} * scale", dtype, x=widened(ctx, x), scale=scale, zero=zero)


@kernel("", "DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(ctx: Context, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    least, greatest = (ctx.view(prim.fold(ctx, x, range(x.ndim), operation), ()) for operation in ("min", "max"))
    scale = elementwise(ctx, "dynamic_scale(least, greatest)", np.float32, least=least, greatest=greatest)
    formula = "u32(quantized(exact_quotient(neg_f32(least), scale), 0, 0, 255))"
    zero = elementwise(ctx, formula, np.uint8, least=least, scale=scale)
    return quantize(ctx, "exact_quotient(x, scale)", zero.dtype, zero, x=x, scale=scale), scale, zero
