"""The bodies of the standard operators that ONNX defines as functions of other operators."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx import defs

from gpuonnx.errors import InvalidNode, ModelError, Unsupported
from gpuonnx.graph.extract import node_proto
from gpuonnx.graph.io.from_ir import build_graph
from gpuonnx.graph.node import BaseGraph, Imports, Node
from gpuonnx.graph.schema import find_schema
from gpuonnx.graph.values import DType, Value, type_proto

_Outline = tuple[DType, Any] | None  # an input's dtype and shape, whose sizes may be None


def is_function(domain: str, op_type: str, opset: int) -> bool:
    schema = find_schema(domain, op_type, opset)
    return schema is not None and bool(_body_opsets(schema))


def call_node(
    domain: str, op_type: str, opset: int, present: Sequence[bool], output_count: int, attributes: Mapping[str, Any]
) -> Node:
    """Build a standalone node for this operator. `present` says which inputs are given."""
    declared: Any = defs.get_schema(op_type, opset, domain).attributes
    source = {}
    for name, value in attributes.items():
        if name not in declared:
            raise InvalidNode(f"{op_type} has no attribute {name!r}")
        source[name] = ir.convenience.convert_attribute(name, value, ir.AttributeType[declared[name].type.name])
    inputs = tuple(f"input {at}" if given else "" for at, given in enumerate(present))
    outputs = tuple(f"output {at}" for at in range(output_count))
    return Node(op_type, op_type, domain, inputs, outputs, source, Imports({domain: opset}, {}))


def function_body(node: Node, inputs: Sequence[Value]) -> BaseGraph:
    """The body for these attributes and inputs. It has only the outputs that the node names."""
    if node.operator == "Attention" and inputs[0].ndim == 4:  # its body assumes rank 3 if given a head count
        node = replace(node, source={name: given for name, given in node.source.items() if "num_heads" not in name})
    standard = node.imports.opsets.get("", defs.onnx_opset_version())
    call = node_proto(node).SerializeToString(), node.opset, standard
    # Most bodies need only ranks, and then one expansion serves every shape.
    ranked = tuple(None if value is None else (value.dtype, (None,) * value.ndim) for value in inputs)
    sized = tuple(None if value is None else (value.dtype, value.shape) for value in inputs)
    body = _expand(*call, ranked) or _expand(*call, sized)
    if body is None:
        raise Unsupported(f"ONNX gives no function body for {node.op_type} with these attributes and inputs")
    return body


def _body_opsets(schema: Any) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]


@lru_cache(maxsize=256)
def _expand(serialized: bytes, opset: int, standard_opset: int, inputs: tuple[_Outline, ...]) -> BaseGraph | None:
    call = onnx.NodeProto.FromString(serialized)
    schema: Any = defs.get_schema(call.op_type, opset, call.domain)
    # A body may be written in a later opset than its operator's.
    version = max((found for found in _body_opsets(schema) if found <= opset), default=min(_body_opsets(schema)))
    if schema.has_context_dependent_function:
        types = [type_proto(*given) if given else onnx.TypeProto() for given in inputs]
        described = [found.SerializeToString() for found in types]
        try:
            text = schema.get_context_dependent_function_with_opset_version(version, serialized, described)
        except (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return None
    else:
        text = schema.get_function_with_opset_version(version)
    proto = onnx.FunctionProto.FromString(text)
    if not proto.node:
        return None
    proto.output[:] = [formal for formal, name in zip(proto.output, call.output, strict=False) if name]
    function = ir.serde.deserialize_function(proto)

    defaults = [attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.type]
    arguments = {given.name: given for given in (*defaults, *call.attribute)}
    plain = [ir.serde.deserialize_attribute(given) for given in arguments.values() if given.type != given.GRAPH]
    caller = ir.Graph([], [], nodes=[ir.Node(function.domain, function.name, [], plain, num_outputs=0)])
    try:
        return build_graph(caller, Imports({"": standard_opset}, {function.identifier(): function})).nodes[0].bodies[""]
    except ModelError as error:
        raise Unsupported(f"the function body of {call.op_type} is not a well-formed graph: {error}") from error
