"""Matrix products and convolutions of quantized values, summed exactly in int32."""

from typing import Any

import numpy as np

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.elementwise.casts import is_integer
from gpuonnx.providers.wgpu.ops.linalg.matmul import multiply
from gpuonnx.providers.wgpu.ops.quantization.linear import quantize
from gpuonnx.providers.wgpu.ops.windows.conv import add_channel_bias, convolve
from gpuonnx.providers.wgpu.primitives import Context, Tensor, Unsupported, elementwise, kernel, require
from gpuonnx.text import shape_text


def per_line(ctx: Context, name: str, values: Tensor | None, matrix: Tensor, rows: bool) -> Tensor:
    """A scale or zero point for all of the matrix, or for each of its rows or columns, made to broadcast."""
    if values is None or values.size == 1:
        return ctx.view(values or ctx.tensor(0, matrix.dtype), ())
    shape = (*values.shape, 1) if rows and values.ndim == 1 else values.shape
    lines = (*matrix.shape[:-1], 1) if rows else (*matrix.shape[:-2], 1, *matrix.shape[-1:])
    require(
        matrix.ndim > 1 and prim.broadcast_shape(shape, lines, what=f"{name} and its matrix,") == lines,
        f"{name} has shape {shape_text(values.shape)}, but must hold one value, or one for each "
        f"{'row' if rows else 'column'} of {shape_text(matrix.shape)}",
    )
    return ctx.view(values, shape)


def _per_filter(ctx: Context, name: str, values: Tensor | None, w: Tensor, trailing: int) -> Tensor:
    if values is None or values.size == 1:
        return ctx.view(values or ctx.tensor(0, w.dtype), ())
    prim.require_shape(name, values, w.shape[:1])
    return ctx.view(values, values.shape + (1,) * trailing)


def _steps(ctx: Context, x: Tensor, zero: Tensor) -> Tensor:
    return elementwise(ctx, "i32(x) - i32(zero)", np.int32, x=x, zero=zero)


def _requantized(ctx: Context, sums: Tensor, first: Tensor, second: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    scale, zero = prim.as_scalar(ctx, "y_scale", scale), prim.as_scalar(ctx, "y_zero_point", zero)
    ratio = elementwise(ctx, "exact_quotient(a * b, scale)", np.float32, a=first, b=second, scale=scale)
    return quantize(ctx, "f32(sums) * ratio", zero.dtype, zero, sums=sums, ratio=ratio)


@kernel("", "MatMulInteger", since=10)
def matmul_integer(
    ctx: Context, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a = _steps(ctx, a, per_line(ctx, "a_zero_point", a_zero, a, rows=True))
    return multiply(ctx, a, _steps(ctx, b, per_line(ctx, "b_zero_point", b_zero, b, rows=False)))


@kernel("", "QLinearMatMul", since=10)
def qlinear_matmul(
    ctx: Context,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    if not all(is_integer(tensor.dtype) for tensor in (a, b, y_zero)):
        raise Unsupported("the kernel multiplies integers, not float8")
    sums = matmul_integer(ctx, a, b, a_zero, b_zero)
    scales = per_line(ctx, "a_scale", a_scale, a, rows=True), per_line(ctx, "b_scale", b_scale, b, rows=False)
    # The scales broadcast against a matrix, even where a vector operand's axis has been dropped.
    batch = prim.broadcast_shape(a.shape[:-2], b.shape[:-2])
    matrix = ctx.view(sums, (*batch, a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1))
    return ctx.view(_requantized(ctx, matrix, *scales, y_scale, y_zero), sums.shape)


@kernel("", "ConvInteger", since=10)
def conv_integer(
    ctx: Context, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    prim.require_rank("w", w, 3)
    x = _steps(ctx, x, prim.as_scalar(ctx, "x_zero_point", x_zero or ctx.tensor(0, x.dtype)))
    return convolve(ctx, x, _steps(ctx, w, _per_filter(ctx, "w_zero_point", w_zero, w, w.ndim - 1)), **attributes)


@kernel("", "QLinearConv", since=10)
def qlinear_conv(
    ctx: Context,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = conv_integer(ctx, x, w, x_zero, w_zero, **attributes)
    scales = prim.as_scalar(ctx, "x_scale", x_scale), _per_filter(ctx, "w_scale", w_scale, w, w.ndim - 2)
    return _requantized(ctx, add_channel_bias(ctx, sums, bias, like=sums), *scales, y_scale, y_zero)
