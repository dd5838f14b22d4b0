"""What the analysis needs of the CPU reference."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gpuonnx.graph.node import Node
from gpuonnx.graph.values import DType, Value
from gpuonnx.runtime.provider.base import Provider
from gpuonnx.runtime.provider.kernel_log import KernelLog


class Reference(Provider, ABC):
    """Computing raises InvalidNode to reject a node, and Unsupported if the node cannot be computed."""

    @property
    @abstractmethod
    def is_thread_safe(self) -> bool:
        """False where it runs the user's own code, which then stays on the user's thread."""

    @abstractmethod
    def expect(self, node: Node, dtypes: Sequence[DType | None]) -> None:
        """Declare the dtypes of the node's outputs, which a user's numpy function leaves open."""

    @abstractmethod
    def declared_kind(self, node: Node) -> str | None:
        """The `kind` of the user's kernel for this node."""

    @abstractmethod
    def execute(self, node: Node, inputs: Sequence[Value], kernel_log: KernelLog | None = None) -> list[Value]:
        """The node's outputs in their own dtypes."""

    @abstractmethod
    def execute_fp32(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """The node's outputs with nothing rounded to half precision."""

    @abstractmethod
    def execute_fp64(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """The node's outputs at the highest precision available, with floats in float64."""
