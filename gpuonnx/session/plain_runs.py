"""A Session's runs that judge nothing: `run`, `trace` and `profile`."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from gpuonnx.errors import DeviceLost, NodeError, ProviderError, SpillError
from gpuonnx.graph.values import Value
from gpuonnx.results.diff import Diff
from gpuonnx.results.trace import Trace
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.messages import node_error
from gpuonnx.runtime.profiling.data import Measurement
from gpuonnx.runtime.profiling.profiler import Profiler
from gpuonnx.runtime.provider.abilities import Feeds, Profiles, Replays, RunsWholeModels
from gpuonnx.runtime.record import Choice, NodeRecord, RunRecord, require_visited
from gpuonnx.runtime.run_setup import RunSetup
from gpuonnx.text import count


class PlainRuns:
    """Each takes the fastest way: the whole model on the provider, replay of a recording, or node by node."""

    def __init__(self, setup: RunSetup) -> None:
        self._setup, self._graph, self._provider = setup, setup.graph, setup.provider
        self._replayer = setup.provider if isinstance(setup.provider, Replays) else None
        self._announced: set[str] = set()

    def outputs(self, names: Sequence[str], feeds: Feeds, diff: Callable[[Feeds], Diff]) -> list[Value]:
        is_whole = set(names) <= set(self._graph.outputs) and not self._setup.on_cpu
        if isinstance(self._provider, RunsWholeModels) and is_whole:
            return self._whole(self._provider, names, feeds, diff)
        return (self._replayer and self._replayer.replay_outputs(names, feeds)) or self._by_node(names, feeds)

    def profile(self, series: Sequence[Feeds], diff: Callable[[Feeds], Diff]) -> list[Measurement]:
        measurements, graph = self._measure(series, diff), self._graph
        for run in (run for measurement in measurements for run in measurement.nodes):
            if node := graph.nodes_by_path.get(graph.model_path(run.name)):
                run.module = node.origin.module
        return measurements

    def _measure(self, series: Sequence[Feeds], diff: Callable[[Feeds], Diff]) -> list[Measurement]:
        setup, provider, progress = self._setup, self._provider, partial(self._setup.progress, label="profile")
        if not isinstance(provider, Profiles):
            return Profiler(self._graph, setup.plan, provider, setup.reference, progress).series(series)
        try:
            return provider.profile(self._graph, setup.plan, setup.reference, series, progress)
        except ProviderError:
            for feeds in series:  # a plain run's error names the node
                self.outputs([], feeds, diff)
            raise

    def _steps(self, executor: Executor, label: str, outputs: Sequence[str] = ()) -> Iterator[NodeRecord]:
        return self._setup.progress(self._replayer.recording(executor, outputs) if self._replayer else executor, label)

    def _whole(
        self, provider: RunsWholeModels, names: Sequence[str], feeds: Feeds, diff: Callable[[Feeds], Diff]
    ) -> list[Value]:
        """Run as the user's program does. A provider's error may name no node or the wrong one, so `diff` finds it."""
        try:
            outputs = dict(zip(self._graph.outputs, provider.run_original(feeds), strict=True))
        except ProviderError as error:
            if error.failure.while_loading and provider.cpu_rejection():  # as for too new an opset
                results = self._by_node(names, feeds)
                warnings.warn(f"The model was run node by node, since as a whole {error}", stacklevel=4)
                return results
            culprits = [finding for finding in diff(feeds).culprits if finding.verdict in ("mismatch", "error")]
            if not culprits:
                raise
            first = next((finding for finding in culprits if finding.verdict == "error"), culprits[0])
            raise NodeError(first.message, first.node, first.op_type) from error
        if provider.placement == "gpu":
            by_design = {planned.node.name for planned in self._setup.plan if planned.on_host}
            self._announce(
                {name: f"{provider.name} places it there" for name in provider.on_cpu if name not in by_design}
            )
        return [outputs[name] for name in names]

    def trace(self, feeds: Feeds, seed: int | None, capture: Choice, until: str | None) -> RunRecord:
        """Record a run, up to and including the node or tensor `until`."""
        executor, record = self._setup.start(feeds, seed, capture, is_diff=False)
        if until is None and self._replayer and self._replayer.replay_into(record, executor.feeds):
            return record
        if until is not None:
            self._graph.require_name(until)
        last = until if until is None or self._graph.is_inner(until) else self._graph.find_node(until).name
        try:
            for step in self._steps(executor, "trace"):
                if problem := record.budget.problem():
                    kept = f"The error's `partial` is the trace of the first {count(len(record.steps), 'node')}."
                    raise SpillError(f"{problem} {kept}", Trace(record))
                if last == step.node.name or (last == until and until in step.node.outputs):
                    return record
        except DeviceLost as error:
            error.partial = Trace(record)
            raise
        require_visited([record], [] if until is None else [until])
        return record

    def _by_node(self, names: Sequence[str], feeds: Feeds) -> list[Value]:
        executor = self._setup.executor(feeds)
        executor.kept.update(names)
        fallbacks = {}
        for step in self._steps(executor, "run", names):
            if step.failed:
                executor.close()
                raise node_error(step)
            if step.declined and not self._provider.options.kernels.is_cpu_only(step.node):
                fallbacks[step.node.name] = step.reason
        self._announce(fallbacks)
        return [executor.take(name) for name in names]

    def _announce(self, fallbacks: Mapping[str, str]) -> None:
        """`run` returns bare arrays, so a fallback that the user did not ask for is reported once, as a warning."""
        if new := [name for name in fallbacks if name not in self._announced]:
            self._announced.update(new)
            first = f"{new[0]!r}: {fallbacks[new[0]]}"
            warnings.warn(f"{count(len(new), 'node')} fell back to the CPU, first {first}.", stacklevel=5)
