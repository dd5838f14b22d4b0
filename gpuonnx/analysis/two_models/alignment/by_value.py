"""Finds pairs of tensors by their values."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

import numpy as np

from gpuonnx.analysis.numerics.metrics import widened
from gpuonnx.analysis.two_models.counterparts import Counterparts
from gpuonnx.analysis.two_models.model_run import ModelRun
from gpuonnx.analysis.two_models.noise import MASK
from gpuonnx.analysis.two_models.sample import BothRuns
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.values import Array, Value, is_float

UNRELATED = 0.75  # a relative distance; that of independent tensors is above 1
_SKETCH = 2048  # elements
_EQUAL, _SAME = 1e-7, 1e-5  # below the first, distances tie

Sketches = dict[int, list[tuple[str, Array]]]  # by the tensors' size


def sketches_of(tensors: Iterable[tuple[str, Value]]) -> Sketches:
    """A few elements of each float tensor, from the same places in all of one size. Uniform tensors say nothing."""
    found: Sketches = {}
    for name, value in tensors:
        if is_float(value) and value.size:
            sketch = widened(value.flat[_places(value.size)])
            sketch = np.where((sketch > MASK) & (sketch < 1e150), sketch, 0)
            if sketch.any() and (value.size == 1 or np.ptp(sketch)):
                found.setdefault(value.size, []).append((name, sketch))
    return found


@lru_cache(maxsize=64)
def _places(size: int) -> Array:
    return np.arange(size) if size <= _SKETCH else np.sort(np.random.default_rng(0).choice(size, _SKETCH, False))


def realigned_run(runs: BothRuns) -> Iterator[tuple[str, Value]]:
    """The candidate's tensors when it goes on from the reference's value at every pair, so that no error spreads."""
    candidate, known = runs.candidate, runs.known
    values = candidate.record.new_store("realigned")
    steps = {candidate.positions[name]: candidate.producers[name] for name in candidate.data}
    last_reads = {name: at for at, step in steps.items() for name in step.node.reads}
    for at, step in steps.items():
        with suppress(InvalidNode, Unsupported):
            candidate.advance([step], values, runs.compute)
        for name in filter(None, step.node.outputs):
            if name not in known.copies:
                value = values[name] if name in values else candidate.value(name)
                yield name, value
                for copy in [runs.first_copies[name]] if name in runs.first_copies else []:
                    yield copy, candidate.results(known.copies[copy].steps, {name: value}, [copy], runs.compute)[copy]
            if other := known.pairs.get(known.original(name)):
                values[name] = runs.as_candidates(name, runs.reference.value(other))
        for name in step.node.reads:
            if last_reads[name] == at:
                values.pop(name, None)


class Distances:
    """The relative distance between each tensor of the candidate and each of the reference's of its size."""

    def __init__(self, ours: Sketches, theirs: Sketches, known: Counterparts) -> None:
        self._known = known
        self._rows: dict[str, tuple[dict[str, int], Array]] = {}
        self._best: dict[str, float] = {}  # for each of the reference's
        for size in sorted(ours.keys() & theirs.keys()):
            columns = {name: at for at, (name, _) in enumerate(theirs[size])}
            a, b = (np.stack([sketch for _, sketch in side[size]]) for side in (ours, theirs))
            own, other = np.square(a).sum(1)[:, None], np.square(b).sum(1)
            table = np.sqrt(np.maximum((own + other - 2 * a @ b.T) / np.maximum(own, other), _EQUAL**2))
            table = np.exp2(np.round(np.log2(table) * 256) / 256)  # so that equal tensors tie
            self._best |= dict(zip(columns, table.min(0), strict=True))
            for (name, _), row in zip(ours[size], table, strict=True):
                name = known.original(name)
                self._rows[name] = columns, np.minimum(row, self._rows[name][1]) if name in self._rows else row

    def between(self, name: str, other: str) -> float:
        columns, row = self._rows.get(name, ({}, np.zeros(0)))
        return float(row[columns[other]]) if other in columns else np.nan

    def is_contradicted(self, name: str) -> bool:
        """Whether a paired tensor equals another of the reference's, which has no good partner."""
        if not self.between(name, self._known.pairs[name]) > 100 * _SAME:
            return False
        columns, row = self._rows[name]
        names = list(columns)
        closer = [names[at] for at in np.flatnonzero(row < _SAME)]
        partners = {other: ours for ours, other in self._known.pairs.items()} if closer else {}
        return any(other not in partners or not self.between(partners[other], other) < 100 * _SAME for other in closer)

    def nearest(self, reference: ModelRun, candidate: ModelRun) -> list[tuple[str, str]]:
        """The pairs in which each is about the nearest to the other, best first. Equal tensors pair up in order."""
        found = []
        for name, (columns, row) in self._rows.items():
            names = list(columns) if name not in self._known.pairs else []
            for at in np.flatnonzero(row <= min(2 * row.min(), UNRELATED)) if names else ():
                if row[at] <= 2 * self._best[other := names[at]]:
                    is_reshaped = candidate.value(name).shape != reference.value(other).shape
                    rank = row[at], is_reshaped, -candidate.positions[name], -reference.positions[other]
                    found.append((rank, name, other))
        return [(name, other) for _, name, other in sorted(found)]
