"""Defaults, type checks and shape inference from ONNX's operator schemas."""

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import defs

from gpuonnx.errors import InvalidNode, ModelError
from gpuonnx.graph.extract import node_proto
from gpuonnx.graph.node import Node, python_value
from gpuonnx.graph.values import DType, Value, dtype_of, type_key, type_proto


@cache
def find_schema(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, min(opset, 2**31 - 1), domain)
    except defs.SchemaError:
        return None


@cache
def default_attributes(domain: str, op_type: str, opset: int) -> Mapping[str, Any]:
    schema = find_schema(domain, op_type, opset)
    defaults = [attribute.default_value for attribute in schema.attributes.values()] if schema else []
    return {proto.name: python_value(ir.serde.deserialize_attribute(proto)) for proto in defaults if proto.type}


def oldest_equal_opset(node: Node) -> int:
    """onnxruntime refuses an opset newer than itself, even for an operator that has not changed; and any before 7."""
    schema = find_schema(node.domain, node.op_type, node.opset)
    if schema is None or node.domain or node.bodies:
        return node.opset
    return max(schema.since_version, min(node.opset, 7))


def all_attributes(node: Node) -> dict[str, Any]:
    """The node's attributes, and this opset's defaults for the rest."""
    return {**default_attributes(node.domain, node.op_type, node.opset), **node.attributes}


def require_attribute_types(node: Node) -> None:
    """Check attribute types against the schema, so that later code can rely on them."""
    defined = _attribute_types(node.domain, node.op_type, node.opset)
    for name, attribute in node.source.items():
        if (given := attribute.type.name) != (needed := defined.get(name, given)):
            subject = f"The attribute {name!r} of the {node.op_type} node {node.name!r}"
            raise ModelError(f"{subject} has the type {given}, but must have {needed}.")


@cache
def _attribute_types(domain: str, op_type: str, opset: int) -> Mapping[str, str]:
    schema: Any = find_schema(domain, op_type, opset)
    return {name: attribute.type.name for name, attribute in schema.attributes.items()} if schema else {}


class TypeChecker:
    """Checks the attributes and input types of one model's nodes, each kind of node once."""

    def __init__(self) -> None:
        self._checked: dict[Hashable, list[DType | None]] = {}

    def output_dtypes(self, node: Node, types: Sequence[Any]) -> list[DType | None]:
        """Raise InvalidNode, or give each output's dtype: None where the definition leaves it open."""
        key = node.signature, tuple(types)
        if key not in self._checked:
            self._checked[key] = _infer(node, types)
        return self._checked[key]


def require_valid_shapes(node: Node, inputs: Sequence[Value]) -> None:
    """Raise InvalidNode for shapes that ONNX forbids, many of which numpy would silently broadcast."""
    if schema := _checkable_schema(node, [type_key(value) for value in inputs]):
        types = [None if value is None else type_proto(value.dtype, value.shape) for value in inputs]
        try:
            _output_types(schema, node, types)
        except onnx.shape_inference.InferenceError as error:
            raise InvalidNode(_cause(error)) from error


def inferred_outputs(node: Node, types: Sequence[Any], data: Mapping[int, onnx.TensorProto]) -> list[onnx.TypeProto]:
    """The outputs' types and shapes, given the inputs' types and some of their values; none if there is no schema."""
    schema = find_schema(node.domain, node.op_type, node.opset)
    return [] if schema is None or schema.deprecated else _output_types(schema, node, types, data)


def _infer(node: Node, types: Sequence[Any]) -> list[DType | None]:
    schema = _checkable_schema(node, types)
    if schema is None:
        return [None] * len(node.outputs)
    _require_allowed_types(schema, node, types)
    try:
        inferred = _output_types(schema, node, list(map(type_proto, types)))
    except onnx.shape_inference.InferenceError:  # some operators infer nothing without shapes
        return [None] * len(node.outputs)
    return [dtype_of(found.tensor_type.elem_type) if found.tensor_type.elem_type else None for found in inferred]


def _checkable_schema(node: Node, types: Sequence[Any]) -> defs.OpSchema | None:
    all_tensors = all(isinstance(key, np.dtype) for name, key in zip(node.reads, types, strict=True) if name)
    schema = find_schema(node.domain, node.op_type, node.opset) if all_tensors and not node.bodies else None
    # ONNX's checker refuses a deprecated operator, which runtimes go on running.
    return None if schema is None or schema.deprecated else schema


def _output_types(
    schema: defs.OpSchema, node: Node, types: Sequence[Any], data: Mapping[int, onnx.TensorProto] | None = None
) -> list[onnx.TypeProto]:
    proto = node_proto(node)
    named = {name: given for name, given in zip(proto.input, types, strict=True) if name}
    known = {proto.input[at]: tensor for at, tensor in (data or {}).items()}
    opsets = [onnx.helper.make_opsetid(node.domain, node.opset)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, named, known, opset_imports=opsets)
    except (onnx.checker.ValidationError, ValueError) as error:
        raise InvalidNode(_cause(error)) from error
    return [inferred.get(name, onnx.TypeProto()) for name in proto.output]


def _cause(error: Exception) -> str:
    return re.sub(r"^\[\w+\] |\(\) ?", "", str(error)).strip()


def _require_allowed_types(schema: defs.OpSchema, node: Node, types: Sequence[Any]) -> None:
    """ONNX checks this too, but does not say which type would be right."""
    bound: dict[str, tuple[int, DType]] = {}
    for at, dtype in enumerate(types):
        if dtype is None or not schema.inputs:
            continue
        formal = schema.inputs[min(at, len(schema.inputs) - 1)]
        element = onnx.TensorProto.DataType.Name(type_proto(dtype).tensor_type.elem_type).lower()
        label = f"input {at} ({node.inputs[at]!r}) is {dtype.name}"
        if at < schema.max_input and f"tensor({element})" not in formal.types:
            allowed = sorted(name[7:-1] for name in formal.types if name.startswith("tensor("))
            raise InvalidNode(f"{label}, but must be one of {', '.join(allowed) or ', '.join(formal.types)}")
        first, expected = bound.setdefault(formal.type_str, (at, dtype))
        if formal.is_homogeneous and dtype != expected and not {dtype.kind, expected.kind} <= set("OSU"):
            raise InvalidNode(f"{label}, but must have the type of input {first}, {expected.name}")
