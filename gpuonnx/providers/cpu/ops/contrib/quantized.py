"""Operators on 8-bit tensors: dequantize, compute, and quantize again.

The products replace onnxruntime's, which saturate on x86 without VNNI.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuonnx.errors import Unsupported
from gpuonnx.graph.attributes.shapes import CONTRIB, require, require_one_of, sizes
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, DType
from gpuonnx.providers.cpu.ops.contrib.activations import logistic
from gpuonnx.providers.cpu.ops.contrib.float64 import InFloat64, contrib
from gpuonnx.providers.cpu.ops.contrib.standard import standard
from gpuonnx.providers.cpu.ops.quantization import (
    dequantize_linear,
    dynamic_quantize_linear,
    quantize_linear,
    saturated_steps,
)


def _steps(x: Array, zero: Array | None) -> Array:
    require(x.dtype in (np.int8, np.uint8), f"a quantized input is {x.dtype.name}, but must be int8 or uint8")
    require(zero is None or zero.dtype == x.dtype, f"a zero point must have the type of its tensor, {x.dtype.name}")
    return np.asarray(x.astype(np.float64) - (0 if zero is None else zero.reshape(()) if zero.size == 1 else zero))


def _real(x: Array, scale: Array, zero: Array | None) -> Array:
    return np.asarray(_steps(x, zero if zero is None else zero.reshape(())) * scale.reshape(()))


def _quantized(y: Array, scale: Array, zero: Array | None, dtype: DType) -> Array:
    return saturated_steps(y / scale.reshape(()), np.array(0) if zero is None else zero.reshape(()), dtype)


def _unary(function: Callable[..., Array]) -> Callable[..., Array]:
    def apply(
        node: Node,
        x: Array,
        scale: Array,
        zero: Array | None,
        y_scale: Array,
        y_zero: Array | None = None,
        **given: Any,
    ) -> Array:
        real = _real(x, scale, zero)
        if given.pop("channels_last", 0):
            y = np.moveaxis(function(np.moveaxis(real, -1, 1), **given), 1, -1)
        else:
            y = function(real, **given)
        return _quantized(y, y_scale, y_zero, x.dtype)

    return apply


def _binary(function: Callable[..., Any]) -> Callable[..., Array]:
    def apply(node: Node, *inputs: Any) -> Array:
        """Each operand is followed by its scale and its zero point, and those of the result come last."""
        y = function(_real(*inputs[:3]), _real(*inputs[3:6]))
        return _quantized(y, inputs[6], (*inputs, None)[7], inputs[0].dtype)

    return apply


def _where(node: Node, condition: Array, *rest: Array) -> Array:
    return _binary(partial(np.where, condition))(node, *rest)


def _concat(node: Node, y_scale: Array, y_zero: Array, *triples: Array, axis: int) -> Array:
    parts = [_real(*triples[at : at + 3]) for at in range(0, len(triples), 3)]
    return _quantized(np.concatenate(parts, axis), y_scale, y_zero, y_zero.dtype)


def _conv(node: Node, x: Array, *rest: Array | None, channels_last: int = 0, **geometry: Any) -> Array:
    rest = tuple(
        value.astype(np.float32) if at in (0, 3, 5) and value is not None else value for at, value in enumerate(rest)
    )
    y = standard("QLinearConv", np.moveaxis(x, -1, 1) if channels_last else x, *rest, **geometry)
    return np.moveaxis(y, 1, -1) if channels_last else y


def _integer_to_float(
    node: Node,
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    if any(x is not None and x.size != 1 and x.shape[-1] != 1 for x in (a_scale, a_zero)):
        raise Unsupported("A has a scale or a zero point for each column")
    a_scale, b_scale = (x.reshape(()) if x.size == 1 else x for x in (a_scale, b_scale))
    y = _steps(a, a_zero) @ _steps(b, b_zero) * a_scale * b_scale
    require_one_of("bias", bias, b.shape[-1:])
    return np.asarray(y if bias is None else y + bias)


def _dynamic_matmul(
    node: Node, a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    """A is quantized in its own type, since that decides which way its ties go."""
    steps, scale, zero = dynamic_quantize_linear(node, a)
    return _integer_to_float(node, steps, b, scale, b_scale, zero, b_zero, bias)


def _gemm(
    node: Node,
    a: Array,
    a_scale: Array,
    a_zero: Array | None,
    b: Array,
    b_scale: Array,
    b_zero: Array | None = None,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    sizes("A", a, 2), sizes("B", b, 2)
    sums = _steps(a.T if transA else a, a_zero) @ _steps(b.T if transB else b, b_zero)
    sums += 0 if c is None else c
    y = np.asarray(sums * alpha * a_scale.reshape(()) * b_scale)
    return y if y_scale is None or y_zero is None else _quantized(y, y_scale, y_zero, y_zero.dtype)


OVERRIDES = contrib(
    DynamicQuantizeMatMul=InFloat64(_dynamic_matmul, widens=False),
    MatMulIntegerToFloat=InFloat64(_integer_to_float, like=2),
    QGemm=InFloat64(_gemm, like=1),
    QLinearConv=InFloat64(_conv, like=1),
)
CORRECTIONS = {
    f"{CONTRIB}::DequantizeLinear": dequantize_linear,
    f"{CONTRIB}::QuantizeLinear": quantize_linear,
    **contrib(
        QLinearAdd=_binary(np.add),
        QLinearAveragePool=_unary(lambda x, **geometry: standard("AveragePool", x, **geometry)),
        QLinearConcat=_concat,
        QLinearGlobalAveragePool=_unary(lambda x: standard("GlobalAveragePool", x)),
        QLinearLeakyRelu=_unary(lambda x, alpha=0.01: np.where(x < 0, np.float32(alpha) * x, x)),
        QLinearMul=_binary(np.multiply),
        QLinearReduceMean=_unary(lambda x, axes, keepdims: x.mean(tuple(axes) or None, keepdims=bool(keepdims))),
        QLinearSigmoid=_unary(logistic),
        QLinearSoftmax=_unary(lambda x, opset, axis=-1: standard("Softmax", x, opset=opset, axis=axis)),
        QLinearWhere=_where,
    ),
}
