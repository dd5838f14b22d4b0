"""How far rounding alone can move the results of many nodes run together."""

import itertools
from collections import ChainMap, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from gpuonnx.analysis.numerics.bounds import Bounds, unit
from gpuonnx.analysis.numerics.metrics import distance, mask_values, relative_error, typical_size, widened
from gpuonnx.analysis.numerics.operators.table import Kind, facts_of, is_exact
from gpuonnx.analysis.numerics.precision.detect import relative_noise
from gpuonnx.analysis.numerics.precision.formats import STORED_IN
from gpuonnx.analysis.numerics.precision.probing import allowed
from gpuonnx.analysis.numerics.replay import Edits, changes, replay
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value, describe, is_float
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord

_SEEDS, _LARGE_SEEDS = 2, 6
_DRAWS = tuple(itertools.product(range(_SEEDS), (1, -1)))
_MARGIN = 4
_MIN_FREE = 8


class PerturbedRuns:
    """The named tensors from CPU runs of the record's steps in which every node rounds differently.

    A healthy model may amplify that a great deal, as when it flips a quantizer's tie. Each draw is also run negated, so
    that a value near a tie flips in one of the two. The runs are made when they are first needed.
    """

    def __init__(self, record: RunRecord, reference: Reference, names: Sequence[str]) -> None:
        self._record, self._reference = record, reference
        self._results: dict[str, list[Value]] = {name: [] for name in names}
        self._norms = record.new_store("perturbed")  # of the terms of sums that may be computed in lower precision
        self._pending = deque(_DRAWS)
        self._large: list[dict[str, Value]] = []

    def results(self, name: str) -> list[Value]:
        while self._pending:
            self._run_next()
        return self._results[name]

    def excess(self, name: str, got: Value, want: Value, all_runs: bool = False) -> float:
        """The largest error over its bound. Each run only widens the bound, so runs are made until the result fits.

        With `all_runs`, a result that needs one gets them all, so that its ratio shows how large a fault could hide.
        """
        while (ratio := excess(got, want, self._results[name])) > 1 and self._pending:
            for _ in range(len(self._pending) if all_runs else 1):
                self._run_next()
        if ratio > 1 and _fits_noisiest_row(got, want, results := self._results[name]):
            # Among thousands of rows, some get only small draws, or none that crosses a Relu's zero.
            for run in self._large_runs():
                if name in run and describe(run[name]) == describe(want):
                    results = [*results, (want + (widened(run[name]) - want) / _MARGIN).astype(want.dtype)]
                if (ratio := excess(got, want, results)) <= 1:
                    break
        return ratio

    def _large_runs(self) -> Iterator[dict[str, Value]]:
        """More runs, whose perturbations are scaled by the margin."""
        for at, draw in enumerate(itertools.product(range(_SEEDS, _SEEDS + _LARGE_SEEDS), (_MARGIN, -_MARGIN))):
            if at == len(self._large):
                self._large.append(self._run(*draw))
            yield self._large[at]

    def records(self) -> Iterator[RunRecord]:
        """The runs with all their tensors."""
        for draw in _DRAWS:
            changed = replay(self._record, self._reference.execute, self._edits(*draw))
            yield replace(self._record, tensors=ChainMap(changed, self._record.tensors))

    @cached_property
    def _noise(self) -> dict[Node, float]:
        nodes = (step.node for step in self._record.steps if step.placement != "host" and not is_exact(step.node))
        return {node: self._lower_precision_noise(node) for node in nodes}

    def _lower_precision_noise(self, node: Node) -> float:
        """The relative noise that lower precision may add to a node. Fused, it makes other errors of the same size."""
        record = self._record
        if not all(map(record.has, node.reads + node.outputs)):
            return 0.0
        got, inputs = record.value(node.outputs[0]), [record.value(name) for name in node.reads]
        if not is_float(got) or not got.size or not (lowerings := allowed(node, inputs, record.probed)):
            return 0.0
        noises = [unit(dtype) / 2 for each, dtype in STORED_IN.items() if each in lowerings and got.dtype == np.float32]
        bounds = Bounds(node, inputs, self._reference)
        if bounds.kind in (Kind.SUM, Kind.CONTAINS_PRODUCTS):
            noises += [relative_noise(lowering, got.dtype, bounds.terms(got)) for lowering in lowerings]
        if bounds.kind == Kind.SUM and any(noises):
            with suppress(InvalidNode, Unsupported):
                self._norms[node.outputs[0]] = bounds.sum.norms(got)
        return max(noises, default=0.0)

    def _edits(self, seed: int, factor: int) -> Edits:
        random = np.random.default_rng(seed)
        return {
            name: partial(_perturbed, node, noise, self._norms.get(name), random, factor)
            for node, noise in self._noise.items()
            for name in node.outputs
        }

    def _run_next(self) -> None:
        for name, value in self._run(*self._pending[0]).items():
            self._results[name].append(value)
        self._pending.popleft()

    def _run(self, seed: int, factor: int) -> dict[str, Value]:
        changed = changes(self._record, self._reference.execute, self._edits(seed, factor))
        return {name: value for name, value in changed if name in self._results}


