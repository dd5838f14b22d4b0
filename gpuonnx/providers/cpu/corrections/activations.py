"""Activations that onnx.reference gets wrong."""

import math
from collections.abc import Callable

import numpy as np

from gpuonnx.errors import InvalidNode
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value


def _softmax_family(node: Node, x: Array, axis: int) -> Array:
    """onnx.reference uses opset 13's axis rule at every opset. Earlier ones flatten the trailing axes."""
    if not -x.ndim <= axis < x.ndim:
        raise InvalidNode(f"axis {axis} is out of range for rank {x.ndim}")
    if not x.size:
        return x
    rows = x if node.opset >= 13 else x.reshape(*x.shape[:axis], -1)
    axis %= x.ndim
    if node.op_type == "Hardmax":
        result = np.zeros_like(rows)
        np.put_along_axis(result, rows.argmax(axis, keepdims=True), 1, axis)
    else:
        shifted = rows - rows.max(axis, keepdims=True)
        total = np.exp(shifted).sum(axis, keepdims=True, dtype=np.float64)
        result = np.exp(shifted) / total if node.op_type == "Softmax" else shifted - np.log(total)
    return np.asarray(result.reshape(x.shape), x.dtype)


def _erf(node: Node, x: Array) -> Array:
    """onnx.reference rounds it to float32."""
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).astype(x.dtype).reshape(x.shape)


CORRECTIONS: dict[str, Callable[..., Value]] = {
    "Erf": _erf,
    "Hardmax": _softmax_family,
    "LogSoftmax": _softmax_family,
    "Softmax": _softmax_family,
}
