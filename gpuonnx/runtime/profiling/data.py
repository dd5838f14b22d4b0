"""One profiled run, as plain data. A position counts nodes in execution order; times are in seconds."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpuonnx.runtime.provider.kernel_log import Pass, Scratch

UNKNOWN = math.nan  # a time that the provider cannot measure reliably


@dataclass(frozen=True)
class Allocation:
    """One tensor's lifetime in a buffer, which its views share."""

    buffer: int
    tensor: str
    kind: str  # weight, input, activation, scratch or staging
    requested: int
    reserved: int
    birth: int  # the position of the first node during which it is held
    death: int  # and of the last; the position after the last node means reading the outputs back
    taken: int  # its index in the sequence of all allocations and frees
    returned: int | None  # None if it outlives the run
    reused: bool = False  # whether the buffer came from the pool
    pooled: bool = False  # whether it went back there


@dataclass(frozen=True)
class Eviction:
    """Idle bytes that the pool releases. They are negative where an arena grows."""

    tick: int  # counted as `Allocation.taken` is
    position: int
    nbytes: int


class ArenaPeak(NamedTuple):
    """What a provider's arena has counted since its session began, in bytes, with weights and scratch memory."""

    in_use: int
    reserved: int


@dataclass(frozen=True)
class Transfer:
    position: int
    tensor: str
    direction: Literal["upload", "download"]
    nbytes: int
    start: float = UNKNOWN
    seconds: float = UNKNOWN
    host_side: tuple[int, ...] | None = None  # its host producers or consumers, if names do not show them


@dataclass(frozen=True)
class TimedPass:
    work: Pass
    start: float
    seconds: float
    kernel: str = ""  # its name, on CUDA


@dataclass(frozen=True)
class CompiledCall:
    """One call of a partition that the provider has compiled into one node."""

    first: int  # the positions of its nodes
    last: int
    seconds: float  # on the host's clock
    output_bytes: int


@dataclass
class NodeRun:
    name: str
    op_type: str
    placement: str
    reason: str
    reads: tuple[str, ...]
    outputs: tuple[str, ...]
    result: str = ""  # the first output's dtype and shape
    module: str | None = None  # in the PyTorch model
    is_exit: bool = False  # it does no work, but data flows through it
    ran_as: str = ""  # the node of ONNX Runtime's optimized model that does its work
    start: float = UNKNOWN
    end: float = UNKNOWN
    gpu: float = 0.0
    cpu: float = 0.0
    compile: float = 0.0
    passes: list[TimedPass] = field(default_factory=list)
    scratch: list[Scratch] = field(default_factory=list)


@dataclass
class Measurement:
    provider: str
    device: str
    inputs: dict[str, str]  # each feed's dtype and shape
    outputs: tuple[str, ...]
    nodes: list[NodeRun] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    evictions: list[Eviction] = field(default_factory=list)
    compiled: list[CompiledCall] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    allocator: str = "exact"  # the simulated policy that is nearest to the provider's own
    allocator_switches: dict[str, bool] = field(default_factory=dict)  # the rules that the user's options change
    arena: ArenaPeak | None = None
    is_cpu_only: bool = False  # so that no node counts as a fallback
    is_optimized: bool = False  # whether nodes may have been fused or removed
    is_compiled: bool = False  # so that no copy or buffer is known
    has_gpu_time: bool = False
    has_pool_log: bool = False  # otherwise lifetimes are derived from the graph, and no buffer was seen
    idle_before: int = 0  # the bytes in the pool when the run began
    idle_limit: int = 1 << 30

    def buffer_events(self) -> list[tuple[int, int]]:
        """Each taking and returning of a buffer, in order: its tick, and the index of its allocation."""
        events = [(block.taken, at) for at, block in enumerate(self.allocations)]
        events += [(block.returned, at) for at, block in enumerate(self.allocations) if block.returned is not None]
        return sorted(events)
