"""The verdict on one node, as plain data."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpuonnx.analysis.numerics.compare import Mismatch
from gpuonnx.analysis.numerics.precision.formats import Lowering
from gpuonnx.errors import Cause, Failure
from gpuonnx.graph.values import Array, Value
from gpuonnx.runtime.record import NodeRecord

Verdict = Literal["ok", "inherited", "mismatch", "overflow", "unstable", "error", "unchecked"]
CULPRITS = ("mismatch", "overflow", "unstable", "error")


@dataclass
class NodeVerdict:
    step: NodeRecord
    verdict: Verdict = "unchecked"
    reason: str = ""  # why it did not run on the GPU, or was not checked
    message: str = ""  # a culprit's
    cause: Cause | None = None  # a culprit's; or HOST_MEMORY or REPLACEMENT, for a node left unchecked by those
    failure: Failure | None = None  # the provider's, on the node or on its group
    own_error: float = float("nan")
    total_error: float = float("nan")
    bound_ratio: float = float("nan")
    computed_in: str = ""  # the number format that it was judged in
    lowerings: tuple[Lowering, ...] = ()  # where that is less precise than its type
    mismatches: Sequence[Mismatch] = ()
    fallout: Sequence[Mismatch] = ()  # mismatches of later nodes, excused because it fed them NaN or Inf
    impacts: Mapping[str, float] = field(default_factory=dict)  # each output's error from this culprit alone
    seen_impacts: Mapping[str, float] = field(default_factory=dict)  # the same, where the whole model's run showed them
    path: tuple[str, ...] = ()  # of an unstable node: the nodes from the one that rounded to itself
    earlier_feeds: Sequence[Mapping[str, Value]] = ()  # of the earlier runs that set up its fault
    cpu_rejects: bool = False  # an error that the CPU shares, so that the provider cannot be judged on it
    group: tuple[str, ...] = ()  # the nodes that fail only together, of which this is one
    together: Mapping[str, Value] = field(default_factory=dict)  # the wrong tensor of that group, run as one
    wrong_together: Mapping[str, Array] = field(default_factory=dict)  # its elements that are beyond their bound
    evidence: Mapping[str, Value] = field(default_factory=dict)  # the tensors that it saw, where the record's differ
    is_adopted: bool = False  # whether the reference run had to take the provider's result
    has_nonfinite_cause: bool = False  # whether it differs from the CPU only where a culprit fed it NaN or Inf
    is_vacuous: bool = False  # whether it had only empty or all-NaN tensors to be compared on

    @property
    def impact(self) -> float:
        return max(self.impacts.values(), default=math.nan)

    @property
    def likeness(self) -> Hashable:
        """Equal for culprits that probably share their fault."""
        words = self.failure and "".join(filter(str.isalpha, self.failure.detail.partition("\n")[0]))
        return self.verdict, self.cause, self.step.node.operator, self.computed_in, len(self.group), words

    @property
    def is_repeatable(self) -> bool:
        """Whether running the node again, beside others, should give the recorded result."""
        step = self.step
        is_wrong = self.has_nonfinite_cause or self.verdict in CULPRITS
        return step.reached and not (step.failed or step.is_pinned or self.is_adopted or is_wrong)

    def excuse(self, reason: str) -> None:
        """Withdraw the verdict."""
        self.verdict, self.reason, self.message, self.cause, self.failure = "unchecked", reason, "", None, None
        self.mismatches, self.cpu_rejects, self.computed_in, self.lowerings = (), False, "", ()
        self.own_error = self.bound_ratio = float("nan")


def ranked(judgements: Iterable[NodeVerdict]) -> list[list[NodeVerdict]]:
    """The culprits in groups of similar ones. The most harmful lead, and equally harmful ones keep their order."""
    groups: dict[Hashable, list[NodeVerdict]] = {}
    culprits = [done for done in judgements if done.verdict in CULPRITS]
    # One that was not measured may do harm, so it comes before those that do none.
    for done in sorted(culprits, key=lambda done: -(math.ulp(0) if math.isnan(done.impact) else done.impact)):
        groups.setdefault(done.likeness, []).append(done)
    return list(groups.values())


def mismatch_cause(mismatches: Sequence[Mismatch]) -> Cause:
    return Cause.SHAPE if any(wrong.is_misshapen for wrong in mismatches) else Cause.VALUES
