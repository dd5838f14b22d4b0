"""Converts chosen nodes of a model to another float type, and inserts casts between the two types.

onnxruntime's converter only narrows, and onnxruntime is optional. This one goes both ways, and takes its types from a
real run, so it needs no shape inference.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.io.from_ir import unused_name
from gpuonnx.graph.node import Node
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
    outputs: frozenset[str]
    attributes: dict[str, Any]


class Converter:
    """Converts nodes from the `old` dtype to the `new`. The model's inputs and outputs keep their types."""

    def __init__(self, record: RunRecord, reference: Reference, old: DTypeLike, new: DTypeLike) -> None:
        """`record` is a whole run of the original."""
        self._record = record
        self._reference = reference
        self._old, self._new = np.dtype(old), np.dtype(new)
        self._types = TypeChecker()
        self._plans: dict[str, _Plan | None] = {}
        self._constants: dict[str, Array] = {}

    def touches(self, node: Node) -> bool:
        """Whether the node computes in the old type."""
        names = node.outputs if node.operator in _TAKE_ANY_TYPE else node.reads + node.outputs
        return node.operator != "Constant" and any(map(self._is_old, names))

    def can_convert(self, node: Node) -> bool:
        if node.name not in self._plans:
            is_plain = self._record.graph.nodes_by_name.get(node.name) is not None and not (node.bodies or node.exit)
            self._plans[node.name] = self._plan(node) if is_plain and self.touches(node) else None
        return self._plans[node.name] is not None

    def convert(self, model: ir.Model, names: Collection[str]) -> ir.Model:
        """Edits `model`, a fresh copy of the original. Every node gets the name that gpuonnx knows it by."""
        graph, plans = model.graph, {}
        for node, copy in zip(self._record.graph.nodes, graph, strict=True):
            copy.name = node.name
            if node.name in names and self.can_convert(node) and (plan := self._plans[node.name]):
                plans[copy] = plan
                copy.attributes.update({a.name: a for a in ir.convenience.convert_attributes(plan.attributes)})
        values = list(
            dict.fromkeys([*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)])
        )
        taken = {node.name or "" for node in graph.all_nodes()}
        taken |= {value.name or "" for value in (*values, *(v for node in graph.all_nodes() for v in node.outputs))}
        for value in values:
            if self._is_old(value.name or ""):
                self._rewire(graph, value, plans, taken)
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
        return model

    def _rewire(self, graph: ir.Graph, value: ir.Value, plans: dict[ir.Node, _Plan], taken: set[str]) -> None:
        """Give the consumers that need the other type a converted copy of the tensor: a constant, or a Cast."""
        name, producer = value.name or "", value.producer()
        is_new = producer in plans and name in plans[producer].outputs
        own, other = (self._new, self._old) if is_new else (self._old, self._new)
        readers = [
            (node, at)
            for node, at in value.uses()
            if (node in plans and at in plans[node].inputs) != is_new
            and not (node.op_type in _TAKE_ANY_TYPE and not node.domain and node.graph is graph)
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
        if self._record.is_constant(name):
            if not value.uses() and not is_output:
                _remove_constant(graph, value)
                converted.name = name
            converted.const_value = ir.Tensor(self._constant(name), name=converted.name)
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

    def _constant(self, name: str) -> Array:
        if name not in self._constants:
            self._constants[name] = saturated(self._record.value(name), self._new)
        return self._constants[name]

    def _is_old(self, name: str) -> bool:
        return bool(name) and self._record.has(name) and _is(self._record.value(name), self._old)

    def _plan(self, node: Node) -> _Plan | None:
        if node.operator == "BitCast" or not all(map(self._record.has, node.reads)):
            return None
        inputs = frozenset(
            at for at, name in enumerate(node.inputs) if self._is_old(name) and self._may_change(node, at)
        )
        attributes: dict[str, Any] = {
            key: int(_element(self._new)) for key in _TYPE_ATTRIBUTES if node.attributes.get(key) == _element(self._old)
        }
        if node.operator == "ConstantOfShape":
            attributes["value"] = ir.tensor(saturated(node.attributes.get("value", np.zeros(1)), self._new))
        if not (inputs or attributes):
            return None
        changed, values = node.with_attributes(**attributes), [self._record.value(name) for name in node.inputs]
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
        outputs = (name for name, dtype in zip(node.outputs, dtypes, strict=True) if name and dtype == self._new)
        return _Plan(inputs, frozenset(filter(self._is_old, outputs)), attributes)

    def _may_change(self, node: Node, at: int) -> bool:
        if at in parameter_positions(node) or node.operator in _TAKE_ANY_TYPE:
            return False
        schema = find_schema(node.domain, node.op_type, node.opset)
        wanted = f"tensor({onnx.TensorProto.DataType.Name(int(_element(self._new))).lower()})"
        return not (schema and schema.inputs) or wanted in schema.inputs[min(at, len(schema.inputs) - 1)].types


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
