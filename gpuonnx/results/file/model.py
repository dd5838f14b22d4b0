"""Converts the graph and the nodes that ran to and from index entries."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any, TypeVar, cast

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from gpuonnx.errors import FileError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.from_ir import build_graph
from gpuonnx.graph.node import Imports, Node, Origin, SubgraphOutput
from gpuonnx.graph.values import Declared, Weights, array_of
from gpuonnx.results.file import schema
from gpuonnx.results.file.archive import Reader, Writer
from gpuonnx.results.file.values import (
    SavedValues,
    check_value,
    dtype_name,
    read_dtype,
    read_value,
    write_tensor,
    write_value,
)

K = TypeVar("K")
V = TypeVar("V")


class ModelWriter:
    def __init__(self, writer: Writer, graph: Graph) -> None:
        self._writer = writer
        self._positions: dict[Node, int] = {}
        self._scopes: dict[Imports, int] = {}
        self.entry = schema.ModelEntry(
            name=graph.name,
            scopes=[],
            nodes=[],
            graph=[],
            inputs=list(map(_declared_entry, graph.inputs)),
            outputs=list(map(_declared_entry, graph.declared_outputs)),
            declared=list(map(_declared_entry, graph.declared.values())),
            weights={name: write_tensor(writer, graph.weights[name]) for name in graph.weights},
        )
        self.entry.graph = list(map(self.position, graph.nodes))

    def position(self, node: Node) -> int:
        """The node's position in the table. A new node is appended."""
        if node not in self._positions:
            entry = self._node(node)
            self._positions[node] = len(self.entry.nodes)
            self.entry.nodes.append(entry)
        return self._positions[node]

    def _node(self, node: Node) -> schema.NodeEntry:
        writer, exit = self._writer, None
        if node.exit:
            exit = schema.ExitEntry(
                self.position(node.exit.whole), [write_value(writer, v) for v in node.exit.decisions]
            )
        attributes = onnx.NodeProto(attribute=map(_attribute_proto, node.source.values()))
        return schema.NodeEntry(
            name=node.name,
            op_type=node.op_type,
            scope=self._scope(node.imports),
            domain=node.domain,
            overload=node.overload,
            inputs=list(node.inputs),
            outputs=list(node.outputs),
            attributes=writer.blob(attributes.SerializeToString()) if node.source else None,
            has_bodies=bool(node.bodies),
            captures=list(node.captures),
            capture_labels=list(node.capture_labels),
            exit=exit,
            module=node.origin.module,
            source=node.origin.source,
        )

    def _scope(self, imports: Imports) -> int:
        if imports not in self._scopes:
            functions = onnx.ModelProto(functions=map(ir.serde.serialize_function, imports.functions.values()))
            blob = self._writer.blob(functions.SerializeToString()) if imports.functions else None
            self._scopes[imports] = len(self.entry.scopes)
            self.entry.scopes.append(schema.ScopeEntry(dict(imports.opsets), blob))
        return self._scopes[imports]


def _declared_entry(declared: Declared) -> schema.DeclaredEntry:
    dtype = None if declared.dtype is None else dtype_name(declared.dtype)
    return schema.DeclaredEntry(declared.name, dtype, None if declared.shape is None else list(declared.shape))


def _attribute_proto(attribute: ir.Attr) -> onnx.AttributeProto:
    if isinstance(attribute.value, ir.ExternalTensor):
        attribute = ir.AttrTensor(attribute.name, ir.tensor(array_of(attribute.value)))
    return ir.serde.serialize_attribute(attribute)


def read_model(reader: Reader, model: schema.ModelEntry) -> tuple[Graph, list[Node]]:
    """The main graph, and the table of all nodes."""
    scopes = [Imports(scope.opsets, _Deferred(partial(_functions, reader, scope.functions))) for scope in model.scopes]
    nodes: list[Node] = []
    for entry in model.nodes:
        nodes.append(_read_node(reader, entry, pick(reader, scopes, entry.scope), nodes))
    inputs, outputs, declared = (
        [_read_declared(reader, entry) for entry in entries]
        for entries in (model.inputs, model.outputs, model.declared)
    )
    main = [pick(reader, nodes, position) for position in model.graph]
    weights = _SavedWeights(reader, model.weights)
    return Graph(model.name, main, inputs, outputs, weights, {entry.name: entry for entry in declared}), nodes


