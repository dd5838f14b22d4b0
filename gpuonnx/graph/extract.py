"""One node as a model of its own."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from gpuonnx.graph.node import Node
from gpuonnx.graph.values import type_proto

IR_VERSION = 10


def node_proto(node: Node) -> onnx.NodeProto:
    """The node with its tensors named by position, so that equal nodes give equal protos."""
    inputs = [name and f"gpuonnx_input_{at}" for at, name in enumerate(node.inputs)]
    outputs = [name and f"gpuonnx_output_{at}" for at, name in enumerate(node.outputs)]
    proto = helper.make_node(node.op_type, inputs, outputs, domain=node.domain, overload=node.overload or None)
    proto.attribute.extend(node.attribute_protos)
    return proto


def input_names(node: Node) -> list[str]:
    """What the one-node model calls each of `node.reads`."""
    return [*node_proto(node).input, *node.capture_labels]


def one_node_model(node: Node, types: Sequence[Any], opset: int | None = None) -> onnx.ModelProto:
    """`types` holds a `type_key` for each of `node.reads`. Shapes are left open."""
    proto = node_proto(node)
    named = zip(input_names(node), types, strict=True)
    inputs = [helper.make_value_info(name, type_proto(key)) for name, key in named if name]
    outputs = [helper.make_empty_tensor_value_info(name) for name in proto.output if name]
    opsets = {node.domain: opset or node.opset}
    functions = []
    if node.bodies:
        opsets = {**node.imports.opsets, **opsets}
        functions = [ir.serde.serialize_function(function) for function in node.imports.functions.values()]
    return helper.make_model(
        helper.make_graph([proto], "node", inputs, outputs),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in opsets.items()],
        functions=functions,
    )