def excess(got: Value, want: Value, perturbed: Sequence[Value]) -> float:
    """The largest error over what the perturbed results allow. Above 1, rounding does not explain it."""
    if not _are_like_floats(want, got, *perturbed):
        room = _MARGIN * max((relative_error(other, want) for other in perturbed), default=0.0)
        error = relative_error(got, want)
        return 0.0 if error <= room else error / room if room else float("inf")
    allowed_each, gap = allowed_errors(want, perturbed), distance(got, want)
    return float(np.max(np.where((gap == 0) | np.isinf(allowed_each), 0, gap / allowed_each), initial=0))


def _are_like_floats(want: Value, *others: Value) -> bool:
    return is_float(want) and all(describe(other) == describe(want) for other in others)


def _fits_noisiest_row(got: Value, want: Value, perturbed: Sequence[Value]) -> bool:
    is_alike = _are_like_floats(want, got, *perturbed)
    return is_alike and excess(got.ravel(), want.ravel(), [other.ravel() for other in perturbed]) <= 1


def allowed_errors(want: Array, perturbed: Sequence[Array]) -> Array:
    """The bound of each element of a float tensor."""
    spread = np.max([np.zeros(want.shape), *(distance(other, want) for other in perturbed)], axis=0)
    if want.ndim and want.size:
        # By row, so that one ill-conditioned row does not excuse the others.
        by_row = np.maximum(spread.max(-1, keepdims=True), np.median(spread))
        # A row with few elements that a Relu or a Clip lets move has too few draws to go by.
        is_free = (spread > 0) | ((want != want.min()) & (want != want.max()))
        is_sparse = (is_free.sum(-1, keepdims=True) < _MIN_FREE) & ~is_free.all(-1, keepdims=True)
        others = spread[is_free & np.isfinite(spread)]
        spread = np.where(is_sparse, np.maximum(by_row, np.quantile(others, 0.99) if others.size else 0), by_row)
    exact = widened(want)
    least = unit(want.dtype) * (np.where(np.isfinite(exact), np.abs(exact), 0) + typical_size(exact))
    return np.asarray(least + _MARGIN * spread)


def _perturbed(
    node: Node, least: float, norms: Array | None, random: np.random.Generator, factor: int, value: Value
) -> Value:
    if not is_float(value):
        return value
    exact, facts = widened(value), facts_of(node)
    if facts.keeps_whole_numbers and np.all((exact == np.rint(exact)) & (np.abs(exact) <= 256)):
        return value
    is_pointwise = facts.kind in (Kind.ROUNDED, Kind.SMOOTH, Kind.SOFTMAX) and not facts.is_logarithm
    size = np.abs(exact) + (0 if is_pointwise else typical_size(exact))
    if norms is not None and norms.shape == exact.shape:
        size = size + norms
    step = max(unit(value.dtype) / 2, least)
    moved = (exact + factor * random.uniform(-1, 1, exact.shape) * step * size).astype(value.dtype)
    return np.where(np.isfinite(moved) & ~mask_values(exact), moved, value)
