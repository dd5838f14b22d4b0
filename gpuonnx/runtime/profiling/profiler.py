"""Profiles node-by-node runs with the host's clock. A provider that can measure more extends this."""

from collections.abc import Sequence
from time import perf_counter

from gpuonnx.graph.graph import Graph
from gpuonnx.graph.values import describe
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.messages import node_error
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.profiling.data import UNKNOWN, Measurement, NodeRun
from gpuonnx.runtime.provider.abilities import Feeds, Progress
from gpuonnx.runtime.provider.base import Provider
from gpuonnx.runtime.record import NodeRecord


class Profiler:
    def __init__(
        self, graph: Graph, plan: Sequence[PlannedNode], provider: Provider, cpu: Provider, progress: Progress
    ) -> None:
        self._graph, self._plan, self._provider, self._cpu, self._progress = graph, plan, provider, cpu, progress
        self._origin = 0.0  # when the current run began

    def series(self, series: Sequence[Feeds]) -> list[Measurement]:
        """A first run compiles the shaders and uploads the weights. The others start from an empty pool."""
        first = self._measure(series[0])
        self._provider.trim()
        results = [self._measure(feeds) for feeds in series]
        compiled = {node.name: node.compile for node in first.nodes}
        for node in results[0].nodes:
            node.compile += compiled.get(node.name, 0)
        return results

    def _measure(self, feeds: Feeds) -> Measurement:
        provider, inputs = self._provider, {name: describe(value) for name, value in feeds.items()}
        result = Measurement(provider.name, provider.device, inputs, tuple(self._graph.outputs))
        result.is_cpu_only = provider.placement == "cpu"
        self._run(feeds, result)
        return result

    def _run(self, feeds: Feeds, result: Measurement) -> None:
        self._time(Executor(self._graph, self._plan, self._provider, self._cpu, feeds), result)

    def _time(self, executor: Executor, result: Measurement) -> None:
        self._origin = start = perf_counter()
        for step in self._progress(executor):
            if step.failed:
                executor.close()
                raise node_error(step)
            node = step.node
            reads = node.inputs[: len(node.outputs)] if node.exit else node.reads
            run = NodeRun(node.name, node.op_type, step.placement, step.reason, reads, node.outputs)
            run.start, run.is_exit, run.scratch = start - self._origin, node.exit is not None, step.kernel_log.scratch
            self._finish(run, step, result)
            run.result = next((describe(executor.outline(name)) for name in node.outputs[:1] if name), "")
            result.nodes.append(run)
            start = perf_counter()
        for name in self._graph.outputs:
            executor.take(name)

    def _finish(self, run: NodeRun, step: NodeRecord, result: Measurement) -> None:
        """Fill in the node's end and times. The host's clock cannot separate GPU work from waiting."""
        run.end = perf_counter() - self._origin
        run.cpu, run.gpu = (UNKNOWN, UNKNOWN) if step.placement == "gpu" else (run.end - run.start, 0.0)
