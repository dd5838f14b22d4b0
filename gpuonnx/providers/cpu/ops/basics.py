"""Operators that are always computed here, because an engine gets them wrong or is not needed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


def _constant(node: Node, **attributes: Any) -> Array:
    if len(attributes) != 1:
        raise InvalidNode(f"it sets {len(attributes)} value attributes, but must set exactly one")
    ((name, value),) = attributes.items()
    if node.source[name].type == ir.AttributeType.SPARSE_TENSOR:
        raise Unsupported("sparse constants")
    return np.asarray(value, _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s")))


def _slice(
    node: Node,
    x: Array,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Array:
    """onnxruntime reverses a backward slice that ends at INT64_MAX; the specification clamps it to empty."""
    begins, stops = np.ravel(starts).tolist(), np.ravel(ends).tolist()
    sliced = list(range(len(begins))) if axes is None else np.ravel(axes).tolist()
    strides = [1] * len(begins) if steps is None else np.ravel(steps).tolist()
    index = [slice(None)] * x.ndim
    if len({range(x.ndim)[axis] for axis in sliced}) < len(sliced):
        raise InvalidNode("axes names an axis twice")
    for axis, begin, stop, step in zip(sliced, begins, stops, strides, strict=True):
        # Python would clamp a backward slice's start to before the first element; ONNX clamps it to the first.
        index[axis] = slice(max(begin, -x.shape[axis]), stop, step)
    return np.array(x[tuple(index)], x.dtype, order="C")


def _integer_division(node: Node, a: Array, b: Array, fmod: int = 0, **legacy: Any) -> Array:
    """onnxruntime kills the process on the one quotient that overflows."""
    if a.dtype.kind not in "iu" or legacy:
        raise Unsupported("only integers are divided here")
    if a.size and not b.all():
        raise InvalidNode("integer division by zero")
    if node.op_type == "Mod":
        return np.asarray(np.fmod(a, b) if fmod else np.mod(a, b))
    return np.asarray((a - np.fmod(a, b)) // b)


def _optional_element(node: Node, value: Value) -> Value:
    if value is None:
        raise InvalidNode("the optional is empty, but must hold an element")
    return value


OVERRIDES = {
    "Constant": _constant,
    "Div": _integer_division,
    "Identity": lambda node, value: value,
    "Mod": _integer_division,
    "Optional": lambda node, value=None, type=None: value,
    "OptionalGetElement": _optional_element,
    "OptionalHasElement": lambda node, value=None: np.array(value is not None),
    "Shape": lambda node, x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda node, x: np.array(x.size, np.int64),
    "Slice": _slice,
}
