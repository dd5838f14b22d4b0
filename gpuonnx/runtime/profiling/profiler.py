"""Measures plain runs of the node-by-node loop."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter

from gpuonnx.graph.graph import Graph
from gpuonnx.graph.values import Value, describe
from gpuonnx.providers.wgpu.device.pool import PoolEvent
from gpuonnx.providers.wgpu.device.timing import MeteredStream, Span
from gpuonnx.providers.wgpu.provider import WgpuProvider
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.messages import node_error
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.profiling.data import UNKNOWN, Allocation, Eviction, Measurement, NodeRun, TimedPass, Transfer
from gpuonnx.runtime.provider.base import Provider
from gpuonnx.runtime.record import NodeRecord
from gpuonnx.text import listing

Progress = Callable[[Iterable[NodeRecord]], Iterator[NodeRecord]]


class _NamingRun(Executor):
    """Tells the meter which tensor a download is for."""

    meter: MeteredStream | None = None

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        if self.meter:
            self.meter.reading = name
        yield
        if self.meter:
            self.meter.reading = ""

    def value(self, name: str) -> Value:
        with self._reading(name):
            return super().value(name)

    def take(self, name: str) -> Value:
        with self._reading(name):
            return super().take(name)


class Profiler:
    def __init__(
        self, graph: Graph, tasks: Sequence[PlannedNode], provider: Provider, cpu: Provider, progress: Progress
    ) -> None:
        self._graph, self._tasks, self._provider, self._cpu, self._progress = graph, tasks, provider, cpu, progress

    def series(self, series: Sequence[Mapping[str, Value]]) -> list[Measurement]:
        """A first run compiles the shaders and uploads the weights. The others start from an empty pool."""
        first = self._measured(series[0])
        if isinstance(self._provider, WgpuProvider):
            self._provider.stream.pool.trim()
        results = [self._measured(feeds) for feeds in series]
        compiled = {node.name: node.compile for node in first.nodes}
        for node in results[0].nodes:
            node.compile += compiled.get(node.name, 0)
        return results

    def _measured(self, feeds: Mapping[str, Value]) -> Measurement:
        provider = self._provider
        inputs = {name: describe(value) for name, value in feeds.items()}
        result = Measurement(provider.name, provider.device, inputs, tuple(self._graph.outputs))
        if not isinstance(provider, WgpuProvider):
            self._run(feeds, result, None)
            return result
        plain, pool = provider.stream, provider.stream.pool
        meter, log, held = MeteredStream(plain), pool.events, pool.held()
        result.has_gpu_time, result.has_pool_log = bool(meter.period), True
        result.idle_before, result.idle_limit = pool.idle_bytes, pool.idle_limit
        result.notes.append(
            "Nodes are timed one at a time. A run that repeats recorded commands spends less on the CPU."
        )
        if not meter.period:
            result.notes.append("This adapter has no timestamp queries, so no GPU time is shown.")
        provider.stream, pool.events = meter, deque()
        try:
            ends = self._run(feeds, result, meter)
            result.allocations, result.evictions = _stays(held, list(pool.events), ends)
        finally:
            log.extend(pool.events)
            pool.events = log
            if provider.stream is meter:  # after a lost device it has a new one
                provider.stream = plain
        if raw := [node.name for node in result.nodes if any(timed.work.shader is None for timed in node.passes)]:
            result.notes.append(f"Raw wgpu commands have no timestamps, so the GPU time of {listing(raw)} is unknown.")
        return result

    def _run(self, feeds: Mapping[str, Value], result: Measurement, meter: MeteredStream | None) -> list[int]:
        """Returns the length of the pool's log after each node, and after the outputs are read."""
        run = _NamingRun(self._graph, self._tasks, self._provider, self._cpu, feeds)
        run.meter = meter
        ends = []

        def finished() -> list[Span]:
            if meter is None:
                return []
            meter.settle()
            ends.append(len(meter.pool.events))
            spans = [replace(span, start=span.start - origin) for span in meter.spans]
            meter.spans.clear()
            for span in spans:
                if span.what == "upload" or span.what == "download":
                    facts = span.tensor, span.what, span.nbytes, span.start, span.seconds
                    result.transfers.append(Transfer(len(result.nodes), *facts))
            return spans

        origin = start = perf_counter()
        for step in self._progress(run):
            if step.failed:
                run.close()
                raise node_error(step)
            spans = finished()
            node = _node_run(step, spans, start - origin, perf_counter() - origin)
            node.result = next((describe(run.outline(name)) for name in step.node.outputs[:1] if name), "")
            result.nodes.append(node)
            start = perf_counter()
        for name in self._graph.outputs:
            run.take(name)
        finished()
        return ends


def _node_run(step: NodeRecord, spans: Sequence[Span], start: float, end: float) -> NodeRun:
    node, kernel_log = step.node, step.kernel_log
    reads = node.inputs[: len(node.outputs)] if node.exit else node.reads
    run = NodeRun(node.name, node.op_type, step.placement, step.reason, reads, node.outputs, start=start, end=end)
    dispatches = (span for span in spans if span.what == "pass")
    for work in kernel_log.passes:
        span = Span("pass", start, UNKNOWN) if work.shader is None else next(dispatches)  # raw commands have no stamps
        run.passes.append(TimedPass(work, span.start, span.seconds))
    run.is_exit, run.scratch = node.exit is not None, kernel_log.scratch
    run.gpu = sum((timed.seconds for timed in run.passes), 0.0)
    run.compile = sum((span.seconds for span in spans if span.what == "compile"), 0.0)
    run.cpu = end - start - sum(span.seconds for span in spans if span.what != "pass")
    return run


def _stays(
    held: Sequence[PoolEvent], events: Sequence[PoolEvent], ends: Sequence[int]
) -> tuple[list[Allocation], list[Eviction]]:
    """`held` was on loan before the run. The loop frees a node's last uses just before the next node begins."""
    last = len(ends) - 1
    found: list[Allocation] = []
    evictions = []
    lent: dict[int, int] = {}
    groups = [events[start:end] for start, end in zip([0, *ends[:-1]], [*ends[:-1], len(events)], strict=True)]
    groups[0] = [*(replace(event, action="create") for event in held), *groups[0]]
    tick = 0
    for position, group in enumerate(groups):
        has_begun = position == 0
        for event in group:
            now = position if has_begun else position - 1
            if event.action in ("create", "reuse"):
                has_begun, lent[event.buffer] = True, len(found)
                what = event.buffer, event.purpose.tensor, event.purpose.kind, event.requested, event.reserved
                found.append(Allocation(*what, position, last, tick, None, event.action == "reuse"))
            elif (at := lent.pop(event.buffer, None)) is not None:
                found[at] = replace(found[at], death=now, returned=tick, pooled=event.action == "release")
            else:
                evictions.append(Eviction(tick, now, event.reserved))
            tick += 1
    return found, evictions
