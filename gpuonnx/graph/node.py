"""One operation of a model, in the form that every other layer reads."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from gpuonnx.graph.values import Array, Value

if TYPE_CHECKING:
    from gpuonnx.graph.graph import Graph


@dataclass(frozen=True, eq=False)
class Imports:
    """What a node needs from its model to stand alone."""

    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], ir.Function]


@dataclass(frozen=True, eq=False)
class SubgraphOutput:
    """Marks what is left of a node whose body has run: it only passes the body's results on.

    Such a node's inputs are those results, then the tensors that steered the run. Its captures are all that the
    whole node read, for a run that is steered another way.
    """

    whole: Node
    decisions: tuple[Value, ...]  # the values of the steering tensors


@dataclass(frozen=True, eq=False)
class Node:
    name: str  # unique in the model
    op_type: str
    domain: str
    inputs: tuple[str, ...]  # "" stands for an omitted optional input or output
    outputs: tuple[str, ...]
    source: Mapping[str, ir.Attr]
    imports: Imports
    captures: tuple[str, ...] = ()  # outer tensors that its subgraphs read
    capture_labels: tuple[str, ...] = ()  # what its subgraphs call them
    overload: str = ""
    bodies: Mapping[str, Graph] = field(default_factory=dict)  # by attribute; "" is the function that it calls
    exit: SubgraphOutput | None = None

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


def python_value(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return array_of(attribute.value)
    if attribute.type == ir.AttributeType.TENSORS:
        return [array_of(tensor) for tensor in attribute.value]
    return list(attribute.value) if isinstance(attribute.value, tuple | list) else attribute.value


def array_of(tensor: ir.TensorProtocol) -> Array:
    if tensor.dtype == ir.DataType.STRING:
        return onnx.numpy_helper.to_array(ir.serde.serialize_tensor(tensor))
    array: Array = tensor.numpy()
    return array
