"""What the analysis needs of the CPU reference."""

from collections.abc import Sequence
from typing import Protocol

from gpuonnx.graph.node import Node
from gpuonnx.graph.values import DType, Value


class Reference(Protocol):
    """Computing raises InvalidNode to reject a node, and Unsupported if the node cannot be computed."""

    @property
    def device(self) -> str: ...

    @property
    def is_thread_safe(self) -> bool:
        """False where it runs the user's own code, which then stays on the user's thread."""

    def expect(self, node: Node, dtypes: Sequence[DType | None]) -> None:
        """Tell the dtypes of the node's outputs, which a user's numpy function leaves open."""

    def declared_kind(self, node: Node) -> str | None:
        """The kind of arithmetic that the user's kernel for this node says it does."""

    def execute(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """The node's outputs in their own dtypes."""

    def execute_fp32(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """The node's outputs with nothing rounded to half precision."""

    def execute_fp64(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """The node's outputs as exactly as they can be had, floats in float64."""
