"""What the analysis needs of the CPU reference."""

from collections.abc import Sequence
from typing import Protocol

from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value


class Reference(Protocol):
    """Both methods raise InvalidNode to reject a node, and Unsupported if they cannot compute it."""

    @property
    def device(self) -> str: ...

    def execute(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """The node's outputs in their own dtypes."""

    def referee(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """The node's outputs as exactly as they can be had, floats in float64."""
