"""Whether a float32 model survives float16, and the fewest nodes that must stay in float32 if it does not."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gpuonnx.analysis.diff.branches import Branch
from gpuonnx.analysis.minimize import minimize
from gpuonnx.analysis.outputs.metrics import AccuracyGoal, Metric, Outputs, accuracy_goal
from gpuonnx.errors import InputError
from gpuonnx.fixes.float16.baseline import Baseline, SampleKey
from gpuonnx.fixes.float16.convert import Converter
from gpuonnx.fixes.float16.error import DEFAULT_TOLERANCE, outputs_error
from gpuonnx.fixes.float16.inline import inlined
from gpuonnx.fixes.float16.ranges import Range
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.graph.graph import Graph, is_implicit
from gpuonnx.graph.io.save import editable, graph_of
from gpuonnx.graph.node import Node
from gpuonnx.runtime.provider.abilities import Feeds
from gpuonnx.text import listing

_MAX_CPU_TRIALS, _MAX_PROVIDER_TRIALS = 200, 40
_MASK = 1e30


@dataclass(frozen=True)
class Criteria:
    """What a conversion must meet: a tolerance, a goal for a metric, or both."""

    tolerance: float | None
    goal: AccuracyGoal | None


def criteria(tolerance: float | None, metric: Metric | None, at_least: float | None) -> Criteria:
    """The criteria for a caller's arguments. Raises InputError."""
    is_number = isinstance(tolerance, int | float | np.number) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 < tolerance < math.inf):
        raise InputError(f"tolerance is {tolerance!r}, but must be a number above 0.")
    if metric is not None:
        return Criteria(None if tolerance is None else float(tolerance), accuracy_goal(metric, at_least))
    if at_least is not None:
        raise InputError("at_least is the score that a metric must reach, and no metric was given.")
    return Criteria(float(tolerance or DEFAULT_TOLERANCE), None)


@dataclass(frozen=True)
class Fp16Run:
    """A conversion's results on the CPU or on the provider."""

    errors: Mapping[SampleKey, float]  # infinite for a failure, NaN if the outputs cannot be compared
    score: float = math.nan
    failure: str = ""

    @property
    def error(self) -> float:
        return max(self.errors.values())


@dataclass(frozen=True)
class Fp16Trial:
    on_cpu: Fp16Run
    on_provider: Fp16Run

    @property
    def failure(self) -> str:
        return self.on_provider.failure or self.on_cpu.failure

    @property
    def error(self) -> float:
        return math.inf if self.failure else max(self.on_cpu.error, self.on_provider.error)

    @property
    def score(self) -> float:
        return float(np.minimum(self.on_cpu.score, self.on_provider.score))

    @property
    def errors(self) -> dict[SampleKey, float]:
        """The larger of each sample's two. The samples after a failure were not run."""
        runs = self.on_cpu.errors, self.on_provider.errors
        return {name: max(run[name] for run in runs if name in run) for name in {**runs[0], **runs[1]}}

    @property
    def worst(self) -> SampleKey:
        return max(self.errors, key=self.errors.__getitem__)


@dataclass(frozen=True)
class MixedPrecisionResult:
    ranges: list[Range]
    criteria: Criteria
    samples: list[SampleKey]
    converted: list[str]  # the nodes that can be converted
    unconverted: list[str]
    unvisited: list[Branch]
    all_float16: Fp16Trial
    keep: list[str] | None  # None if no set was found
    mixed: Fp16Trial  # with `keep` in float32, or every node if no set was found
    is_minimal: bool
    incomparable: str  # why the outputs cannot be compared
    model: ir.Model | None


class _Stopped(Exception):
    """A sample failed, so the others need not run."""


