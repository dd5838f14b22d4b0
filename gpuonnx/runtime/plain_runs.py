"""A Session's runs that judge nothing: `run` and `trace`."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

from gpuonnx.errors import DeviceLost, NodeError, ProviderError, SpillError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.values import Value
from gpuonnx.providers.cpu.provider import CpuProvider
from gpuonnx.providers.ort.provider import OrtProvider
from gpuonnx.providers.wgpu.builtin_kernels import KernelRegistry
from gpuonnx.providers.wgpu.replay import Reruns
from gpuonnx.results.diff import Diff
from gpuonnx.results.trace import Trace
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.messages import node_error
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.provider.base import Provider
from gpuonnx.runtime.record import NodeRecord, RunRecord, require_visited
from gpuonnx.text import count

Feeds = Mapping[str, Value]


class PlainRuns:
    """Each goes the quickest way: from a tape, as ONNX Runtime's untouched model, or node by node."""

    def __init__(
        self,
        graph: Graph,
        tasks: Sequence[PlannedNode],
        provider: Provider,
        cpu: CpuProvider,
        kernels: KernelRegistry,
        progress: Callable[..., Iterator[NodeRecord]],
    ) -> None:
        self._graph, self._tasks, self._provider, self._cpu = graph, tasks, provider, cpu
        self._kernels, self._progress = kernels, progress
        self._reruns = Reruns(provider)
        self._announced: set[str] = set()

    def outputs(self, names: Sequence[str], feeds: Feeds, diff: Callable[[Feeds], Diff]) -> list[Value]:
        is_untouched = set(names) <= set(self._graph.outputs) and not any(task.pinned for task in self._tasks)
        if isinstance(self._provider, OrtProvider) and is_untouched:
            return self.untouched(self._provider, names, feeds, diff)
        return self._reruns.outputs(names, feeds) or self._by_node(names, feeds)

    def untouched(
        self, ort: OrtProvider, names: Sequence[str], feeds: Feeds, diff: Callable[[Feeds], Diff]
    ) -> list[Value]:
        """What the user's own program gets. onnxruntime's errors may name no node or an innocent one; `diff` tells."""
        try:
            outputs = dict(zip(self._graph.outputs, ort.run_original(feeds), strict=True))
        except ProviderError as error:
            if error.failure.while_loading and ort.cpu_rejection():  # as for too new an opset
                results = self._by_node(names, feeds)
                warnings.warn(f"The model was run node by node, since as a whole {error}", stacklevel=4)
                return results
            culprits = [finding for finding in diff(feeds).culprits if finding.verdict in ("mismatch", "error")]
            if not culprits:
                raise
            first = next((finding for finding in culprits if finding.verdict == "error"), culprits[0])
            raise NodeError(first.message, first.node, first.op_type) from error
        if ort.placement == "gpu":
            by_design = {task.node.name for task in self._tasks if task.on_host}
            self._announce({name: "onnxruntime places it there" for name in ort.on_cpu if name not in by_design})
        return [outputs[name] for name in names]

    def trace(self, run: Executor, record: RunRecord, until: str | None) -> None:
        """Fill the record, up to and including the node or tensor `until`."""
        if until is None and self._reruns.fill(record, run.feeds):
            return
        if until is not None:
            self._graph.require_name(until)
        last = until if until is None or self._graph.is_inner(until) else self._graph.find_node(until).name
        try:
            for step in self._progress(self._reruns.taping(run), label="trace"):
                if problem := record.budget.problem():
                    kept = f"The error's `partial` is the trace of the first {count(len(record.steps), 'node')}."
                    raise SpillError(f"{problem} {kept}", Trace(record))
                if last == step.node.name or (last == until and until in step.node.outputs):
                    return
        except DeviceLost as error:
            error.partial = Trace(record)
            raise
        require_visited([record], [] if until is None else [until])

    def _by_node(self, names: Sequence[str], feeds: Feeds) -> list[Value]:
        run = Executor(self._graph, self._tasks, self._provider, self._cpu, feeds)
        run.kept.update(names)
        fallbacks = {}
        for step in self._progress(self._reruns.taping(run, names), label="run"):
            if step.failed:
                run.close()
                raise node_error(step)
            if step.declined and not self._kernels.is_cpu_only(step.node):
                fallbacks[step.node.name] = step.reason
        self._announce(fallbacks)
        return [run.take(name) for name in names]

    def _announce(self, fallbacks: Mapping[str, str]) -> None:
        """`run` returns bare arrays, so a fallback that the user did not ask for is told once, as a warning."""
        if new := [name for name in fallbacks if name not in self._announced]:
            self._announced.update(new)
            first = f"{new[0]!r}: {fallbacks[new[0]]}"
            warnings.warn(f"{count(len(new), 'node')} fell back to the CPU, first {first}.", stacklevel=5)
