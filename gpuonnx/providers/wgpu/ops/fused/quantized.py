"""Operators on 8-bit tensors: dequantize, compute, and quantize again. Products are summed exactly in int32."""

from typing import Any

import numpy as np

from gpuonnx.graph.attributes.shapes import CONTRIB, require_one_of, sizes
from gpuonnx.graph.values import DType
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.fused.products import channels_to_back, channels_to_front
from gpuonnx.providers.wgpu.ops.quantization.linear import dynamic_quantize_linear, quantize
from gpuonnx.providers.wgpu.ops.quantization.products import matmul_integer, per_line, qlinear_conv
from gpuonnx.providers.wgpu.primitives import Context, Kernel, Tensor, Unsupported, elementwise, kernel, require


def _require_bytes(x: Tensor, zero: Tensor | None) -> None:
    prim.require_dtype("a quantized input", x, np.int8, np.uint8)
    prim.require_dtype("its zero point", zero, x.dtype)


def _scalars(ctx: Context, scale: Tensor, zero: Tensor | None, dtype: DType) -> tuple[Tensor, Tensor]:
    prim.require_dtype("a scale", scale, np.float32)
    prim.require_dtype("a zero point", zero, dtype)
    return prim.as_scalar(ctx, "a scale", scale), prim.as_scalar(ctx, "a zero point", zero or ctx.tensor(0, dtype))


def _steps(ctx: Context, x: Tensor, scale: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor]:
    """The distances from the zero point in float32, and the scale."""
    _require_bytes(x, zero)
    scale, zero = _scalars(ctx, scale, zero, x.dtype)
    return elementwise(ctx, "f32(i32(x) - i32(zero))", np.float32, x=x, zero=zero), scale