def pick(reader: Reader, table: Sequence[V], position: int) -> V:
    if position >= len(table):
        raise reader.damaged(f"its index refers to entry {position:,} of a table of {len(table):,}")
    return table[position]


def _read_declared(reader: Reader, entry: schema.DeclaredEntry) -> Declared:
    dtype = None if entry.dtype is None else read_dtype(reader, entry.dtype)
    return Declared(entry.name, dtype, None if entry.shape is None else tuple(entry.shape))


def _read_node(reader: Reader, entry: schema.NodeEntry, imports: Imports, earlier: Sequence[Node]) -> Node:
    exit = None
    if entry.exit:
        if len(entry.inputs) < len(entry.outputs) or set(entry.inputs) & set(entry.outputs) - {""}:
            raise reader.damaged(f"the node {entry.name!r} lacks its body's results")
        for decision in entry.exit.decisions:
            check_value(reader, decision)
        decisions = tuple(read_value(reader, decision) for decision in entry.exit.decisions)
        exit = SubgraphOutput(pick(reader, earlier, entry.exit.whole), decisions)
    built = cache(partial(_built, reader, entry, imports))  # a Constant's attribute may be as large as a weight
    return Node(
        name=entry.name,
        op_type=entry.op_type,
        domain=entry.domain,
        inputs=tuple(entry.inputs),
        outputs=tuple(entry.outputs),
        source=_Deferred(lambda: built().source) if entry.attributes else {},
        imports=imports,
        captures=tuple(entry.captures),
        capture_labels=tuple(entry.capture_labels),
        overload=entry.overload,
        bodies=_Deferred(lambda: built().bodies) if entry.has_bodies else {},
        exit=exit,
        origin=Origin(entry.module, entry.source),
    )


def _built(reader: Reader, entry: schema.NodeEntry, imports: Imports) -> Node:
    """The node's attributes and bodies, from a graph that holds it alone."""
    with _parsing(reader, f"the attributes of the node {entry.name!r}"):
        proto = _parsed(reader, entry.attributes, onnx.NodeProto())
        proto.op_type, proto.domain, proto.overload = entry.op_type, entry.domain, entry.overload
        outer = [onnx.ValueInfoProto(name=name) for name in entry.capture_labels]
        node = build_graph(ir.serde.deserialize_graph(onnx.GraphProto(node=[proto], input=outer)), imports).nodes[0]
        node.attributes  # noqa: B018  (a tensor among them is decoded only now)
        return node


def _functions(reader: Reader, blob: str | None) -> dict[tuple[str, str, str], ir.Function]:
    with _parsing(reader, "its functions"):
        functions = map(ir.serde.deserialize_function, _parsed(reader, blob, onnx.ModelProto()).functions)
        return {function.identifier(): function for function in functions}


def _parsed(reader: Reader, blob: str | None, proto: Any) -> Any:
    proto.ParseFromString(reader.read(blob).tobytes() if blob else b"")
    if _is_external(proto):
        raise ValueError("a tensor there refers to another file")
    return proto


def _is_external(part: object) -> bool:
    if isinstance(part, onnx.TensorProto):
        return part.data_location == onnx.TensorProto.EXTERNAL
    if isinstance(part, Message):
        return any(_is_external(value) for field, value in part.ListFields() if field.message_type)
    return any(map(_is_external, part))  # type: ignore[call-overload]  # a repeated field


@contextmanager
def _parsing(reader: Reader, what: str) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except Exception as error:  # protobuf, onnx-ir and numpy each have their own
        raise reader.damaged(f"{what} cannot be read: {error}") from error


class _Deferred(Mapping[K, V]):
    """A mapping that is made when it is first used."""

    def __init__(self, make: Callable[[], Mapping[K, V]]) -> None:
        self._make = make

    @cached_property
    def _made(self) -> Mapping[K, V]:
        return self._make()

    def __getitem__(self, key: K) -> V:
        return self._made[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._made)

    def __len__(self) -> int:
        return len(self._made)


class _SavedWeights(SavedValues, Weights):
    """Weights that are read from the file when they are used."""

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(cast(schema.TensorEntry, self._entries[name]).shape)
