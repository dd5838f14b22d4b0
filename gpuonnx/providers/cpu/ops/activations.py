"""Activations that onnx.reference gets wrong."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import all_attributes
from gpuonnx.graph.values import Array, Value, limits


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
        rest = np.exp(shifted).sum(axis, np.float64, keepdims=True, where=shifted != 0)
        rest += (shifted == 0).sum(axis, keepdims=True) - 1  # the total less 1, for log1p
        result = np.exp(shifted) / (rest + 1) if node.op_type == "Softmax" else shifted - np.log1p(rest)
    return np.asarray(result.reshape(x.shape), x.dtype)


def _erf(node: Node, x: Array) -> Array:
    """onnx.reference rounds it to float32."""
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).astype(x.dtype).reshape(x.shape)


def _double_log_softmax(node: Node, x: Array, axis: int) -> Array:
    """onnxruntime rounds a log-probability near zero to zero. No GPU kernel serves float64 instead."""
    if x.dtype != np.float64:
        raise Unsupported("only float64 is computed here")
    return _softmax_family(node, x, axis)


def _old_dropout(node: Node, x: Array, *inputs: Value, **attributes: Value) -> tuple[Array, Array]:
    """Before opset 10 the mask has the data's type. onnx.reference makes it bool."""
    if node.opset >= 10:
        raise Unsupported("only the mask of older opsets is corrected")
    return x, np.ones_like(x)


def with_limits(node: Node, inputs: Sequence[Value]) -> tuple[Node, Sequence[Value]]:
    """A float Clip with its limits made explicit. An omitted one is the input type's largest finite value.

    onnx.reference lets infinity through, and onnxruntime would take the limit of the wider type that it is given.
    """
    x, *given = inputs
    largest = limits(x.dtype)[2]
    if node.opset < 11:
        set_to = {name: value for name, value in all_attributes(node).items() if name in ("min", "max")}
        return node.with_attributes(**{name: min(max(end, -largest), largest) for name, end in set_to.items()}), inputs
    if len(given) > 2:
        return node, inputs
    ends = zip((*given, None, None), (-largest, largest), strict=False)
    filled = [x, *(np.array(end, x.dtype) if value is None else value for value, end in ends)]
    return replace(node, inputs=("input", "min", "max")), filled


OVERRIDES = {"LogSoftmax": _double_log_softmax}
CORRECTIONS = {
    "Dropout": _old_dropout,
    "Erf": _erf,
    "Hardmax": _softmax_family,
    "LogSoftmax": _softmax_family,
    "Softmax": _softmax_family,
    "Softsign": lambda node, x: np.asarray(x / (1 + abs(x))),  # onnx.reference rejects a scalar
}
