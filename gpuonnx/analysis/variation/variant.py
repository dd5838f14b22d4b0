"""A node with its inputs, as the unit that is varied."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from onnx import defs

from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import parameter_positions
from gpuonnx.graph.schema import find_schema
from gpuonnx.graph.values import Array, Value


@dataclass(frozen=True, eq=False)
class Variant:
    node: Node
    inputs: tuple[Value, ...]  # arrays, and None for an omitted one
    constants: frozenset[int]  # the positions of the inputs that are weights

    @property
    def given(self) -> dict[int, Array]:
        return {at: value for at, value in enumerate(self.inputs) if value is not None}

    @property
    def data(self) -> dict[int, Array]:
        """The inputs by position, without those that set a shape or name axes."""
        return {at: value for at, value in self.given.items() if at not in parameter_positions(self.node)}

    @property
    def rank(self) -> int:
        return max((value.ndim for value in self.data.values()), default=0)

    @property
    def schema(self) -> Any:
        """None unless ONNX defines the operator."""
        return find_schema(self.node.domain, self.node.op_type, self.node.opset)

    def formal(self, at: int) -> defs.OpSchema.FormalParameter:
        """The definition of the input at this position."""
        formal: defs.OpSchema.FormalParameter = self.schema.inputs[min(at, len(self.schema.inputs) - 1)]
        return formal

    def with_inputs(self, changed: Mapping[int, Value]) -> "Variant":
        """None omits an input."""
        inputs = [changed.get(at, value) for at, value in enumerate(self.inputs)]
        while inputs and inputs[-1] is None:
            inputs.pop()
        names = tuple("" if value is None else name for name, value in zip(self.node.inputs, inputs, strict=False))
        return replace(self, node=replace(self.node, inputs=names), inputs=tuple(inputs))

    def with_attributes(self, changed: Mapping[str, Any]) -> "Variant":
        """None removes an attribute."""
        node = self.node.with_attributes(**{name: value for name, value in changed.items() if value is not None})
        kept = {name: value for name, value in node.source.items() if changed.get(name, value) is not None}
        return replace(self, node=replace(node, source=kept))


@dataclass(frozen=True)
class RunningVariant:
    """A variant that the provider has run."""

    variant: Variant
    words: str  # they follow "It runs"
