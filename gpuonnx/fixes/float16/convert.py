"""Converts chosen nodes of a model to another float type, and inserts casts between the two types.

onnxruntime's converter only narrows, and onnxruntime is optional. This one goes both ways, and takes its types from a
real run, so it needs no shape inference.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.graph import body_path
from gpuonnx.graph.io.from_ir import unused_name
from gpuonnx.graph.io.save import editable
from gpuonnx.graph.node import BaseGraph, Node
from gpuonnx.graph.op_traits import SHAPE_OPS, parameter_positions
from gpuonnx.graph.schema import TypeChecker, find_schema
from gpuonnx.graph.values import Array, DType, saturated, type_key
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_TAKE_ANY_TYPE = {"Cast", *SHAPE_OPS}
_FIRST_IR_WITH_PLAIN_WEIGHTS = 4


@dataclass(frozen=True)
class _Plan:
    """What changes when a node is converted."""

    inputs: frozenset[int]
    outputs: frozenset[int]
    attributes: dict[str, Any]
    node: Node  # as it ran in `record`
    record: RunRecord


class Converter:
    """Converts nodes from the `old` dtype to the `new`. Inputs and outputs, also of a body, keep their types."""

    def __init__(self, record: RunRecord, reference: Reference, old: DTypeLike, new: DTypeLike) -> None:
        """`record` is a whole run of the original."""
        self._graph, self._records = record.graph, [record]
        self._reference = reference
        self._old, self._new = np.dtype(old), np.dtype(new)
        self._types = TypeChecker()
        self._ran = {node.name: (node, record) for node in self._graph.nodes}  # by path
        self._editable = set(self._ran)
        self._plans: dict[str, _Plan | None] = {}
        self._constants: dict[str, Array] = {}

    def include_bodies(self, more_records: Iterable[RunRecord]) -> None:
        """Also convert inside If, Loop and Scan, wherever one of the runs has been."""
        self._records += more_records
        for record in self._records:
            for step in record.steps:
                self._ran.setdefault(self._graph.model_path(step.node.name), (step.node, record))
        self._editable = {path for path, _, _ in _counterparts(self._graph, editable(self._graph).graph)}

    def touches(self, node: Node) -> bool:
        """Whether the node computes in the old type."""
        node, record = self._ran.get(self._graph.model_path(node.name), (node, self._records[0]))
        names = node.outputs if node.operator in _TAKE_ANY_TYPE else node.reads + node.outputs
        return node.operator != "Constant" and any(self._is_old(record, name) for name in names)

    def can_convert(self, node: Node) -> bool:
        return self._planned(self._graph.model_path(node.name)) is not None

    def convert(self, model: ir.Model, paths: Collection[str]) -> ir.Model:
        """Edits `model`, a fresh copy of the original. Every node gets the name that gpuonnx knows it by."""
        plans = {}
        for path, node, copy in _counterparts(self._graph, model.graph):
            copy.name = node.name if path in self._editable else copy.name
            if path in paths and (plan := self._planned(path)):
                plans[copy] = plan
                copy.attributes.update({a.name: a for a in ir.convenience.convert_attributes(plan.attributes)})
        nodes, graphs = list(model.graph.all_nodes()), [model.graph, *model.graph.subgraphs()]
        values = [value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())]
        values += [value for node in nodes for value in node.outputs]
        taken = {each.name or "" for each in nodes} | {each.name or "" for each in values}
        changed = {node.inputs[at] for node, plan in plans.items() for at in plan.inputs}
        changed |= {node.outputs[at] for node, plan in plans.items() for at in plan.outputs}
        for value in dict.fromkeys(values):
            if value in changed:
                self._rewire(value, plans, taken)
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
        return model

    def _rewire(self, value: ir.Value, plans: dict[ir.Node, _Plan], taken: set[str]) -> None:
        """Give the consumers that need the other type a converted copy of the tensor: a constant, or a Cast.

        The copy is made in the graph that holds the tensor, so the branches of an If share a converted weight.
        """
        name, producer, graph = value.name or "", value.producer(), value.graph
        assert isinstance(graph, ir.Graph)
        is_new = producer in plans and value.index() in plans[producer].outputs
        own, other = (self._new, self._old) if is_new else (self._old, self._new)
        readers = [
            (node, at)
            for node, at in value.uses()
            if (node in plans and at in plans[node].inputs) != is_new
            and not (node.op_type in _TAKE_ANY_TYPE and not node.domain)
        ]
        if is_new:
            value.type = ir.TensorType(_element(own))  # a copy of a model shares its types with the original
        is_output = value.is_graph_output()
        if not readers and not (is_new and is_output):
            return
        converted = ir.Value(
            name=_fresh(f"{name}_{other.name}", taken), type=ir.TensorType(_element(other)), shape=value.shape
        )
        for node, at in readers:
            node.replace_input_with(at, converted)
        if not is_new and self._is_constant(value):
            if not value.uses() and not is_output:
                _remove_constant(graph, value)
                converted.name = name
            reader, at = readers[0]
            converted.const_value = ir.Tensor(self._constant(plans[reader], at), name=converted.name)
            graph.register_initializer(converted)
            return
        if is_new and is_output:
            graph.outputs[:] = [converted if output is value else output for output in graph.outputs]
            value.name, converted.name = _fresh(f"{name}_{own.name}", taken), name
        to = {"to": int(_element(other))}
        cast = ir.node("Cast", [value], to, outputs=[converted], name=_fresh(f"to_{other.name}_{len(taken)}", taken))
        if producer is None:
            graph.insert_before(graph[0], cast)
        else:
            graph.insert_after(producer, cast)

    def _is_constant(self, value: ir.Value) -> bool:
        if producer := value.producer():
            return producer.op_type == "Constant" and not producer.domain
        name = value.name or ""
        if value.is_graph_input():  # its weight is only a default
            return value.is_initializer() and all(record.is_constant(name) for record in self._records)
        return value.is_initializer()

    def _constant(self, plan: _Plan, at: int) -> Array:
        name = plan.node.inputs[at]
        if name not in self._constants:
            self._constants[name] = saturated(plan.record.value(name), self._new)
        return self._constants[name]

    def _is_old(self, record: RunRecord, name: str) -> bool:
        return bool(name) and record.has(name) and _is(record.value(name), self._old)

    def _planned(self, path: str) -> _Plan | None:
        if path not in self._plans:
            ran = self._ran.get(path) if path in self._editable else None
            is_plain = ran and not (ran[0].bodies or ran[0].exit) and self.touches(ran[0])
            self._plans[path] = self._plan(*ran) if ran and is_plain else None
        return self._plans[path]

    def _plan(self, node: Node, record: RunRecord) -> _Plan | None:
        if node.operator == "BitCast" or not all(map(record.has, node.reads)):
            return None
        inputs = frozenset(
            at for at, name in enumerate(node.inputs) if self._is_old(record, name) and self._may_change(node, at)
        )
        attributes: dict[str, Any] = {
            key: int(_element(self._new)) for key in _TYPE_ATTRIBUTES if node.attributes.get(key) == _element(self._old)
        }
        if node.operator == "ConstantOfShape":
            attributes["value"] = ir.tensor(saturated(node.attributes.get("value", np.zeros(1)), self._new))
        if not (inputs or attributes):
            return None
        changed, values = node.with_attributes(**attributes), [record.value(name) for name in node.inputs]
        try:
            types = [self._new if at in inputs else type_key(value) for at, value in enumerate(values)]
            dtypes: list[Any] = self._types.output_dtypes(changed, types)
            if any(dtype is None for name, dtype in zip(node.outputs, dtypes, strict=True) if name):
                given = [saturated(value, self._new) if at in inputs else value for at, value in enumerate(values)]
                dtypes = [type_key(result) for result in self._reference.execute(changed, given)]
        except (InvalidNode, Unsupported):
            return None
        if not all(isinstance(dtype, np.dtype) for name, dtype in zip(node.outputs, dtypes, strict=True) if name):
            return None  # a sequence cannot be cast back
        outputs = (at for at, name in enumerate(node.outputs) if self._is_old(record, name) and dtypes[at] == self._new)
        return _Plan(inputs, frozenset(outputs), attributes, node, record)

    def _may_change(self, node: Node, at: int) -> bool:
        if at in parameter_positions(node) or node.operator in _TAKE_ANY_TYPE:
            return False
        schema = find_schema(node.domain, node.op_type, node.opset)
        wanted = f"tensor({onnx.TensorProto.DataType.Name(int(_element(self._new))).lower()})"
        return not (schema and schema.inputs) or wanted in schema.inputs[min(at, len(schema.inputs) - 1)].types


def _counterparts(graph: BaseGraph, copy: ir.Graph, prefix: str = "") -> Iterator[tuple[str, Node, ir.Node]]:
    """Each node's path, the node, and the same node in a copy of the model. Functions are not entered."""
    for node, twin in zip(graph.nodes, copy, strict=True):
        yield prefix + node.name, node, twin
        for key, body in node.bodies.items() if not node.function else ():
            yield from _counterparts(body, twin.attributes[key].as_graph(), body_path(prefix + node.name, key))


def _is(value: object, dtype: DType) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == dtype


def _element(dtype: DType) -> ir.DataType:
    return ir.DataType.from_numpy(dtype)


def _fresh(name: str, taken: set[str]) -> str:
    taken.add(name := unused_name(name, taken))
    return name


def _remove_constant(graph: ir.Graph, value: ir.Value) -> None:
    if producer := value.producer():
        graph.remove(producer, safe=True)
        return
    if value.is_graph_input():
        graph.inputs.remove(value)
    del graph.initializers[value.name or ""]
