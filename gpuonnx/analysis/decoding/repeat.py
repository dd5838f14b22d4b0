"""Holds the run that gave a step's tokens and cache against the step's diff, whose verdicts are on another run."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from gpuonnx.analysis.decoding.cache import written_error
from gpuonnx.analysis.decoding.divergence import JUMP, MIN_JUMP
from gpuonnx.analysis.diff.impact import FAIR_SHARE
from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.numerics.output_error import FAR, OutputError
from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import FLOATS, Value, limits
from gpuonnx.runtime.record import RunRecord

_ULPS = 8


def random_tensors(record: RunRecord, judgements: Sequence[NodeVerdict]) -> set[str]:
    """Those that depend on a random node, so that no two runs need agree on them."""
    found: set[str] = set()
    for done in judgements:
        step, node = done.step, done.step.node
        may_draw = done.is_adopted and all(map(record.has, node.reads))  # the reference run adopts what is drawn
        draws = may_draw and is_random(node, [record.value(name) for name in node.reads])
        if draws or not found.isdisjoint(step.control_deps + node.reads):
            found.update(filter(None, node.outputs))
    return found


@dataclass(frozen=True)
class RepeatCheck:
    """Each mapping goes from an output's name to what decoding takes from it: the last logits, or the next cache."""

    before: Mapping[str, Value]  # the cache that the step read
    recorded: Mapping[str, Value]  # from the diff's run on the provider
    on_cpu: Mapping[str, Value]  # from its reference run
    random: Collection[str]

    def of_quick_run(self, used: Mapping[str, Value], record: RunRecord) -> str:
        """How a run of the same nodes disagrees, as a clause; empty if it does not."""
        for name in used:
            gap, usual = self._error(name, used, self.recorded), self._usual_error(name)
            if self._is_beyond(name, gap, usual, max(JUMP * usual, MIN_JUMP)) and gap > _rounding(record):
                return f"two runs on the same inputs disagree: in the one that was used, {_off(name, gap)}"
        return ""

    def of_whole_model(
        self, used: Mapping[str, Value], rows: Sequence[OutputError], judgements: Sequence[NodeVerdict]
    ) -> str:
        """Likewise. Fusion rounds in other ways, so only what is far off counts."""
        is_compared = not any(done.is_adopted for done in judgements)
        against_float64 = {row.output: row.error for row in rows if row.is_against_float64}
        for name in (name for name in used if not (is_compared and name in against_float64)):
            if (gap := self._error(name, used, self.recorded)) <= FAR:
                continue
            usual = self._usual_error(name)
            if self._is_beyond(name, gap, usual, max(usual / FAIR_SHARE, JUMP * against_float64.get(name, 0))):
                return f"the whole model disagrees with the run node by node: {_off(name, gap)}"
        return ""

    def _error(self, name: str, run: Mapping[str, Value], other: Mapping[str, Value]) -> float:
        before = {name: self.before.get(name)}
        return written_error((before, {name: run[name]}), (before, {name: other[name]}))

    def _usual_error(self, name: str) -> float:
        """Of the recorded run against the CPU's."""
        return 0.0 if math.isnan(error := self._error(name, self.recorded, self.on_cpu)) else error

    def _is_beyond(self, name: str, gap: float, usual: float, limit: float) -> bool:
        return math.isfinite(usual) if math.isinf(gap) else gap > limit and name not in self.random


def _rounding(record: RunRecord) -> float:
    """What the coarsest type in the run allows, even if the recorded run happens to equal the CPU's."""
    dtypes = {getattr(value, "dtype", None) for value in record.tensors.values()} - {None}
    return min(_ULPS * max((limits(dtype)[0] for dtype in dtypes if dtype in FLOATS), default=0.0), FAR)


def _off(name: str, gap: float) -> str:
    return f"{name!r} is off by {gap:.2g}" if math.isfinite(gap) else f"{name!r} has NaN, Inf or another shape"
