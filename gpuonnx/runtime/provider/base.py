"""What the run loop needs of a provider."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value
from gpuonnx.runtime.provider.kernel_log import Activity

# A value in the provider's own keeping. A tensor's handle has `shape` and `dtype`.
Handle: TypeAlias = Any


class Provider(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str:
        """What does the computing, in words."""

    @property
    def placement(self) -> Literal["gpu", "cpu"]: ...

    @property
    def losses(self) -> int:
        """How often its device was found lost. Handles from before a loss are void."""

    def recover(self) -> int:
        """Open the device again if it has been lost, and return `losses`."""

    def runs_whole(self, node: Node) -> bool:
        """Whether it has a kernel for this node with a body, so that the body is not entered."""

    def adopt(self, name: str, value: Value, constant: bool) -> Handle:
        """Take a host value. A constant has the same value in every run. May raise Unsupported."""

    def execute(self, node: Node, inputs: Sequence[Handle], activity: Activity) -> Sequence[Handle]:
        """A handle for each of `node.outputs`, given one for each of `node.reads`.

        Unsupported declines the node. Any other exception is the node's failure.
        """

    def fetch(self, handle: Handle) -> Value:
        """The value on the host."""


def compute_on(
    provider: Provider, is_constant: Callable[[str], bool], node: Node, inputs: Sequence[Value]
) -> list[Value]:
    """Run one node outside any run, from host values to host values."""
    named = zip(node.reads, inputs, strict=True)
    handles = [provider.adopt(name, value, is_constant(name)) if name else None for name, value in named]
    results = provider.execute(node, handles, Activity())
    return [provider.fetch(handle) if name else None for name, handle in zip(node.outputs, results, strict=True)]
