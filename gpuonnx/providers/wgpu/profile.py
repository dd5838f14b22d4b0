"""Adds GPU times, copies and the buffer pool's log to a node-by-node profile."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import cast

from gpuonnx.graph.values import Value
from gpuonnx.providers.wgpu.device.pool import PoolEvent
from gpuonnx.providers.wgpu.device.timing import MeteredStream, Span
from gpuonnx.providers.wgpu.replay import StreamOwner
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.profiling.data import UNKNOWN, Allocation, Eviction, Measurement, NodeRun, TimedPass, Transfer
from gpuonnx.runtime.profiling.profiler import Profiler
from gpuonnx.runtime.provider.abilities import Feeds
from gpuonnx.runtime.record import NodeRecord
from gpuonnx.text import listing


class _MeteredExecutor(Executor):
    """Labels each of the meter's downloads with its tensor's name."""

    meter: MeteredStream

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        self.meter.reading = name
        yield
        self.meter.reading = ""

    def value(self, name: str) -> Value:
        with self._reading(name):
            return super().value(name)

    def take(self, name: str) -> Value:
        with self._reading(name):
            return super().take(name)


class WgpuProfiler(Profiler):
    def _run(self, feeds: Feeds, result: Measurement) -> None:
        provider = cast(StreamOwner, self._provider)
        plain, pool = provider.stream, provider.stream.pool
        executor = _MeteredExecutor(self._graph, self._plan, self._provider, self._cpu, feeds)
        executor.meter = self._meter = meter = MeteredStream(plain)
        self._log_lengths: list[int] = []  # of the pool's log after each node, and after the outputs are read
        log, held = pool.events, pool.held()
        result.has_gpu_time, result.has_pool_log, result.allocator = bool(meter.period), True, "wgpu"
        result.idle_before, result.idle_limit = pool.idle_bytes, pool.idle_limit
        result.notes.append(
            "Nodes are timed one at a time. A run that repeats recorded commands spends less on the CPU."
        )
        if not meter.period:
            result.notes.append("This adapter has no timestamp queries, so no GPU time is shown.")
        provider.stream, pool.events = meter, deque()
        try:
            self._time(executor, result)
            self._collect(result)
            executor.close()  # so that the log shows the outputs' buffers going back
            result.allocations, result.evictions = _allocations(held, list(pool.events), self._log_lengths)
        finally:
            pool.events = log
            if provider.stream is meter:  # after a lost device it has a new one
                provider.stream = plain
        if raw := [node.name for node in result.nodes if any(timed.work.shader is None for timed in node.passes)]:
            result.notes.append(f"Raw wgpu commands have no timestamps, so the GPU time of {listing(raw)} is unknown.")

    def _collect(self, result: Measurement) -> list[Span]:
        """Wait for the GPU, record the copies since the last call, and return all spans since then."""
        meter = self._meter
        meter.settle()
        self._log_lengths.append(len(meter.pool.events))
        spans = [replace(span, start=span.start - self._origin) for span in meter.spans]
        meter.spans.clear()
        for span in spans:
            if span.what == "upload" or span.what == "download":
                facts = span.tensor, span.what, span.nbytes, span.start, span.seconds
                result.transfers.append(Transfer(len(result.nodes), *facts))
        return spans

    def _finish(self, run: NodeRun, step: NodeRecord, result: Measurement) -> None:
        spans = self._collect(result)
        run.end = perf_counter() - self._origin
        dispatches = (span for span in spans if span.what == "pass")
        for work in step.kernel_log.passes:  # raw commands have no timestamps
            span = Span("pass", run.start, UNKNOWN) if work.shader is None else next(dispatches)
            run.passes.append(TimedPass(work, span.start, span.seconds))
        run.gpu = sum((timed.seconds for timed in run.passes), 0.0)
        run.compile = sum((span.seconds for span in spans if span.what == "compile"), 0.0)
        run.cpu = run.end - run.start - sum(span.seconds for span in spans if span.what != "pass")


def _allocations(
    held: Sequence[PoolEvent], events: Sequence[PoolEvent], ends: Sequence[int]
) -> tuple[list[Allocation], list[Eviction]]:
    """Turn the pool's log into lifetimes. `held` was in use before the run, and `ends` splits the log by node.

    The executor frees a node's last uses just before the next node begins.
    """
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
