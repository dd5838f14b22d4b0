"""Judges a finished run in a process that has no GPU. The provider's results are played back to an ordinary diff.

Only a run with no culprit is judged to the end, since all that follows a finding needs the provider itself.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from gpuonnx.analysis.diff.driver import DiffDriver, DiffOptions
from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.output_error import OutputError
from gpuonnx.analysis.numerics.precision.probing import Prober, Probes
from gpuonnx.errors import Failure, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value
from gpuonnx.runtime.provider.abilities import Feeds, KeptRuns, RunsWholeModels
from gpuonnx.runtime.provider.base import Handle, Provider, ProviderOptions
from gpuonnx.runtime.provider.kernel_log import KernelLog
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.runtime.run_setup import RunSetup


@dataclass(frozen=True)
class _WholeRuns:
    results: Sequence[list[Value] | Failure]
    how: str
    optimization: str
    on_cpu: Collection[str]


@dataclass(frozen=True)
class CapturedRun:
    """What a diff asks of the provider while it finds nothing, as data for another process."""

    provider: str
    feeds: Feeds
    results: Mapping[str, Value]  # of the nodes that the provider ran
    placements: Sequence[tuple[str, str]]  # of every node that was visited
    declined: Mapping[str, str]  # the reason for each node that the provider left to the CPU
    whole: _WholeRuns | None
    tolerance: Tolerance
    probes: Probes
    full_precision_switch: str


@dataclass(frozen=True)
class CleanVerdicts:
    """A diff's result without its nodes, which stay in their own process."""

    judgements: Sequence[dict[str, Any]]
    cpu_steps: Sequence[dict[str, Any]]
    cpu_tensors: Mapping[str, Value]  # without those that it shares with the provider's run, such as constants
    outputs: Sequence[OutputError]
    notes: Sequence[str]

    def applied(
        self, driver: DiffDriver, environment: dict[str, Any]
    ) -> tuple[RunRecord, RunRecord, list[NodeVerdict]]:
        """The record, the reference run and the verdicts of the driver whose run this was."""
        record, cpu_run = driver.record, driver.judge.cpu_run
        record.environment = environment
        record.notes += self.notes
        cpu_run.tensors.update({**record.tensors, **self.cpu_tensors})
        cpu_run.steps = [NodeRecord(s.node, **own) for s, own in zip(record.steps, self.cpu_steps, strict=True)]
        pairs = zip(record.steps, self.judgements, strict=True)
        return record, cpu_run, [NodeVerdict(step, evidence=step.originals, **own) for step, own in pairs]


def can_play_back(provider: Provider, options: DiffOptions, has_kept_runs: bool) -> bool:
    """A user's code and libraries exist only in this process."""
    is_plain = not (options.patch or options.sanitize or list(provider.options.kernels))
    has_all_runs = has_kept_runs or not isinstance(provider, RunsWholeModels)
    return is_plain and has_all_runs and not provider.options.custom_op_libraries


def capture(driver: DiffDriver, provider: Provider, prober: Prober, kept: KeptRuns | None) -> CapturedRun:
    """For a driver that has run ahead to the end."""
    record, whole = driver.record, None
    if isinstance(provider, RunsWholeModels):
        assert kept
        whole = _WholeRuns(kept.results, kept.how, provider.optimization, provider.on_cpu)
    made = (name for step in record.steps if step.placement == "gpu" for name in step.node.outputs if name)
    return CapturedRun(
        provider.name,
        record.feeds,
        {name: record.tensors[name] for name in made},
        _placements(record),
        {step.node.name: step.reason for step in record.steps if step.declined},
        whole,
        driver.options.tolerance,
        prober.knowledge,
        provider.full_precision_switch,
    )


def judge_captured(setup: RunSetup, run: CapturedRun) -> CleanVerdicts | None:
    """None unless the run is clean. The provider of `setup` is not used."""
    provider = _WholePlayback(run) if run.whole else _Playback(run)
    prober = Prober.resumed(run.probes, provider.unavailable, setup.reference)
    options = DiffOptions({}, run.tolerance, sanitize=False, capture=None)
    driver = DiffDriver(replace(setup, provider=provider), prober, options, run.feeds, None, "")
    judge, record = driver.judge, driver.record
    # Every finding has a cause, and so has a node that this process had no memory to check.
    if any(judge.judgements[-1].cause for _ in driver.steps):
        return None
    driver.conclude(is_finished=True)
    has_finding = judge.culprits or any(done.cause for done in judge.judgements)
    if has_finding or provider.was_needed or _placements(record) != run.placements:
        return None
    tensors = judge.cpu_run.tensors
    if tensors.keys() != record.tensors.keys():
        return None
    return CleanVerdicts(
        list(map(partial(_fields, but=("step", "evidence")), judge.judgements)),
        list(map(partial(_fields, but=("node", "kernel_log")), judge.cpu_run.steps)),
        {name: value for name, value in tensors.items() if value is not record.tensors[name]},
        driver.outputs,
        record.notes,
    )


def _placements(record: RunRecord) -> list[tuple[str, str]]:
    return [(step.node.name, step.placement) for step in record.steps]


def _fields(value: object, but: Collection[str]) -> dict[str, Any]:
    return {name: x for name, x in vars(value).items() if name not in but}


class _Playback(Provider):
    def __init__(self, run: CapturedRun) -> None:
        super().__init__(ProviderOptions(run.provider))
        self._run, self.full_precision_switch = run, run.full_precision_switch
        self.was_needed = False

    def execute(self, node: Node, inputs: Sequence[Handle], kernel_log: KernelLog) -> list[Handle]:
        if node.name in self._run.declined:
            raise Unsupported(self._run.declined[node.name])
        return [self._run.results[name] if name else None for name in node.outputs]

    def unavailable(self, *arguments: Any) -> NoReturn:
        """The flag is for callers that take any exception as the provider's failure."""
        self.was_needed = True
        raise NotImplementedError


class _WholePlayback(_Playback, RunsWholeModels):
    def __init__(self, run: CapturedRun) -> None:
        super().__init__(run)
        assert run.whole
        self._how, self._results = run.whole.how, list(run.whole.results)
        self.optimization, self.on_cpu = run.whole.optimization, run.whole.on_cpu

    def run_original(self, feeds: Feeds, optimization: str | None = None) -> list[Value]:
        result = self._results.pop(0) if self._results and not optimization else None
        return result if isinstance(result, list) else self.unavailable()

    def run_model(self, model: bytes | str, feeds: Feeds, optimization: str, weights: Feeds) -> list[Value]:
        self.unavailable()

    def describe_kept_run(self, feeds: Feeds) -> str:
        return self._how
