"""What a case should give, how far each element may be off, and whether a result shows its fault."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gpuonnx.analysis.numerics.bounds import Bounds
from gpuonnx.analysis.numerics.compare import NodeComparison, Tolerance
from gpuonnx.analysis.numerics.metrics import distance, is_numeric, typical_size, widened
from gpuonnx.analysis.numerics.output_error import FAR
from gpuonnx.analysis.numerics.overflow import Overflow, find_overflows
from gpuonnx.analysis.numerics.precision.probing import allowed as allowed_lowerings
from gpuonnx.analysis.numerics.recompute import SubgraphCheck, compare_node, recompute
from gpuonnx.analysis.outputs.instability import InstabilityFinder
from gpuonnx.errors import Cause, Failure, InvalidNode, Unsupported
from gpuonnx.fixes.repro.case import ReproCase
from gpuonnx.fixes.rerun import RunResult
from gpuonnx.graph.values import Array, Value, describe, is_float
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord

_SHARED_WORDS = 0.7


@dataclass(frozen=True)
class Fault:
    cause: Cause
    failure: Failure | None = None
    bound_ratio: float = float("inf")


def is_same_failure(first: Failure | None, second: Failure | None) -> bool:
    """Whether two failures match, ignoring sizes, names and locations in onnxruntime's source."""
    if first is None or second is None:
        return first is second
    if first.cause != second.cause and {first.cause, second.cause} & {Cause.OUT_OF_MEMORY, Cause.DEVICE_LOST}:
        return False
    if {first.cause, second.cause} & {Cause.CRASH, Cause.HANG}:
        return first.cause == second.cause
    plain = re.sub(r"'[^']*'|gpuonnx_\w+", "", first.detail.partition("\n")[0])
    words = set(re.findall(r"[A-Za-z]{3,}", plain))
    return len(words & set(re.findall(r"[A-Za-z]{3,}", second.detail))) >= _SHARED_WORDS * len(words)


class Oracle:
    """The CPU's run of a case. Call its methods with numpy's warnings off."""

    def __init__(self, case: ReproCase, origin: RunRecord, reference: Reference, tolerance: Tolerance) -> None:
        self.case = case
        self._reference, self._tolerance = reference, tolerance
        self._record = record = RunRecord(
            origin.graph, "cpu", reference.device, tensors=dict(case.given), probed=origin.probed
        )
        found = recompute(case.nodes, record, reference.execute)
        self.rejection, self._is_random = found.failed[1] if found.failed else None, found.random is not None
        computed = case.nodes[: case.nodes.index(found.failed[0])] if found.failed else case.nodes
        record.steps += [NodeRecord(node, "cpu" if node.reads else "host") for node in computed]
        self._subgraph = SubgraphCheck(record, case.outputs, reference, tolerance)
        self.results = {name: record.tensors[name] for name in case.outputs if not self.rejection}
        if case.is_unstable:
            self._finder = InstabilityFinder(record, reference, tolerance)
            self.results = {name: self._finder.truth_in_own_type(name) for name in self.results}

    def fault(self, outcome: RunResult) -> Fault | None:
        """The fault that a run of the case shows, by the same rules as a diff. None if it is right."""
        if outcome.failure or outcome.is_flagged:
            return Fault(outcome.failure.cause, outcome.failure) if outcome.failure else Fault(Cause.SANITIZER)
        got = outcome.outputs
        if self.rejection or self._is_random:
            return None
        if self.case.is_unstable:
            return Fault(Cause.ROUNDING) if any(self._finder.is_far(name, got[name]) for name in self.results) else None
        if any(describe(got[name]) != describe(want) for name, want in self.results.items()):
            return Fault(Cause.SHAPE)
        if self.case.is_group:
            ratio = max(self._subgraph.bound_ratio(name, got[name]) for name in self.results)
        else:
            ratio = self._comparison(got).bound_ratio
        if ratio > 1:
            return Fault(Cause.VALUES, bound_ratio=ratio)
        return Fault(Cause.OVERFLOW) if self.overflows(got) else None

    def overflows(self, got: Mapping[str, Value]) -> list[Overflow]:
        if self.case.is_group or self.rejection:
            return []
        node = self.case.nodes[0]
        return find_overflows(node, self._inputs, [got.get(name) for name in node.outputs], self._reference)

    def allowed(self, got: Mapping[str, Value]) -> dict[str, Array]:
        """The largest right error of each element of the numeric outputs. `got` may hold the provider's results."""
        compared = {name: want for name, want in self.results.items() if is_numeric(want) and not self._is_random}
        allowed = {name: self._allowed(name, want) for name, want in compared.items()}
        if self.case.is_group or any(describe(got.get(name)) != describe(want) for name, want in self.results.items()):
            return allowed
        # The comparison tries several right results, which one bound cannot express. Adjust it to the same verdicts.
        wrong = {mismatch.tensor: mismatch.wrong for mismatch in self._comparison(got).mismatches}
        for name, want in compared.items():
            gap, is_wrong = distance(got[name], want), wrong.get(name, False)
            narrow = np.minimum(allowed[name], np.where(gap > allowed[name], np.inf, gap * 0.99))
            allowed[name] = np.where(is_wrong, narrow, np.maximum(allowed[name], gap))  # type: ignore[arg-type]
        return allowed

    def _allowed(self, name: str, want: Array) -> Array:
        if self._tolerance and is_float(want):
            return self._tolerance.bound(want)
        if self.case.is_unstable:  # an output that is far in its norm has an element beyond this
            return np.full(want.shape, FAR * typical_size(want) if is_float(want) else 0.0)
        if self.case.is_group:
            return self._subgraph.bound(name) if is_float(want) else np.zeros(want.shape)
        node = self.case.nodes[0]
        at, bounds = node.outputs.index(name), Bounds(node, self._inputs, self._reference)
        allowed = bounds.basic(want, want.dtype)
        with suppress(InvalidNode, Unsupported):
            truth = self._reference.execute_fp64(node, self._inputs)[at]
            if is_numeric(truth) and truth.shape == want.shape:
                gap = np.where(np.isfinite(widened(want)), distance(truth, want), 0)
                wider = bounds.basic(truth, want.dtype) + bounds.conditioning_term(at, truth, want.dtype) + gap
                allowed = np.maximum(allowed, np.where(np.isfinite(gap), wider, 0))
        return np.asarray(np.nan_to_num(allowed, posinf=np.inf))

    def _comparison(self, got: Mapping[str, Value]) -> NodeComparison:
        node, inputs = self.case.nodes[0], self._inputs
        have, want = ([values.get(name) for name in node.outputs] for values in (got, self.results))
        lowerings = allowed_lowerings(node, inputs, self._record.probed)
        return compare_node(node, inputs, have, self._reference, self._tolerance, lowerings, want)

    @property
    def _inputs(self) -> list[Value]:
        return [self._record.value(name) for name in self.case.nodes[0].reads]
