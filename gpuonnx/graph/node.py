"""Nodes, and the subgraphs and function bodies that they contain."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir

from gpuonnx.graph.values import Declared, Value, Weights, array_of


@dataclass(frozen=True, eq=False)
class Imports:
    """The opsets and functions that a node needs from its model."""

    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], ir.Function]


@dataclass(frozen=True)
class Origin:
    """Where a node came from in a PyTorch model. Each part is None unless the model says."""

    module: str | None = None  # as `named_modules()` has it: "blocks.1.attn", or "" for the model itself
    source: str | None = None  # "model.py:42: scores.softmax(-1)"


@dataclass(frozen=True, eq=False)
class SubgraphOutput:
    """Marks the node that replaces a control-flow node once its body has run, and forwards the body's results.

    Its inputs are those results, then the control dependencies. Its captures are everything that the original
    node read, for a run whose control flow takes another path.
    """

    whole: Node
    decisions: tuple[Value, ...]  # the values of the control dependencies


@dataclass(frozen=True, eq=False)
class Node:
    name: str  # unique in the model
    op_type: str
    domain: str
    inputs: tuple[str, ...]  # "" marks an omitted optional input or output
    outputs: tuple[str, ...]
    source: Mapping[str, ir.Attr]
    imports: Imports
    captures: tuple[str, ...] = ()  # outer tensors that its subgraphs read
    capture_labels: tuple[str, ...] = ()  # what its subgraphs call them
    overload: str = ""
    bodies: Mapping[str, BaseGraph] = field(default_factory=dict)  # by attribute; "" is the function that it calls
    exit: SubgraphOutput | None = None
    origin: Origin = Origin()

    @property
    def opset(self) -> int:
        return self.imports.opsets.get(self.domain, 1)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.inputs + self.captures

    @property
    def operator(self) -> str:
        """The key of operator tables: a standard operator's bare name, else "domain::name"."""
        return f"{self.domain}::{self.op_type}" if self.domain else self.op_type

    @property
    def function(self) -> ir.Function | None:
        """The model-local function that this node calls."""
        return self.imports.functions.get((self.domain, self.op_type, self.overload))

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        """The attributes that the node sets, with tensors as arrays and lists as lists."""
        return {name: python_value(attribute) for name, attribute in self.source.items()}

    @cached_property
    def attribute_protos(self) -> tuple[onnx.AttributeProto, ...]:
        return tuple(ir.serde.serialize_attribute(attribute) for attribute in self.source.values())

    @cached_property
    def signature(self) -> Hashable:
        """Equal for nodes of one model that compute the same function of their inputs."""
        attributes = tuple(proto.SerializeToString() for proto in self.attribute_protos)
        present = tuple(map(bool, self.inputs)), tuple(map(bool, self.outputs))
        return self.operator, self.overload, self.opset, attributes, present, self.capture_labels

    def with_attributes(self, **values: Any) -> Node:
        changed = {attribute.name: attribute for attribute in ir.convenience.convert_attributes(values)}
        return replace(self, source={**self.source, **changed})


@dataclass(frozen=True, eq=False)
class BaseGraph:
    """Nodes in execution order, with inputs, outputs and weights: a subgraph, a function or a whole `Graph`."""

    name: str
    nodes: Sequence[Node]
    inputs: Sequence[Declared]  # one that also has a weight need not be fed
    declared_outputs: Sequence[Declared]
    weights: Weights
    declared: Mapping[str, Declared]  # the type and shape of each tensor that has a value_info
    hoisted: Mapping[str, str] = field(default_factory=dict)  # each weight's name among the main graph's weights

    @cached_property
    def outputs(self) -> Sequence[str]:
        return [declared.name for declared in self.declared_outputs]

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def nodes_by_name(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def consumers(self) -> Mapping[str, Sequence[Node]]:
        """The nodes that read each tensor, in execution order."""
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(filter(None, node.reads)):
                found.setdefault(name, []).append(node)
        return found

    def all_nodes(self) -> Iterator[Node]:
        """The nodes of this graph and of every body within it."""
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()

    def constant_shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of a weight or of a Constant node's output; None for any other tensor."""
        if name in self.weights:
            return self.weights.shape(name)
        node = self.producers.get(name)
        if node is None or node.operator != "Constant" or not node.source:
            return None
        value = next(iter(node.source.values())).value
        if isinstance(value, list | tuple):
            return (len(value),)
        return tuple(getattr(value, "shape", ()))


def python_value(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return array_of(attribute.value)
    if attribute.type == ir.AttributeType.TENSORS:
        return [array_of(tensor) for tensor in attribute.value]
    return list(attribute.value) if isinstance(attribute.value, tuple | list) else attribute.value
