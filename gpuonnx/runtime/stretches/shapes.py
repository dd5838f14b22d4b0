"""Predicts the dtypes and shapes of a node's outputs before it runs."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from gpuonnx.errors import InvalidNode
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import find_schema, inferred_outputs
from gpuonnx.graph.values import Array, DType, Value, dtype_of, type_proto

_MAX_KNOWN = 8192


class TensorType(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


# One for each of a node's inputs or outputs. None is an omitted one, one that is no tensor, or one that is unknown.
Types = tuple[TensorType | None, ...]


def type_of(value: Value) -> TensorType | None:
    return TensorType(value.dtype, value.shape) if isinstance(value, np.ndarray) else None


class ShapePredictor:
    """Uses ONNX's shape inference. For an operator that ONNX lacks, it repeats what an equal node gave."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Types] = {}

    def outputs(self, node: Node, inputs: Types, parameters: Mapping[int, Array]) -> Types:
        """`parameters` holds the inputs, by position, whose values set a shape."""
        key = node.signature, inputs, *(value.tobytes() for value in parameters.values())
        if key not in self._known:
            self._keep(key, _inferred(node, inputs, parameters))
        return self._known[key]

    def observe(self, node: Node, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        if not find_schema(node.domain, node.op_type, node.opset):
            self._keep((node.signature, tuple(map(type_of, inputs))), tuple(map(type_of, outputs)))

    def _keep(self, key: Hashable, outputs: Types) -> None:
        if len(self._known) > _MAX_KNOWN:
            self._known.clear()
        self._known[key] = outputs


def _inferred(node: Node, inputs: Types, parameters: Mapping[int, Array]) -> Types:
    try:
        data = {at: numpy_helper.from_array(value) for at, value in parameters.items()}
        found = inferred_outputs(node, [given and type_proto(*given) for given in inputs], data)
    except (InvalidNode, onnx.shape_inference.InferenceError):
        found = []
    return tuple(_fixed(each.tensor_type) for each in found) or (None,) * len(node.outputs)


def _fixed(found: onnx.TypeProto.Tensor) -> TensorType | None:
    if not (found.elem_type and found.HasField("shape") and all(dim.HasField("dim_value") for dim in found.shape.dim)):
        return None
    return TensorType(dtype_of(found.elem_type), tuple(dim.dim_value for dim in found.shape.dim))
