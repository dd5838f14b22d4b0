"""What happened in a run, and the tensors that it captured."""

import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gpuonnx.errors import Cause, Failure, InputError
from gpuonnx.graph.graph import Graph, leading_to
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, describe
from gpuonnx.runtime.provider.kernel import Kernel
from gpuonnx.runtime.provider.kernel_log import KernelLog
from gpuonnx.runtime.tensor_store.store import Budget, Store
from gpuonnx.text import suggestion

Placement = Literal["gpu", "cpu", "host"]
Choice = str | Iterable[str] | None


class Capture:
    """The tensors to keep: by op type, node or name, with `*` as a wildcard. The model's outputs are always kept."""

    def __init__(self, graph: Graph, choice: str | Iterable[str]) -> None:
        entries = list(choice) if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]
        if not all(isinstance(entry, str) for entry in entries):
            raise InputError(f"capture is {choice!r}, but must list names of nodes or tensors, or op types.")
        self._outputs = set(graph.outputs)
        self._names = set(entries)
        self._patterns = {entry: _pattern(entry) for entry in entries if "*" in entry}
        known = {name for node in graph.all_nodes() for name in (node.name, node.op_type, *node.outputs) if name}
        known.update(given.name for given in graph.inputs)
        has_bodies = any(node.bodies for node in graph.nodes)  # their paths are known only after a run
        for entry in self._names - known:
            pattern = self._patterns.get(entry)
            if not ((has_bodies or any(map(pattern.fullmatch, known))) if pattern else graph.is_inner(entry)):
                hint = suggestion(entry, known)
                raise InputError(f"capture names {entry!r}, which is no node, tensor or op type of the model.{hint}")

    def wants(self, node: Node, tensor: str) -> bool:
        names = node.name, node.op_type, tensor
        if tensor in self._outputs or not self._names.isdisjoint(names):
            return True
        return any(pattern.fullmatch(name) for pattern in self._patterns.values() for name in names)


def _pattern(entry: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, entry.split("*"))), re.DOTALL)


@dataclass
class NodeRecord:
    """What happened when one node ran."""

    node: Node
    placement: Placement
    reason: str = ""  # why it did not run on the GPU
    declined: bool = False  # whether the provider passed it to the CPU
    reached: bool = True  # False if one of its inputs was never computed
    control_deps: tuple[str, ...] = ()  # the conditions that led the run into its body
    inputs: tuple[str, ...] = ()  # the dtype and shape of each, kept only on failure
    failure: Failure | None = None  # the provider's
    cpu_failure: Failure | None = None
    stretch: Sequence[Node] = ()  # the nodes that the provider ran at once, if it did not run alone
    kernel_log: KernelLog = field(default_factory=KernelLog)
    patched: tuple[str, ...] = ()  # its outputs that `patch` changed
    replaced_reads: frozenset[str] = frozenset()  # the inputs that had been replaced in the stepper
    originals: dict[str, Value] = field(default_factory=dict)  # its inputs and outputs that were replaced later

    @property
    def is_pinned(self) -> bool:
        """Whether it ran on the CPU by choice, and not because the provider declined it."""
        return self.placement == "cpu" and not self.declined

    @property
    def failed(self) -> bool:
        return bool(self.failure or self.cpu_failure)

    @property
    def cpu_rejects(self) -> bool:
        return self.cpu_failure is not None and self.cpu_failure.is_rejection

    @property
    def cause(self) -> Cause | None:
        """Why it failed. The provider cannot be blamed for a node that the CPU rejects, or has no memory for."""
        provider, cpu = self.failure, self.cpu_failure
        if cpu and (not provider or cpu.cause in (Cause.INVALID_MODEL, Cause.LIMIT)):
            return cpu.cause
        if cpu and provider and (provider.cause, cpu.cause) == (Cause.OUT_OF_MEMORY, Cause.HOST_MEMORY):
            return cpu.cause
        return provider.cause if provider else None


