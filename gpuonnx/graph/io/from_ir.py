"""Turns an onnx-ir graph into a Graph whose nodes have unique names."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from gpuonnx.errors import ModelError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.origins import KEEP_TORCH_NAMES, origins
from gpuonnx.graph.node import BaseGraph, Imports, Node, Origin
from gpuonnx.graph.values import Declared, Weights

MAX_DEPTH = 50  # of nested bodies; also stops a recursive function


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def build_graph(source: ir.Graph, imports: Imports, producer: str | None = None) -> Graph:
    tensors = _tensors(source)
    scope = _NameScope(imports, tensors, has_torch_names=producer in KEEP_TORCH_NAMES)
    main = _build(source, scope)  # adds the weights of its bodies to `tensors`
    return Graph(main.name, main.nodes, main.inputs, main.declared_outputs, Weights(tensors), main.declared)


@dataclass(frozen=True)
class _NameScope:
    """A graph's position in the model, and the names that are visible there."""

    imports: Imports
    model_tensors: dict[str, ir.TensorProtocol]
    path: tuple[str, ...] = ()
    outer: frozenset[str] = frozenset()  # the tensors of enclosing graphs that it may read
    arguments: Mapping[str, ir.Attr] = field(default_factory=dict)  # of the enclosing function call
    has_torch_names: bool = False
    caller: Origin = field(default_factory=Origin)  # of the node whose body this is
    in_function: bool = False


def _build(source: ir.Graph, scope: _NameScope) -> BaseGraph:
    if len(scope.path) > MAX_DEPTH:
        raise ModelError(f"Subgraphs and function calls nest more than {MAX_DEPTH} deep under {scope.path[0]!r}.")
    listed = list(source)
    described = zip(listed, _unique_names(listed), origins(listed, scope.has_torch_names), strict=True)
    nodes = [_node(node, name, _inherited(origin, scope), scope) for node, name, origin in described]
    tensors = _tensors(source)
    hoisted = {name: _hoist(name, tensor, scope) for name, tensor in tensors.items() if scope.path}
    inputs, outputs = ([_declared(value) for value in values] for values in (source.inputs, source.outputs))
    typed = [_declared(value) for node in source for value in node.outputs if value.type]
    declared = {entry.name: entry for entry in (*inputs, *typed) if entry.dtype is not None}
    graph = BaseGraph(source.name or "", nodes, inputs, outputs, Weights(tensors), declared, hoisted)
    _require_defined(graph, scope.outer)
    return graph


def _tensors(source: ir.Graph) -> dict[str, ir.TensorProtocol]:
    return {name: value.const_value for name, value in source.initializers.items() if value.const_value is not None}


def _hoist(name: str, tensor: ir.TensorProtocol, scope: _NameScope) -> str:
    name = unused_name("/".join([*scope.path, name]), scope.model_tensors)
    scope.model_tensors[name] = tensor
    return name


def unused_name(name: str, *taken: Container[str]) -> str:
    while any(name in names for names in taken):
        name += "_"
    return name


def _inherited(own: Origin, scope: _NameScope) -> Origin:
    """A function's body is shared by all the modules that call it, so only the call says which one this is."""
    module = scope.caller.module if scope.in_function or own.module is None else own.module
    return Origin(module, own.source or scope.caller.source)


def _node(source: ir.Node, name: str, origin: Origin, scope: _NameScope) -> Node:
    attributes = {}
    for key, attribute in source.attributes.items():
        given = scope.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if given is not None and given.value is not None:
            attributes[key] = ir.Attr(key, given.type, given.value)
    captures = _captures(source)
    node = Node(
        name=name,
        op_type=source.op_type,
        domain=source.domain,
        inputs=_names(source.inputs),
        outputs=_names(source.outputs),
        source=attributes,
        imports=scope.imports,
        captures=captures,
        capture_labels=captures,
        overload=source.overload,
        origin=origin,
    )
    bodies = _bodies(node, scope)
    return replace(node, bodies=bodies) if bodies else node


def _bodies(node: Node, scope: _NameScope) -> dict[str, BaseGraph]:
    if function := node.function:
        imports = replace(scope.imports, opsets={**scope.imports.opsets, **function.opset_imports})
        arguments = {**function.attributes, **node.source}
        path = (*scope.path, node.name)
        inside = replace(scope, imports=imports, path=path, outer=frozenset(), arguments=arguments, in_function=True)
        return {"": _build(function.graph, replace(inside, caller=node.origin))}
    outer = frozenset(node.captures)  # each is checked where this node reads it
    return {
        key: _build(
            attribute.value, replace(scope, path=(*scope.path, f"{node.name}/{key}"), outer=outer, caller=node.origin)
        )
        for key, attribute in node.source.items()
        if attribute.type == ir.AttributeType.GRAPH
    }


def _names(values: Iterable[ir.Value | None]) -> tuple[str, ...]:
    names = [value.name or "" if value is not None else "" for value in values]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _unique_names(nodes: Sequence[ir.Node]) -> list[str]:
    """Keep each name's first use; number later uses, and unnamed nodes, by position."""
    taken = {node.name or "" for node in nodes}
    names: dict[str, None] = {}
    for position, node in enumerate(nodes):
        name = node.name
        if not name or name in names:
            name = unused_name(f"{name or node.op_type}_{position}", taken, names)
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


def _declared(value: ir.Value) -> Declared:
    name = value.name or ""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
        return Declared(name, None, None)
    shape = None if value.shape is None else tuple(map(_dimension, value.shape))
    return Declared(name, value.type.dtype.numpy(), shape)


def _dimension(size: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(size, int):
        return size if size >= 0 else None
    return None if size.value in ("", "?", "-1", "None") else size.value


def _require_defined(graph: BaseGraph, outer: Iterable[str]) -> None:
    defined = {"", *outer, *graph.weights, *(declared.name for declared in graph.inputs), *graph.producers}
    for node in graph.nodes:
        for name in node.reads:
            if name not in defined:
                raise ModelError(f"The node {node.name!r} reads the tensor {name!r}, which nothing produces.")
    for name in graph.outputs:
        if name not in defined:
            raise ModelError(f"Nothing produces the output {name!r}.")
