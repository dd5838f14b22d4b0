"""Extracts nodes into a standalone ONNX model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Declared, Value, type_key, type_proto

IR_VERSION = 10
LARGE = 4096  # bytes; shape inference reads only smaller constants
_PASSABLE = (np.float16, np.float32, np.float64, np.int8, np.uint8)  # not by kind, which float8_e5m2 shares
_MAX_EMBEDDED = 1 << 30  # bytes; a serialized model must stay under 2 GB


def positional(node: Node) -> Node:
    """The node with its tensors named by position, so that equal nodes give equal models."""
    inputs = tuple(name and f"gpuonnx_input_{at}" for at, name in enumerate(node.inputs))
    outputs = tuple(name and f"gpuonnx_output_{at}" for at, name in enumerate(node.outputs))
    return replace(node, name="", inputs=inputs, outputs=outputs, captures=node.capture_labels)


def node_proto(node: Node) -> onnx.NodeProto:
    """The proto of the `positional` node."""
    return _proto(positional(node))


def input_names(node: Node) -> list[str]:
    """What the one-node model calls each of `node.reads`."""
    return list(positional(node).reads)


def one_node_model(node: Node, types: Sequence[Any], opset: int | None = None) -> onnx.ModelProto:
    """`types` holds a `type_key` for each of `node.reads`. Shapes are left open."""
    alone = positional(node)
    named = zip(alone.reads, types, strict=True)
    inputs = [helper.make_value_info(name, type_proto(key)) for name, key in named if name]
    outputs = [helper.make_empty_tensor_value_info(name) for name in alone.outputs if name]
    return _model([alone], helper.make_graph([], "node", inputs, outputs), {node.domain: opset or node.opset})


def sub_model(
    nodes: Sequence[Node],
    given: Mapping[str, Value],
    constants: Collection[str],
    outputs: Sequence[str],
    declared: Mapping[str, Declared] | None = None,
    opsets: Mapping[str, int] | None = None,
    external: Collection[str] = (),
) -> onnx.ModelProto:
    """`given` holds all that the nodes read from outside: the `constants` become weights, and the rest inputs.

    Tensors keep the shapes that the model `declared`, which affect optimizers. Other inputs get their real shapes.
    The `external` constants are marked as external data, which the caller passes separately.
    """
    known = {
        name: helper.make_value_info(name, type_proto(entry.dtype, entry.shape))
        for name, entry in (declared or {}).items()
        if name not in given or entry.fits(given[name])  # a wrong declaration is its producer's fault alone
    }
    inputs = [
        known.get(name) or helper.make_value_info(name, type_proto(type_key(value), getattr(value, "shape", None)))
        for name, value in given.items()
        if name not in constants
    ]
    graph = helper.make_graph(
        [],
        "nodes",
        inputs,
        [known.get(name) or helper.make_empty_tensor_value_info(name) for name in outputs],
        [_initializer(name, value, name in external) for name, value in given.items() if name in constants],
        value_info=[known[name] for node in nodes for name in node.outputs if name in known and name not in outputs],
    )
    return _model(nodes, graph, opsets or {})


def embeddable(constants: Mapping[str, Value]) -> set[str]:
    """The constants that fit into one serialized model, smallest first. The rest must be fed as inputs."""
    names = sorted(constants, key=lambda name: constants[name].nbytes)
    totals = accumulate(constants[name].nbytes for name in names)
    return {name for name, total in zip(names, totals, strict=True) if total <= _MAX_EMBEDDED}


def external_weights(constants: Mapping[str, Value]) -> dict[str, Value]:
    """The constants worth passing as external data, which avoids about six copies of each."""
    return {
        name: value
        for name, value in constants.items()
        if isinstance(value, np.ndarray) and value.dtype in _PASSABLE and value.nbytes >= LARGE
    }


def _initializer(name: str, value: Value, is_external: bool) -> onnx.TensorProto:
    if not is_external:
        return numpy_helper.from_array(value, name)
    tensor = onnx.TensorProto(name=name, dims=value.shape, data_type=helper.np_dtype_to_tensor_dtype(value.dtype))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights")
    return tensor


def _proto(node: Node) -> onnx.NodeProto:
    proto = helper.make_node(
        node.op_type, node.inputs, node.outputs, node.name, domain=node.domain, overload=node.overload or None
    )
    proto.attribute.extend(node.attribute_protos)
    return proto


def _model(nodes: Sequence[Node], graph: onnx.GraphProto, opsets: Mapping[str, int]) -> onnx.ModelProto:
    graph.node.extend(map(_proto, nodes))
    imports, has_bodies = nodes[0].imports, any(node.bodies for node in nodes)
    versions = {**(imports.opsets if has_bodies else {}), **{node.domain: node.opset for node in nodes}, **opsets}
    return helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in versions.items()],
        functions=[ir.serde.serialize_function(function) for function in imports.functions.values() if has_bodies],
    )