@dataclass
class RunRecord:
    """A run's steps and the tensors that it captured."""

    graph: Graph
    provider: str
    device: str
    seed: int | None = None  # of the inputs, if they were generated
    steps: list[NodeRecord] = field(default_factory=list)
    tensors: MutableMapping[str, Value] = field(default_factory=dict)  # the feeds, and each node's outputs
    notes: list[str] = field(default_factory=list)  # remarks on the run as a whole
    environment: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # the Session's and the diff's arguments, as JSON types
    probed: dict[str, list[str]] = field(default_factory=dict)  # the lower precisions that each probe has shown
    kernels: tuple[Kernel, ...] | None = None  # the user's own; None for a run that was read from a file
    budget: Budget = field(default_factory=Budget)  # for its tensors, and for all that is derived from them
    capture: Capture | None = None  # None keeps every tensor
    unwanted: set[str] = field(default_factory=set)  # what `capture` leaves out, but a diff holds for now
    uncaptured: set[str] = field(default_factory=set)  # computed, and not kept

    @property
    def feeds(self) -> dict[str, Value]:
        return {given.name: self.tensors[given.name] for given in self.graph.inputs if given.name in self.tensors}

    @property
    def original_feeds(self) -> dict[str, Value]:
        """The feeds as they were first read, before any replacement in the stepper."""
        originals = {name: value for step in reversed(self.steps) for name, value in step.originals.items()}
        return {name: originals.get(name, value) for name, value in self.feeds.items()}

    def leading_to(self, tensors: Collection[str]) -> list[NodeRecord]:
        """The steps that the tensors depend on, in execution order."""
        nodes = set(leading_to([step.node for step in self.steps], tensors))
        return [step for step in self.steps if step.node in nodes]

    def with_values(self, values: Mapping[str, Value]) -> "RunRecord":
        """A view of the record in which these values override its own."""
        return replace(self, tensors=ChainMap(values, self.tensors)) if values else self  # type: ignore[arg-type]

    def replace_value(self, name: str, value: Value) -> None:
        """Replace a tensor. Steps that already used it keep the old value in `originals`."""
        if self.has(name):
            for step in self.steps:
                if name in step.node.reads or name in step.node.outputs:
                    step.originals.setdefault(name, self.value(name))
        self.tensors[name] = value

    def inputs_of(self, step: NodeRecord, changed: Mapping[str, Value]) -> list[Value]:
        """The step's inputs with `changed` applied, except to those that were replaced in the stepper."""
        seen = self.with_values(step.originals)
        return [
            changed[name] if name in changed and name not in step.replaced_reads else seen.value(name)
            for name in step.node.reads
        ]

    def new_store(self, purpose: str = "") -> Store:
        """A new tensor store that shares this record's budget."""
        return Store(self.budget, purpose)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.tensors:
                del self.tensors[name]
                self.uncaptured.add(name)

    def is_constant(self, name: str) -> bool:
        """Whether it is a Constant's output, or a weight that was not fed."""
        is_fed = name in self.graph.weights and name in self.tensors and name in self.feeds
        return self.graph.constant_shape(name) is not None and not is_fed

    def has(self, name: str) -> bool:
        return not name or name in self.tensors or name in self.graph.weights

    def describe(self, name: str) -> str:
        """A captured tensor's type and shape. A tensor in a saved file is not loaded for this."""
        ask = getattr(self.tensors, "describe", None)
        return str(ask(name)) if ask else describe(self.tensors[name])

    def value(self, name: str) -> Value:
        """A captured tensor or a weight; None for the empty name of an omitted input."""
        if name in self.tensors:
            return self.tensors[name]
        return self.graph.weights[name] if name else None


def require_visited(records: Sequence[RunRecord], names: Iterable[str]) -> None:
    """A path into a body can be checked only after the runs, one of which must have visited it."""
    for name in filter(records[0].graph.is_inner, names):
        steps = (step for record in records for step in record.steps)
        visited = {part for step in steps for part in (step.node.name, *step.node.outputs)}
        if name not in visited:
            raise InputError(f"The run visited no node or tensor {name!r}.{suggestion(name, visited)}")
