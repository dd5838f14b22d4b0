"""The provider and the CPU reference of a recorded run, opened again for other models."""

import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from gpuonnx.errors import Failure, ProviderError
from gpuonnx.fixes.settings import settings_of
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.save import editable, write_model
from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import Value
from gpuonnx.providers.cpu.provider import CpuProvider
from gpuonnx.providers.ort.client import OrtRuntime
from gpuonnx.providers.wgpu.builtin_kernels import KernelRegistry
from gpuonnx.providers.wgpu.device.adapters import choose_adapter
from gpuonnx.providers.wgpu.provider import WgpuProvider
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.lock import SessionLock
from gpuonnx.runtime.plan import plan_nodes
from gpuonnx.runtime.provider.base import Provider
from gpuonnx.runtime.record import RunRecord


@dataclass(frozen=True)
class RunResult:
    """A model's outputs, or why there are none."""

    outputs: Mapping[str, Value] = field(default_factory=dict)
    failure: Failure | None = None
    is_flagged: bool = False  # by the sanitizer


class Rerunner:
    """It has a worker of its own, so a result need not keep its Session alive."""

    def __init__(self, record: RunRecord) -> None:
        self.settings = settings_of(record)
        self._provider, self._budget = record.provider, record.budget
        self._probed = record.probed
        # A file from someone else must not choose the libraries that this process loads.
        self.may_run = record.kernels is not None or not self.settings.loads_code
        self._kernels = KernelRegistry(record.kernels or ())
        self.reference = CpuProvider(self._kernels, self.settings.custom_op_libraries if self.may_run else ())
        self._runtime: OrtRuntime | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._runtime:
            self._runtime.close()

    def run(
        self, graph: Graph, feeds: Mapping[str, Value], optimization: str | None = None, on_cpu: Collection[str] = ()
    ) -> RunResult:
        """On the provider. `optimization` is for onnxruntime's, and `on_cpu` for the others."""
        settings = self.settings
        if not settings.providers:
            if self._provider != "wgpu":
                return self.run_on_cpu(graph, feeds)
            with SessionLock():
                provider = WgpuProvider(choose_adapter(settings.adapter), self._kernels)
                return self._by_node(graph, feeds, provider, on_cpu)
        name, options = settings.providers[0]
        if self._runtime is None:
            self._runtime = OrtRuntime(name, settings.adapter, options, settings.custom_op_libraries, settings.timeout)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = str(write_model(editable(graph), Path(folder, "model.onnx")))
            try:
                outputs = self._runtime.run(None, lambda: path, feeds, optimization or settings.optimization, False)[0]
            except ProviderError as error:
                return RunResult(failure=error.failure)
        return RunResult(dict(zip(graph.outputs, outputs, strict=True)))

    def run_on_cpu(self, graph: Graph, feeds: Mapping[str, Value]) -> RunResult:
        """Node by node: as one model, onnxruntime's CPU provider carries float32 between float16 nodes."""
        return self._by_node(graph, feeds, self.reference, ())

    def record(self, graph: Graph, feeds: Mapping[str, Value]) -> RunRecord:
        """Every tensor of a run on the CPU."""
        run, record = self.recording(graph, feeds)
        for _ in run:
            pass
        return record

    def recording(self, graph: Graph, feeds: Mapping[str, Value]) -> tuple[Executor, RunRecord]:
        """A run on the CPU that has yet to start, and the record that it fills."""
        record = RunRecord(graph, "cpu", self.reference.device, budget=self._budget, probed=self._probed)
        record.tensors = record.new_store()
        return Executor(graph, plan_nodes(graph, ()), self.reference, self.reference, feeds, record), record

    def _by_node(
        self, graph: Graph, feeds: Mapping[str, Value], provider: Provider, on_cpu: Collection[str]
    ) -> RunResult:
        run = Executor(graph, plan_nodes(graph, on_cpu), provider, self.reference, feeds)
        run.sanitize, is_flagged = self.settings.sanitize, False
        for step in run:
            if step.failed:
                return RunResult(failure=step.failure or step.cpu_failure)
            is_flagged |= bool(step.kernel_log.faults)
        return RunResult({name: run.take(name) for name in graph.outputs}, is_flagged=is_flagged)


def unrepeatable(record: RunRecord) -> str:
    """Why no other run's outputs can be held against those of this CPU run; empty if they can."""
    for step in record.steps:
        node = step.node
        if step.failed:
            return f"the CPU cannot compute {node.name!r}"
        if step.reached and not node.exit and is_random(node, [record.value(name) for name in node.inputs]):
            return f"{node.name!r} is random, so no two runs give the same outputs"
    return ""
