"""What all runs of one Session share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpuonnx.graph.graph import Graph
from gpuonnx.runtime.environment.snapshot import snapshot
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.progress import with_progress
from gpuonnx.runtime.provider.abilities import Feeds, RunsStretches
from gpuonnx.runtime.provider.base import Provider
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import Capture, Choice, NodeRecord, RunRecord
from gpuonnx.runtime.stretches.planner import StretchPlanner
from gpuonnx.runtime.tensor_store.store import SpillConfig


@dataclass(eq=False)
class RunSetup:
    graph: Graph
    plan: Sequence[PlannedNode]
    provider: Provider
    reference: Reference
    spill: SpillConfig
    model_path: str  # as the user gave it, if they gave one
    shows_progress: bool | None
    _calls: int = 0

    @cached_property
    def stretches(self) -> StretchPlanner | None:
        return StretchPlanner(self.provider, self.reference) if isinstance(self.provider, RunsStretches) else None

    @property
    def on_cpu(self) -> list[str]:
        return sorted(name for planned in self.plan[:1] for name in planned.pinned)

    def begin(self, kind: str, label: str = "") -> None:
        self._calls += 1
        self.provider.begin(label or f"this Session's call number {self._calls}, a {kind}")

    def executor(self, feeds: Feeds, record: RunRecord | None = None) -> Executor:
        return Executor(self.graph, self.plan, self.provider, self.reference, feeds, record)

    def start(self, feeds: Feeds, seed: int | None, capture: Choice, is_diff: bool) -> tuple[Executor, RunRecord]:
        """An executor that has yet to run, and the record that it fills."""
        record = RunRecord(self.graph, self.provider.name, self.provider.device, seed)
        record.capture = None if capture is None else Capture(self.graph, capture)
        record.budget = self.spill.budget(is_diff)
        record.tensors = record.new_store()
        record.kernels = tuple(self.provider.options.kernels)
        own = {"on_cpu": self.on_cpu, "kernels": [k.op_type for k in record.kernels], "model": self.model_path}
        record.settings = self.provider.settings() | own
        return self.executor(feeds, record), record

    def progress(self, steps: Iterable[NodeRecord], label: str) -> Iterator[NodeRecord]:
        return with_progress(steps, len(self.plan), label, self.shows_progress)

    def environment(self) -> dict[str, Any]:
        return snapshot() | {"driver": None} | self.provider.environment()

    def unused_arguments(self, record: RunRecord) -> list[str]:
        """Notes on unused kernels and on_cpu paths. After a typo the built-in runs, and the user's seems to pass."""
        kernels, nodes = self.provider.options.kernels, [step.node for step in record.steps]
        used = {kernels.find(node.domain, node.op_type, node.opset) for node in nodes}
        idle = [kernel for kernel in kernels if kernel not in used]
        notes = [f"No node used the kernel for {k.op_type!r} in domain {k.domain!r} since {k.since}." for k in idle]
        paths = set(filter(self.graph.is_inner, self.on_cpu)) - {node.name for node in nodes}
        return notes + [f"on_cpu names {name!r}, which the run never visited." for name in paths]
