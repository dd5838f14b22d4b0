"""Turns an onnx-ir graph into a Graph whose nodes have unique names."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from gpuonnx.errors import ModelError
from gpuonnx.graph.graph import Graph, Input, Weights
from gpuonnx.graph.node import Imports, Node


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def build_graph(source: ir.Graph, imports: Imports, outer: Iterable[str] = ()) -> Graph:
    """`outer` names the tensors of enclosing graphs that this one may read."""
    nodes = [
        Node(
            name=name,
            op_type=node.op_type,
            domain=standard_domain(node.domain),
            inputs=_names(node.inputs),
            outputs=_names(node.outputs),
            source=dict(node.attributes),
            imports=imports,
            captures=_captures(node),
            overload=node.overload,
        )
        for node, name in zip(source, _unique_names(list(source)), strict=True)
    ]
    tensors = {name: value.const_value for name, value in source.initializers.items() if value.const_value is not None}
    inputs = [_declared_input(value) for value in source.inputs]
    graph = Graph(source.name or "", nodes, inputs, _names(source.outputs), Weights(tensors))
    _require_defined(graph, outer)
    return graph


def _names(values: Iterable[ir.Value | None]) -> tuple[str, ...]:
    names = [value.name or "" if value is not None else "" for value in values]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _unique_names(nodes: Sequence[ir.Node]) -> list[str]:
    """Keep each name's first use; number later uses, and unnamed nodes, by position."""
    taken = {node.name for node in nodes}
    names: dict[str, None] = {}
    for position, node in enumerate(nodes):
        name = node.name
        if not name or name in names:
            name = f"{name or node.op_type}_{position}"
            while name in taken or name in names:
                name += "_"
        names[name] = None
    return list(names)


def _captures(node: ir.Node) -> tuple[str, ...]:
    found: dict[str, None] = {}
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and attribute.value is not None:
            body = attribute.as_graph()
            made = (name for inner in body for name in _names(inner.outputs))
            own = {"", *_names(body.inputs), *body.initializers, *made}
            read = [name for inner in body for name in (*_names(inner.inputs), *_captures(inner))]
            found.update(dict.fromkeys(name for name in (*read, *_names(body.outputs)) if name not in own))
    return tuple(found)


def _declared_input(value: ir.Value) -> Input:
    name = value.name or ""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
        return Input(name, None, None)
    shape = None if value.shape is None else tuple(map(_dimension, value.shape))
    return Input(name, value.type.dtype.numpy(), shape)


def _dimension(size: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(size, int):
        return size if size >= 0 else None
    return None if size.value in ("", "?", "-1", "None") else size.value


def _require_defined(graph: Graph, outer: Iterable[str]) -> None:
    defined = {"", *outer, *graph.weights, *(declared.name for declared in graph.inputs), *graph.producers}
    for node in graph.nodes:
        for name in node.reads:
            if name not in defined:
                raise ModelError(f"The node {node.name!r} reads the tensor {name!r}, which nothing produces.")
    for name in graph.outputs:
        if name not in defined:
            raise ModelError(f"Nothing produces the output {name!r}.")
