"""How far rounding alone can move the results of many nodes run together."""

import itertools
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from gpuonnx.analysis import operator_classes as classes
from gpuonnx.analysis.bounds import unit
from gpuonnx.analysis.compare import Tolerance, compare
from gpuonnx.analysis.measures import distance, mask_values, relative_error, typical_size, widened
from gpuonnx.analysis.reference import Reference
from gpuonnx.analysis.replay import changes
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import HALF_FLOATS, Array, Value, describe, is_float
from gpuonnx.runtime.record import Record

_SEEDS = 2
_MARGIN = 4
# These give small whole numbers exactly. A mask's 1 must stay 1, since `(1 - mask) * -3.4e38` follows.
_EXACT_ON_WHOLE = {"Abs", "Add", "Cast", "CastLike", "Clip", "Max", "Min", "Mul", "Neg", "Relu", "Sub"}


class Jitter:
    """The named tensors from CPU runs of the record's steps in which every node rounds differently.

    A healthy model may amplify that a great deal, as when it tips a quantizer. Each draw is also run negated, so
    that a value near a tie is tipped in one of the two. The runs are made when they are first needed.
    """

    def __init__(self, record: Record, reference: Reference, names: Sequence[str]) -> None:
        self._record = record
        self._reference = reference
        self._results: dict[str, list[Value]] = {name: [] for name in names}
        self._pending = deque(itertools.product(range(_SEEDS), (1, -1)))

    def results(self, name: str) -> list[Value]:
        while self._pending:
            self._run_next()
        return self._results[name]

    def excess(self, name: str, got: Value, want: Value) -> float:
        """As `excess` of all runs if that is above 1. Each run only adds room, so one that fits needs no more."""
        while (ratio := excess(got, want, self._results[name])) > 1 and self._pending:
            self._run_next()
        return ratio

    @cached_property
    def _shown_errors(self) -> dict[Node, float]:
        nodes = (step.node for step in self._record.steps if step.placement != "host")
        return {node: _shown_error(node, self._record, self._reference) for node in nodes if not classes.is_exact(node)}

    def _run_next(self) -> None:
        seed, sign = self._pending[0]
        random = np.random.default_rng(seed)
        edits = {
            name: partial(_jittered, node, shown, random, sign)
            for node, shown in self._shown_errors.items()
            for name in node.outputs
        }
        for name, value in changes(self._record, self._reference.execute, edits):
            if name in self._results:
                self._results[name].append(value)
        self._pending.popleft()


def excess(got: Value, want: Value, jittered: Sequence[Value]) -> float:
    """The largest error over what the jittered results allow. Above 1, rounding does not explain it."""
    if not (is_float(want) and all(describe(other) == describe(want) for other in (got, *jittered))):
        allowed = _MARGIN * max((relative_error(other, want) for other in jittered), default=0.0)
        error = relative_error(got, want)
        return 0.0 if error <= allowed else error / allowed if allowed else float("inf")
    allowed_each, gap = allowed_errors(want, jittered), distance(got, want)
    return float(np.max(np.where((gap == 0) | np.isinf(allowed_each), 0, gap / allowed_each), initial=0))


def allowed_errors(want: Array, jittered: Sequence[Array]) -> Array:
    """For each element of a float tensor."""
    spread = np.max([np.zeros(want.shape), *(distance(other, want) for other in jittered)], axis=0)
    if want.ndim and want.size:
        # By row, so that one ill-conditioned row does not excuse the others.
        spread = np.maximum(spread.max(-1, keepdims=True), np.median(spread))
    return np.asarray(least_bound(want) + _MARGIN * spread)


def least_bound(want: Array) -> Array:
    exact = widened(want)
    return np.asarray(unit(want.dtype) * (np.where(np.isfinite(exact), np.abs(exact), 0) + typical_size(exact)))


def _shown_error(node: Node, record: Record, reference: Reference) -> float:
    """The own error of a half-precision sum. With such an accumulator it is many roundings, and others when fused."""
    if node.operator not in classes.SUMS or not all(map(record.has, node.reads + node.outputs)):
        return 0.0
    got, inputs = record.value(node.outputs[0]), [record.value(name) for name in node.reads]
    if got.dtype in HALF_FLOATS:
        with suppress(InvalidNode, Unsupported):
            expected = reference.execute(node, inputs)
            own = compare(node, inputs, [got], expected, reference, Tolerance())
            return 0.0 if own.mismatches or not np.isfinite(own.error) else own.error
    return 0.0


def _jittered(node: Node, least: float, random: np.random.Generator, sign: int, value: Value) -> Value:
    if not is_float(value):
        return value
    exact = widened(value)
    if node.operator in _EXACT_ON_WHOLE and np.all((exact == np.rint(exact)) & (np.abs(exact) <= 256)):
        return value
    is_pointwise = node.operator in classes.ROUNDED or node.operator in classes.SMOOTH or node.operator == "Softmax"
    size = np.abs(exact) + (0 if is_pointwise else typical_size(exact))
    step = max(unit(value.dtype) / 2, least)
    moved = (exact + sign * random.uniform(-1, 1, exact.shape) * step * size).astype(value.dtype)
    return np.where(np.isfinite(moved) & ~mask_values(exact), moved, value)
