"""Shrinks and anonymizes a case, and keeps each change only if the same fault stays."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpuonnx.errors import Failure
from gpuonnx.fixes.repro.anonymize import private_settings, randomized, renamed
from gpuonnx.fixes.repro.case import ReproCase
from gpuonnx.fixes.repro.oracle import Fault, Oracle, is_same_failure
from gpuonnx.fixes.repro.shrink import shrunk
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.graph.io.load import load_graph
from gpuonnx.graph.values import Value
from gpuonnx.runtime.record import RunRecord

_MAX_SHRINKING_RUNS = 100
# A reproducer that is barely past its bound would convince nobody.
_CLEAR_RATIO = 4


@dataclass(frozen=True)
class ReducedCase:
    case: ReproCase
    got: Mapping[str, Value] = field(default_factory=dict)  # the provider's results, where they are known
    notes: list[str] = field(default_factory=list)
    private: list[str] | None = None  # what still holds real data; None if nothing was swapped


def reduce_case(
    cases: Iterable[ReproCase], record: RunRecord, rerunner: Rerunner, shrink: bool, anonymize: bool
) -> ReducedCase | None:
    """The first case that shows the fault, reduced. None if no case shows it and `anonymize` is off."""
    candidates = [renamed(case) if anonymize else case for case in cases if not case.whole]
    trials = _CaseRunner(record, rerunner)
    case = next(filter(trials.persists, candidates), None)
    settings = private_settings(rerunner.session_arguments, record.graph)
    if case is None:
        # With no fault to preserve, any random values will do.
        case, private = randomized(candidates[0], lambda swapped: True)
        return ReducedCase(case, private=private + settings) if anonymize else None
    notes = []
    if shrink:
        before = case.size
        case = shrunk(case, lambda smaller: trials.runs <= _MAX_SHRINKING_RUNS and trials.persists(smaller))
        smaller = f"Its tensors were shrunk from {before:,} elements to {case.size:,}."
        notes.append(smaller if case.size < before else "No smaller tensors were found that show it.")
    if not anonymize:
        return ReducedCase(case, trials.got, notes)
    case, private = randomized(case, trials.persists)
    return ReducedCase(case, trials.got, notes, private + settings)


class _CaseRunner:
    def __init__(self, record: RunRecord, rerunner: Rerunner) -> None:
        self._record = record
        self._rerunner = rerunner
        self._first: Fault | None = None
        self._rejection: Failure | None = None  # the CPU's, of the first case
        self.runs = 0
        self.got: Mapping[str, Value] = {}  # for the latest case in which the fault persisted

    def persists(self, case: ReproCase) -> bool:
        """Whether the case shows the same fault as the first case that showed any."""
        rerunner, first = self._rerunner, self._first
        oracle = Oracle(case, self._record, rerunner.reference, rerunner.settings.tolerance)
        rejection = oracle.rejection
        if first and not is_same_failure(self._rejection, rejection):
            return False
        self.runs += 1
        outcome = rerunner.run(load_graph(case.model(oracle.results)), case.feeds, case.optimization)
        fault = oracle.fault(outcome)
        if not fault or (first and not _is_like(first, fault)):
            return False
        self._first, self._rejection, self.got = first or fault, rejection, outcome.outputs
        return True


def _is_like(first: Fault, fault: Fault) -> bool:
    is_clear = fault.bound_ratio >= min(first.bound_ratio, _CLEAR_RATIO)
    return fault.cause == first.cause and is_clear and is_same_failure(first.failure, fault.failure)
