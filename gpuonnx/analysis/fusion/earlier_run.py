"""Faults that an earlier run has left in a session that is kept, and that a new session does not have."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gpuonnx.analysis.fusion.bisect import Symptom
from gpuonnx.graph.values import Value
from gpuonnx.runtime.provider.history import PastRun


@dataclass(frozen=True)
class EarlierRun:
    symptom: Symptom
    setup: Sequence[PastRun]  # what a new session must run first to show it; empty if that was not found

    @property
    def explanation(self) -> str:
        if not self.setup:
            return "Which earlier run set it up is unknown: it does not show after those that were kept."
        if len(self.setup) > 1:
            return f"It shows after {len(self.setup)} earlier runs, from {self.setup[0].label}, and after no one alone."
        return f"It was set up by {self.setup[0].label}: a new session that runs that first shows it too."


def find_setup(
    history: Sequence[PastRun],
    feeds: Mapping[str, Value],
    symptom_after: Callable[[Sequence[Mapping[str, Value]]], Symptom | None],
) -> EarlierRun | None:
    """Try each earlier run alone, the latest first; then the feeds that showed the fault; then all in order.

    `symptom_after` runs the given feeds in a new session, and then those that showed the fault.
    """
    others = [past for past in history if not past.has(feeds)]
    alone = [[past] for past in (*reversed(others), PastRun("a run on these same inputs", feeds))]
    for setup in [*alone, *([others] if len(others) > 1 else [])]:
        if symptom := symptom_after([past.feeds for past in setup]):
            return EarlierRun(symptom, setup)
    return None
