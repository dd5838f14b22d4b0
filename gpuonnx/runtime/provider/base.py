"""What the run loop needs of a provider."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value
from gpuonnx.runtime.provider.kernel_log import KernelLog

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
    def device_loss_count(self) -> int:
        """How often its device was found lost. Handles from before a loss are void."""

    def recover(self) -> int:
        """Open the device again if it has been lost, and return `device_loss_count`."""

    def has_kernel_for_body(self, node: Node) -> bool:
        """Whether it has a kernel for this node with a body, so that the body is not entered."""

    def upload(self, name: str, value: Value, constant: bool) -> Handle:
        """Take a host value. A constant has the same value in every run. May raise Unsupported."""

    def execute(self, node: Node, inputs: Sequence[Handle], kernel_log: KernelLog) -> Sequence[Handle]:
        """A handle for each of `node.outputs`, given one for each of `node.reads`.

        Unsupported declines the node. Any other exception is the node's failure.
        """

    def download(self, handle: Handle) -> Value:
        """The value on the host."""


def compute_on(
    provider: Provider, is_constant: Callable[[str], bool], node: Node, inputs: Sequence[Value]
) -> list[Value]:
    """Run one node outside any run, from host values to host values."""
    named = zip(node.reads, inputs, strict=True)
    handles = [provider.upload(name, value, is_constant(name)) if name else None for name, value in named]
    results = provider.execute(node, handles, KernelLog())
    return [provider.download(handle) if name else None for name, handle in zip(node.outputs, results, strict=True)]
