"""Explains where a provider's decoding and the CPU's part: by a fault, a near tie, or drift in the cache."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gpuonnx.analysis.decoding.log import DecodeLog, StepLog, TokenChoice
from gpuonnx.analysis.diff.impact import FAIR_SHARE
from gpuonnx.analysis.diff.verdict import NodeVerdict

Reason = Literal["fault", "near tie", "unexplained", "random", "drift", "rounding"]
Culprits = Mapping[int, Sequence[NodeVerdict]]  # for each step that was a diff

_MAX_TIE = 0.5  # in logits: beyond this, the CPU finds its own token over 1.6 times as likely
_MIN_DRIFT = 3  # times the error of a single step
_MIN_NOTED_DRIFT = 1e-3
JUMP = 3  # times the largest error that a diff has accounted for
MIN_JUMP = 1e-5


@dataclass(frozen=True)
class Divergence:
    """The first token that the CPU would have chosen otherwise."""

    step: int
    row: int
    choice: TokenChoice
    reason: Reason
    rounding: float  # how far rounding moved two logits apart, in the healthy steps up to here
    fault_step: int | None  # the first step with a culprit that is large enough to matter


def first_divergence(log: DecodeLog, culprits: Culprits) -> Divergence | None:
    at = next((at for at, step in enumerate(log.steps) if step.differs), None)
    if at is None:
        return None
    step, so_far = log.steps[at], {number: found for number, found in culprits.items() if number <= at}
    differing = [(row, choice) for row, choice in enumerate(step.choices) if choice.token != choice.reference_token]
    row, choice = max(differing, key=lambda pair: pair[1].margin)
    healthy = [log.steps[n] for n, found in so_far.items() if all(done.impacts.get(log.logits) == 0 for done in found)]
    healthy = [each for each in healthy if not each.doubt]
    rounding, usual = _largest(each.step_shift for each in healthy), _largest(each.step_error for each in healthy)
    harmless = min(usual, FAIR_SHARE * step.error)
    fault = next((n for n, found in so_far.items() if any(not done.impact <= harmless for done in found)), None)
    reason: Reason
    if choice.margin <= min(rounding, _MAX_TIE) and math.isfinite(step.error) and not log.is_random:
        reason = "near tie"
    elif fault is not None:
        reason = "fault"
    elif not math.isfinite(step.error) or any(each.doubt for each in log.steps[: at + 1]):
        reason = "unexplained"
    elif log.is_random:
        reason = "random"
    else:
        reason = "drift" if choice.margin > rounding or step.error > _MIN_DRIFT * usual else "rounding"
    return Divergence(at, row, choice, reason, rounding, fault)


def drift(log: DecodeLog, culprits: Culprits) -> tuple[int, float] | None:
    """Before any culprit or doubt: the worst step, if it is well beyond the error of a single step; and that error."""
    if log.is_random:
        return None
    end = min((at for at, found in culprits.items() if found or log.steps[at].doubt), default=len(log.steps))
    usual = _largest(step.step_error for step in log.steps[:end])
    far = [at for at in range(end) if max(_MIN_DRIFT * usual, _MIN_NOTED_DRIFT) < log.steps[at].error < math.inf]
    return (max(far, key=lambda at: log.steps[at].error), usual) if far else None


class JumpDetector:
    """Chooses the steps of a quick decoding that get a diff."""

    def __init__(self) -> None:
        self._diffs, self._error, self._cache_error, self._has_diverged = 0, 0.0, 0.0, False

    @property
    def needs_baseline(self) -> bool:
        """The prompt and the first step on a cache take different paths, and show how large rounding is."""
        return self._diffs < 2

    def is_due(self, step: StepLog) -> bool:
        pairs = (step.error, self._error), (step.cache_error, self._cache_error)
        has_jumped = any(error > max(JUMP * known, MIN_JUMP) for error, known in pairs)
        return has_jumped or not step.choices or (step.differs and not self._has_diverged)

    def add_diff(self, step: StepLog) -> None:
        self._diffs += 1
        if not step.doubt:
            self._error, self._cache_error = max(self._error, step.error), max(self._cache_error, step.cache_error)
        self._has_diverged |= step.differs


def _largest(values: Iterable[float]) -> float:
    return max(filter(math.isfinite, values), default=0.0)