class MixedPrecisionSearch:
    """Nodes in a body go by their path, in which every iteration is 0."""

    def __init__(
        self,
        graph: Graph,
        samples: Mapping[SampleKey, Feeds],
        are_generated: bool,
        rerunner: Rerunner,
        wanted: Criteria,
    ) -> None:
        self._rerunner, self._criteria = rerunner, wanted
        self._original, self._graph = graph, inlined(graph)
        self._baseline = baseline = Baseline(self._graph, samples, rerunner, are_generated)
        first, *others = baseline.records.values()
        self._converter = converter = Converter(first, rerunner.reference, np.float32, np.float16)
        converter.include_bodies(others)
        self._ran: dict[str, Node] = {}
        for record in baseline.records.values():
            for step in record.steps:
                # Shape arithmetic stays: float16 holds integers exactly only up to 2,048.
                if not (step.placement == "host" or step.node.exit or is_implicit(step.node.name)):
                    self._ran.setdefault(self._graph.model_path(step.node.name), step.node)
        floating = [path for path, node in self._ran.items() if converter.touches(node)]
        self._nodes = [path for path in floating if converter.can_convert(self._ran[path])]
        self._unconverted = [path for path in floating if not converter.can_convert(self._ran[path])]
        if not floating:
            raise InputError("No node of the model computes in float32. For a float16 model, use diff().workaround().")
        if not self._nodes:
            raise InputError(f"None of the model's float32 nodes can be converted: {listing(self._unconverted)}.")
        self._order = list(baseline.feeds)
        self._passed: dict[tuple[bool, frozenset[str]], bool] = {}
        self._runs: dict[tuple[bool, frozenset[str]], Fp16Run] = {}
        self._all_float16 = self._trial([])
        errors = self._all_float16.errors
        self._order.sort(key=lambda name: -errors.get(name, 0))  # most trials then end at their first sample

    def model(self, keep: Collection[str]) -> ir.Model:
        return self._converter.convert(editable(self._graph), set(self._nodes).difference(keep))

    @property
    def telling_samples(self) -> dict[SampleKey, Feeds]:
        """The sample that float16 harms most, and those that it takes to run every branch."""
        baseline = self._baseline
        covering = baseline.records if len(baseline.records) > 1 else ()
        return {name: baseline.feeds[name] for name in [self._all_float16.worst, *covering]}

    @property
    def on_cpu(self) -> list[str]:
        """The Session's `on_cpu`, with each inlined node by its new name."""
        given, nodes = self._rerunner.settings.on_cpu, list(self._graph.all_nodes())
        if self._graph is self._original:
            return given
        known = {name for node in nodes for name in (node.name, node.op_type)}
        paths = [
            path
            for path, node in self._original.nodes_by_path.items()
            if node.name in given or node.op_type in given or path in given
        ]
        moved = [node.name for node in nodes if any(f"{node.name}/".startswith(f"{path}/") for path in paths)]
        return [*(name for name in given if name in known or self._graph.is_inner(name)), *moved]

    def run(self, culprits: Collection[str]) -> MixedPrecisionResult:
        """`culprits` are the nodes that a diff blames in the all-float16 model."""
        baseline, all_float16 = self._baseline, self._all_float16
        blamed = set(map(self._graph.model_path, culprits))
        keep, is_minimal = (None, False) if baseline.incomparable else self._search(blamed)
        return MixedPrecisionResult(
            baseline.ranges,
            self._criteria,
            list(baseline.feeds),
            self._nodes,
            self._unconverted,
            baseline.unvisited,
            all_float16,
            keep,
            all_float16 if baseline.incomparable else self._trial(self._nodes if keep is None else keep),
            is_minimal,
            baseline.incomparable,
            None if keep is None else self.model(keep),
        )

    def _search(self, culprits: set[str]) -> tuple[list[str] | None, bool]:
        """Search on the CPU first, which is fast and holds for any provider. Then add what this provider needs."""
        unfit = [each for each in self._baseline.ranges if each.status != "fits"]
        suspects = culprits | self._touching(unfit)
        # Masks and tiny constants are the most common misfits, and seldom do harm.
        likely = self._touching([each for each in unfit if each.too_large and each.largest < _MASK])
        keep, is_minimal = self._fewest([set(), likely, suspects], self._passes_on_cpu, _MAX_CPU_TRIALS)
        if keep is None or self._passes(keep):
            return keep, is_minimal
        return self._fewest([{*keep, *culprits}, {*keep, *suspects}], self._passes, _MAX_PROVIDER_TRIALS)

    def _touching(self, tensors: Sequence[Range]) -> set[str]:
        names, path_of = {each.tensor for each in tensors}, self._graph.model_path
        return {path for path, node in self._ran.items() if names.intersection(map(path_of, node.reads + node.outputs))}

    def _fewest(
        self, starts: Sequence[set[str]], passes: Callable[[Sequence[str]], bool], max_trials: int
    ) -> tuple[list[str] | None, bool]:
        ordered = ([name for name in self._nodes if name in start] for start in [*starts, set(self._nodes)])
        start = next(filter(passes, ordered), None)
        return (None, False) if start is None else minimize(start, passes, max_trials)

    def _passes_on_cpu(self, keep: Sequence[str]) -> bool:
        return self._meets_criteria(keep, on_provider=False)

    def _passes(self, keep: Sequence[str]) -> bool:
        return self._passes_on_cpu(keep) and self._meets_criteria(keep, on_provider=True)

    def _meets_criteria(self, keep: Sequence[str], on_provider: bool) -> bool:
        key, tolerance, goal = (on_provider, frozenset(keep)), self._criteria.tolerance or math.inf, self._criteria.goal
        if key not in self._passed:
            run = self._run(keep, on_provider, tolerance)
            self._passed[key] = not run.failure and run.error <= tolerance and (not goal or goal.is_met(run.score))
        return self._passed[key]

    def _trial(self, keep: Sequence[str]) -> Fp16Trial:
        return Fp16Trial(self._run(keep, on_provider=False), self._run(keep, on_provider=True))

    def _run(self, keep: Sequence[str], on_provider: bool, stop_above: float = math.inf) -> Fp16Run:
        """Run the samples, until one fails or has an error above `stop_above`."""
        key, baseline, goal = (on_provider, frozenset(keep)), self._baseline, self._criteria.goal
        if key in self._runs:
            return self._runs[key]
        graph, rerunner = graph_of(self.model(keep)), self._rerunner
        feeds = [baseline.feeds[name] for name in self._order]
        if on_provider:
            outcomes = rerunner.run_each(graph, feeds, on_cpu=() if rerunner.runs_whole_models else self.on_cpu)
        else:
            outcomes = (rerunner.run_on_cpu(graph, each) for each in feeds)
        errors: dict[SampleKey, float] = {}
        score, failure = math.nan, ""

        def pairs() -> Iterator[tuple[Outputs, Outputs]]:
            nonlocal failure
            for name, outcome in zip(self._order, outcomes, strict=True):
                if outcome.failure:
                    errors[name], failure = math.inf, str(outcome.failure)
                    raise _Stopped
                expected = baseline.outputs[name]
                errors[name] = math.nan if baseline.incomparable else outputs_error(outcome.outputs, expected)
                if errors[name] > stop_above:
                    raise _Stopped
                yield outcome.outputs, expected

        with closing(outcomes), suppress(_Stopped):
            if goal and not baseline.incomparable:
                score = goal.score(pairs())
            else:
                for _ in pairs():
                    pass
        run = Fp16Run(errors, score, failure)
        if failure or not run.error > stop_above:
            self._runs[key] = run
        return run
