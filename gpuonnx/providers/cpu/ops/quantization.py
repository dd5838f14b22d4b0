"""Quantized arithmetic.

On x86 without VNNI, onnxruntime adds pairs of uint8 × int8 products in 16 bits, which saturate. onnx.reference
misplaces zero points given for each row, rounds QLinearConv after adding the zero point, and lets
QuantizeLinear wrap where it must saturate.
"""

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import require_valid_shapes
from gpuonnx.graph.values import Array, DType, Value, dtype_of
from gpuonnx.providers.cpu.engines import numpy_engine


def saturated_steps(steps: Array, zero: Array, dtype: DType) -> Array:
    """NaN becomes the least value, as in onnxruntime."""
    info = ml_dtypes.iinfo(dtype)
    return np.asarray(np.minimum(np.fmax(np.rint(steps) + zero.astype(np.int32), info.min), info.max)).astype(dtype)


def _along(values: Array | None, trailing: int) -> Array:
    """One value, or a vector placed before `trailing` axes, in float64, where these sums are exact."""
    if values is None or values.size == 1:
        return np.asarray(0 if values is None else values.item(), np.float64)
    return values.astype(np.float64).reshape(values.shape + (1,) * (trailing if values.ndim == 1 else 0))


def _steps(x: Array, zero: Array | None, trailing: int) -> Array:
    if x.dtype.kind not in "iu":
        raise Unsupported("only integers are multiplied here")
    return np.asarray(x - np.broadcast_to(_along(zero, trailing), x.shape))


def _wrapped(sums: Array) -> Array:
    return np.asarray(sums).astype(np.int64).astype(np.int32)


def _requantized(sums: Array, scales: Array, y_scale: Array, y_zero: Array) -> Array:
    if y_zero.dtype.kind not in "iu":
        raise Unsupported("only integers are produced here")
    return saturated_steps(sums * scales / float(y_scale.item()), y_zero.reshape(()), y_zero.dtype)


def _matmul_integer(node: Node, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    return _wrapped(_steps(a, a_zero, 1) @ _steps(b, b_zero, 0))


def _qlinear_matmul(node: Node, a: Array, a_scale: Array, a_zero: Array, b: Array, *rest: Array) -> Array:
    b_scale, b_zero, y_scale, y_zero = rest
    sums = _matmul_integer(node, a, b, a_zero, b_zero)
    matrix = np.expand_dims(sums, [-2] * (a.ndim == 1) + [-1] * (b.ndim == 1))
    scales = np.broadcast_to(_along(a_scale, 1) * _along(b_scale, 0), matrix.shape)
    return _requantized(matrix, scales, y_scale, y_zero).reshape(sums.shape)


def _conv_integer(
    node: Node, x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **geometry: Any
) -> Array:
    factors = [_steps(x, x_zero if x_zero is None else x_zero.reshape(()), 0), _steps(w, w_zero, w.ndim - 1)]
    conv = replace(node, op_type="Conv", inputs=("x", "w"))
    require_valid_shapes(conv, factors)
    return _wrapped(numpy_engine().run(conv, factors)[0])


def _qlinear_conv(
    node: Node, x: Array, x_scale: Array, x_zero: Array, w: Array, *rest: Value, **geometry: Any
) -> Array:
    w_scale, w_zero, y_scale, y_zero = rest[:4]
    sums = _conv_integer(node, x, w, x_zero, w_zero)
    if len(rest) > 4 and rest[4] is not None:
        sums += rest[4].reshape(len(w), *[1] * (w.ndim - 2))
    scales = np.broadcast_to(float(x_scale.item()) * _along(w_scale, w.ndim - 2), sums.shape)
    return _requantized(sums, scales, y_scale, y_zero)


def _spread(values: Array, x: Array, axis: int, block_size: int) -> Array:
    if values.size == 1 and values.ndim <= 1:
        return values.reshape(())
    length, axis = x.shape[axis], axis % x.ndim
    shape = (*x.shape[:axis], -(-length // block_size), *x.shape[axis + 1 :]) if block_size else (length,)
    if values.shape != shape:
        raise InvalidNode(f"a scale or zero point has shape {list(values.shape)}, but must have {list(shape)}")
    if block_size:
        return values.take(np.arange(length) // block_size, axis)
    return values.reshape(length, *[1] * (x.ndim - 1 - axis))


def quantize_linear(
    node: Node,
    x: Array,
    scale: Array,
    zero: Array | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    zero = np.zeros(scale.shape, dtype_of(output_dtype) if output_dtype else np.uint8) if zero is None else zero
    if "int" not in zero.dtype.name:
        raise Unsupported("only integers are produced here")
    if precision:
        x, scale = x.astype(dtype_of(precision)), scale.astype(dtype_of(precision))
    return saturated_steps(x / _spread(scale, x, axis, block_size), _spread(zero, x, axis, block_size), zero.dtype)


def dequantize_linear(
    node: Node,
    x: Array,
    scale: Array,
    zero: Array | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    """onnx.reference does not implement it before opset 19."""
    steps = x.astype(np.float64) - (0 if zero is None else _spread(zero, x, axis, block_size).astype(np.float64))
    y = steps * _spread(scale, x, axis, block_size).astype(np.float64)
    return np.asarray(y).astype(dtype_of(output_dtype) if output_dtype and scale.dtype != np.float64 else scale.dtype)


def dynamic_quantize_linear(node: Node, x: Array) -> tuple[Array, Array, Array]:
    """onnx.reference rejects an empty input, and rounds to float32."""
    least = x.min(initial=0)
    span = x.max(initial=0) - least
    scale = np.asarray(span / 255 if span else 1, x.dtype)
    zero = saturated_steps(-least / scale, np.array(0), np.dtype(np.uint8))
    return saturated_steps(x / scale, zero, zero.dtype), scale, zero


OVERRIDES = {
    "ConvInteger": _conv_integer,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
}
CORRECTIONS = {
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "QuantizeLinear": quantize_linear,
}
