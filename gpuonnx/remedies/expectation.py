"""What a case should give, how far each element may be off, and whether a result shows its fault."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuonnx.analysis.bounds import Bounds
from gpuonnx.analysis.compare import Comparison, Tolerance, compare, in_providers_order
from gpuonnx.analysis.measures import distance, is_numeric, widened
from gpuonnx.analysis.overflow import Overflow, find_overflows
from gpuonnx.analysis.reference import Reference
from gpuonnx.analysis.rounding_noise import Jitter, allowed_errors
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.roles import is_random
from gpuonnx.graph.values import Array, Value, describe, is_float
from gpuonnx.remedies.bench import Outcome
from gpuonnx.remedies.case import Case
from gpuonnx.runtime.record import Record, Step

_SHARED_WORDS = 0.7


@dataclass(frozen=True)
class Fault:
    kind: str  # "error", "sanitizer", "form" (a wrong shape or type), "values" or "overflow"
    failure: str = ""
    bound_ratio: float = float("inf")


def is_same_failure(failure: str, text: str) -> bool:
    """Whether the text tells of that failure, though with other sizes, names and places in onnxruntime's source."""
    plain = re.sub(r"^it cannot be loaded|'[^']*'|gpuonnx_\w+", "", failure.partition("\n")[0])
    words = set(re.findall(r"[A-Za-z]{3,}", plain))
    return len(words & set(re.findall(r"[A-Za-z]{3,}", text))) >= _SHARED_WORDS * len(words)


class Expectation:
    """The CPU's run of a case. Call its methods with numpy's warnings off."""

    def __init__(self, case: Case, origin: Record, reference: Reference, tolerance: Tolerance) -> None:
        self.case = case
        self._reference = reference
        self._tolerance = tolerance
        self._record = record = Record(origin.graph, "cpu", reference.device, tensors=dict(case.given))
        self.rejection = ""
        self._is_random = False
        for node in case.nodes:
            inputs = [record.value(name) for name in node.reads]
            self._is_random |= is_random(node, inputs)
            try:
                results = reference.execute(node, inputs)
            except (InvalidNode, Unsupported) as error:
                self.rejection = str(error)
                break
            record.tensors.update({name: value for name, value in zip(node.outputs, results, strict=True) if name})
            record.steps.append(Step(node, "cpu" if node.reads else "host"))
        self.results = {name: record.tensors[name] for name in case.outputs if not self.rejection}

    def fault(self, outcome: Outcome) -> Fault | None:
        """By the diff's own rules."""
        if outcome.failure or outcome.is_flagged:
            return Fault("error", outcome.failure) if outcome.failure else Fault("sanitizer")
        got = outcome.outputs
        if self.rejection or self._is_random:
            return None
        if any(describe(got[name]) != describe(want) for name, want in self.results.items()):
            return Fault("form")
        if self.case.is_group:
            ratio = max(self._excess(name, got[name]) for name in self.results)
        else:
            ratio = self._comparison(got).bound_ratio
        if ratio > 1:
            return Fault("values", bound_ratio=ratio)
        return Fault("overflow") if self.overflows(got) else None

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
        # A close call is settled by more opinions than one number for each element can hold.
        wrong = {mismatch.tensor: mismatch.wrong for mismatch in self._comparison(got).mismatches}
        for name, want in compared.items():
            gap, is_wrong = distance(got[name], want), wrong.get(name, False)
            narrow = np.minimum(allowed[name], np.where(gap > allowed[name], np.inf, gap * 0.99))
            allowed[name] = np.where(is_wrong, narrow, np.maximum(allowed[name], gap))  # type: ignore[arg-type]
        return allowed

    def _allowed(self, name: str, want: Array) -> Array:
        if self._tolerance and is_float(want):
            return self._tolerance.bound(want)
        if self.case.is_group:
            return allowed_errors(want, self._jitter.results(name)) if is_float(want) else np.zeros(want.shape)
        node = self.case.nodes[0]
        at, bounds = node.outputs.index(name), Bounds(node, self._inputs, self._reference)
        allowed = bounds.basic(want, want.dtype)
        with suppress(InvalidNode, Unsupported):
            truth = self._reference.referee(node, self._inputs)[at]
            if is_numeric(truth) and truth.shape == want.shape:
                apart = np.where(np.isfinite(widened(want)), distance(truth, want), 0)
                wider = bounds.basic(truth, want.dtype) + bounds.allowance(at, truth, want.dtype) + apart
                allowed = np.maximum(allowed, np.where(np.isfinite(apart), wider, 0))
        return np.asarray(np.nan_to_num(allowed, posinf=np.inf))

    def _excess(self, name: str, got: Value) -> float:
        want = self.results[name]
        if not (self._tolerance and is_float(want)):
            return self._jitter.excess(name, got, want)
        gap = distance(got, want)
        return float(np.max(np.where(gap == 0, 0, gap / self._tolerance.bound(want)), initial=0))

    def _comparison(self, got: Mapping[str, Value]) -> Comparison:
        node = self.case.nodes[0]
        have, want = ([values.get(name) for name in node.outputs] for values in (got, self.results))
        return compare(node, self._inputs, have, in_providers_order(node, have, want), self._reference, self._tolerance)

    @property
    def _inputs(self) -> list[Value]:
        return [self._record.value(name) for name in self.case.nodes[0].reads]

    @cached_property
    def _jitter(self) -> Jitter:
        return Jitter(self._record, self._reference, self.case.outputs)
