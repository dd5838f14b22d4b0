"""What happened in a run, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value

Placement = Literal["gpu", "cpu", "host"]


@dataclass
class Step:
    """One node's turn."""

    node: Node
    placement: Placement
    reason: str = ""  # why it did not run on the GPU
    declined: bool = False  # whether the provider passed it to the CPU
    reached: bool = True  # False if one of its inputs was never computed
    inputs: tuple[str, ...] = ()  # the dtype and shape of each, kept only on failure
    failure: str = ""  # the provider's
    cpu_rejection: str = ""
    cpu_lack: str = ""  # why the CPU can neither compute nor reject it
    shaders: tuple[str, ...] = ()

    @property
    def failed(self) -> bool:
        return bool(self.failure or self.cpu_rejection or self.cpu_lack)


@dataclass
class Record:
    """A run's steps and the tensors that it captured."""

    graph: Graph
    provider: str
    device: str
    seed: int | None = None  # of the inputs, if they were generated
    steps: list[Step] = field(default_factory=list)
    tensors: dict[str, Value] = field(default_factory=dict)  # the feeds, and each node's outputs

    def has(self, name: str) -> bool:
        return not name or name in self.tensors or name in self.graph.weights

    def value(self, name: str) -> Value:
        """A captured tensor or a weight; None for the empty name of an omitted input."""
        if name in self.tensors:
            return self.tensors[name]
        return self.graph.weights[name] if name else None