def _real(ctx: Context, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    steps, scale = _steps(ctx, x, scale, zero)
    return elementwise(ctx, "steps * scale", np.float32, steps=steps, scale=scale)


def _quantized(ctx: Context, y: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    scale, zero = _scalars(ctx, scale, zero, dtype)
    return quantize(ctx, "exact_quotient(y, scale)", dtype, zero, y=y, scale=scale)


def _unary(op_type: str, is_mean: bool = False) -> Kernel:
    """A mean is taken of the whole steps, whose sum is exact even where it cancels."""

    @kernel(CONTRIB, f"QLinear{op_type}")
    def apply(
        ctx: Context,
        x: Tensor,
        scale: Tensor,
        zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        opset: int = 17,
        **attributes: Any,
    ) -> Tensor:
        x = channels_to_front(ctx, x) if channels_last else x
        if is_mean:
            steps, scale = _steps(ctx, x, scale, zero)
            y = elementwise(
                ctx, "y * scale", np.float32, y=ctx.op(op_type, steps, opset=opset, **attributes), scale=scale
            )
        else:
            defaults: dict[str, Any] = {"axis": -1} if op_type == "Softmax" else {}  # at every opset
            y = ctx.op(op_type, _real(ctx, x, scale, zero), opset=opset, **(defaults | attributes))
        y = _quantized(ctx, y, y_scale, y_zero, x.dtype)
        return channels_to_back(ctx, y) if channels_last else y

    return apply


def _binary(ctx: Context, op_type: str, *inputs: Any, condition: Tensor | None = None) -> Tensor:
    """Each operand is followed by its scale and its zero point, and those of the result come last."""
    require(len(inputs) in (7, 8), f"it has {len(inputs)} quantized inputs and parameters, but must have 7 or 8")
    prim.require_dtype("the second operand", inputs[3], inputs[0].dtype)
    y = ctx.op(op_type, *filter(None, [condition]), _real(ctx, *inputs[:3]), _real(ctx, *inputs[3:6]))
    return _quantized(ctx, y, inputs[6], (*inputs, None)[7], inputs[0].dtype)


ELEMENTWISE = [
    *(_unary(op_type) for op_type in ("LeakyRelu", "Sigmoid", "Softmax")),
    *(_unary(op_type, is_mean=True) for op_type in ("AveragePool", "GlobalAveragePool", "ReduceMean")),
    kernel(CONTRIB, "QLinearAdd")(lambda ctx, *inputs: _binary(ctx, "Add", *inputs)),
    kernel(CONTRIB, "QLinearMul")(lambda ctx, *inputs: _binary(ctx, "Mul", *inputs)),
    kernel(CONTRIB, "QuantizeLinear")(lambda ctx, *inputs, axis=1: ctx.op("QuantizeLinear", *inputs, axis=axis)),
    kernel(CONTRIB, "DequantizeLinear")(lambda ctx, *inputs, axis=1: ctx.op("DequantizeLinear", *inputs, axis=axis)),
]


@kernel(CONTRIB, "QLinearWhere")
def where(ctx: Context, condition: Tensor, *inputs: Tensor) -> Tensor:
    prim.require_dtype("condition", condition, np.bool_)
    return _binary(ctx, "Where", *inputs, condition=condition)


@kernel(CONTRIB, "QLinearConcat")
def concat(ctx: Context, y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    require(triples and len(triples) % 3 == 0, "each tensor must be followed by its scale and its zero point")
    parts = [_real(ctx, *triples[at : at + 3]) for at in range(0, len(triples), 3)]
    return _quantized(ctx, ctx.op("Concat", *parts, axis=axis), y_scale, y_zero, y_zero.dtype)


@kernel(CONTRIB, "QLinearConv")
def conv(ctx: Context, x: Tensor, *rest: Tensor | None, channels_last: int = 0, **geometry: Any) -> Tensor:
    _require_bytes(x, None)
    y: Tensor = qlinear_conv(ctx, channels_to_front(ctx, x) if channels_last else x, *rest, **geometry)
    return channels_to_back(ctx, y) if channels_last else y


@kernel(CONTRIB, "MatMulIntegerToFloat")
def matmul_integer_to_float(
    ctx: Context,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if any(x and x.size != 1 and x.shape[-1] != 1 for x in (a_scale, a_zero)):
        raise Unsupported("A has a scale or a zero point for each column")
    _require_bytes(a, a_zero)
    _require_bytes(b, b_zero)
    prim.require_floats(a_scale, b_scale, bias)
    require_one_of("bias", bias, b.shape[-1:])
    operands = {"sums": matmul_integer(ctx, a, b, a_zero, b_zero)} | ({"bias": bias} if bias else {})
    operands["a"] = per_line(ctx, "a_scale", a_scale, a, rows=True)
    operands["b"] = per_line(ctx, "b_scale", b_scale, b, rows=False)
    return elementwise(ctx, "f32(sums) * (a * b)" + (" + bias" if bias else ""), a_scale.dtype, None, **operands)


@kernel(CONTRIB, "DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    ctx: Context, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    prim.require_dtype("A", a, np.float32)
    steps, scale, zero = dynamic_quantize_linear(ctx, a)
    y: Tensor = matmul_integer_to_float(ctx, steps, b, scale, b_scale, zero, b_zero, bias)
    return y


@kernel(CONTRIB, "QGemm")
def gemm(
    ctx: Context,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sizes("A", a, 2), sizes("B", b, 2)
    _require_bytes(a, a_zero)
    _require_bytes(b, b_zero)
    prim.require_floats(a_scale, b_scale)
    a, b = (prim.permute(ctx, x, [1, 0]) if transposes else x for x, transposes in [(a, transA), (b, transB)])
    a_scale, a_zero = _scalars(ctx, a_scale, a_zero, a.dtype)
    sums = matmul_integer(ctx, a, b, a_zero, b_zero)
    if c:
        prim.require_dtype("C", c, np.int32)
        prim.require_broadcasts_to("C", c, sums)
        sums = elementwise(ctx, "sums + c", np.int32, sums=sums, c=c)
    operands = {"sums": sums, "a": a_scale, "b": per_line(ctx, "b_scale", b_scale, b, rows=False)}
    y = elementwise(ctx, "f32(sums) * (params.alpha * a * b)", np.float32, {"alpha": float(alpha)}, **operands)
    return _quantized(ctx, y, y_scale, y_zero, y_zero.dtype) if y_scale and y_zero else y
