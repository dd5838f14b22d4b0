"""Reopens a recorded run's provider and CPU reference, to run other models on them."""

import tempfile
from collections.abc import Collection, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.errors import Failure, InputError, ProviderError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.save import editable, write_model
from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import Value
from gpuonnx.providers.registry import find_provider, open_provider, open_reference
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.lock import SessionLock
from gpuonnx.runtime.plan import plan_nodes
from gpuonnx.runtime.provider.abilities import Feeds, RunsWholeModels, WritesScripts
from gpuonnx.runtime.provider.base import Provider, ProviderOptions
from gpuonnx.runtime.provider.kernel import KernelRegistry
from gpuonnx.runtime.provider.templating import checked_settings
from gpuonnx.runtime.record import RunRecord


@dataclass(frozen=True)
class Settings:
    """The part of a run's saved settings that is the same for every provider."""

    optimization: Literal["none", "basic", "extended", "all"] = "all"
    timeout: float | None = None
    on_cpu: list[str] = field(default_factory=list)
    rtol: float | None = None
    atol: float | None = None
    sanitize: bool = False
    kernels: list[str] = field(default_factory=list)  # the op types that had a kernel of the user's
    model: str = ""  # its path as the user gave it, if they gave one
    adapter: int | str | None = None

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol)


@dataclass(frozen=True)
class RunResult:
    """A model's outputs, or why there are none."""

    outputs: Mapping[str, Value] = field(default_factory=dict)
    failure: Failure | None = None
    is_flagged: bool = False  # by the sanitizer


class Rerunner:
    """Opens a provider of its own, so a result need not keep its Session alive."""

    def __init__(self, record: RunRecord) -> None:
        if not record.settings:
            raise InputError("This result does not say how its provider was set up, so it cannot be run again.")
        self.settings = checked_settings(record.settings, Settings)
        self._budget, self._probed = record.budget, record.probed
        provider = find_provider(record.provider)
        self.scripts = provider if issubclass(provider, WritesScripts) else None
        self.runs_whole_models = issubclass(provider, RunsWholeModels)
        # Only scripts of the provider's own can set them.
        self.switches = (
            provider.switches(record.settings) if issubclass(provider, RunsWholeModels) and self.scripts else []
        )
        self.session_arguments = provider.session_arguments(record.settings)
        # A file from someone else must not choose the libraries that this process loads.
        self.may_run = record.kernels is not None or not provider.may_load_code(record.settings)
        kernels = KernelRegistry(record.kernels or ())
        self._options = ProviderOptions(record.provider, kernels=kernels, **self.session_arguments)
        self.reference = open_reference(kernels, self._options.custom_op_libraries if self.may_run else ())
        self._kept: RunsWholeModels | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._kept:
            self._kept.close()

    def run(self, graph: Graph, feeds: Feeds, optimization: str = "", on_cpu: Collection[str] = ()) -> RunResult:
        """Run as `Session.run` would: as a whole model if the provider can and `on_cpu` is empty, else by node."""
        (result,) = self.run_each(graph, [feeds], optimization, on_cpu)
        return result

    def run_each(
        self, graph: Graph, samples: Iterable[Feeds], optimization: str = "", on_cpu: Collection[str] = ()
    ) -> Generator[RunResult, None, None]:
        """As `run`, for each sample in turn. The weights are uploaded or written once."""
        with SessionLock():
            provider = self._kept or open_provider(self._options)
            if not isinstance(provider, RunsWholeModels) or on_cpu:
                with closing(provider):  # it may keep the weights by name, so each model gets a new one
                    yield from (self._by_node(graph, feeds, provider, on_cpu) for feeds in samples)
                return
        self._kept = provider
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = str(write_model(editable(graph), Path(folder, "model.onnx")))
            for feeds in samples:
                try:
                    outputs = provider.run_model(path, feeds, optimization or self.settings.optimization, {})
                except ProviderError as error:
                    yield RunResult(failure=error.failure)
                else:
                    yield RunResult(dict(zip(graph.outputs, outputs, strict=True)))

    @cached_property
    def can_keep_on_cpu(self) -> bool:
        if not self.scripts:
            return True
        with SessionLock(), closing(open_provider(self._options)) as provider:
            return not isinstance(provider, RunsWholeModels) or provider.can_keep_on_cpu()

    def run_on_cpu(self, graph: Graph, feeds: Mapping[str, Value]) -> RunResult:
        """Run node by node. In a whole model, onnxruntime's CPU provider keeps float32 between float16 nodes."""
        return self._by_node(graph, feeds, self.reference, ())

    def record(self, graph: Graph, feeds: Mapping[str, Value]) -> RunRecord:
        """Every tensor of a run on the CPU."""
        executor, record = self.start_on_cpu(graph, feeds)
        for _ in executor:
            pass
        return record

    def start_on_cpu(self, graph: Graph, feeds: Mapping[str, Value]) -> tuple[Executor, RunRecord]:
        """An executor on the CPU that has not run yet, and the record that it fills."""
        record = RunRecord(graph, "cpu", self.reference.device, budget=self._budget, probed=self._probed)
        record.tensors = record.new_store()
        return Executor(graph, plan_nodes(graph, ()), self.reference, self.reference, feeds, record), record

    def _by_node(self, graph: Graph, feeds: Feeds, provider: Provider, on_cpu: Collection[str]) -> RunResult:
        executor = Executor(graph, plan_nodes(graph, on_cpu), provider, self.reference, feeds)
        executor.sanitize, is_flagged = self.settings.sanitize, False
        for step in executor:
            if step.failed:
                return RunResult(failure=step.failure or step.cpu_failure)
            is_flagged |= bool(step.kernel_log.faults)
        return RunResult({name: executor.take(name) for name in graph.outputs}, is_flagged=is_flagged)


def unrepeatable(record: RunRecord) -> str:
    """Why no other run's outputs can be compared with those of this CPU run; empty if they can."""
    for step in record.steps:
        node = step.node
        if step.failed:
            return f"the CPU cannot compute {node.name!r}"
        if step.reached and not node.exit and is_random(node, [record.value(name) for name in node.inputs]):
            return f"{node.name!r} is random, so no two runs give the same outputs"
    return ""
