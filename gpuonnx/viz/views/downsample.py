"""Downsamples a tensor, and its reference if any, to screen size without losing its worst elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuonnx.analysis.numerics.metrics import distance, mask_values, typical_size, widened
from gpuonnx.graph.values import Array

MAX_CELLS = 128  # along each side of a plane
_BINS = 40
_TINY = 1e-300
_MAX_ORDINARY = 1e3

Index = tuple[int, ...]
Window = tuple[int, int]  # the first row and column of a part that is shown element by element


@dataclass(frozen=True, eq=False)
class Plane:
    """A grid of cells. Each covers a block of elements, and holds the worst or largest of them."""

    rows: Array  # the row and column that each cell's element comes from
    columns: Array
    block: tuple[int, int]
    got: Array
    expected: Array | None
    wrong: Array | None


@dataclass(frozen=True, eq=False)
class TensorView:
    """All arrays are numeric, not empty, and of one shape."""

    got: Array
    expected: Array | None = None
    wrong: Array | None = None
    known_worst: Index | None = None

    @cached_property
    def gap(self) -> Array | None:
        """None where there is no reference, or no difference."""
        gap = None if self.expected is None else distance(self.got, self.expected)
        return gap if gap is not None and gap.any() else None

    @cached_property
    def _notability(self) -> Array:
        """The relative error, wrong elements first. Without any error: NaN and infinity, then magnitude."""
        if self.gap is None or self.expected is None:
            return np.asarray(np.nan_to_num(np.abs(widened(self.got)), nan=np.inf, posinf=np.inf))
        exact = widened(self.expected)
        error = self.gap / (np.where(np.isfinite(exact), np.abs(exact), 0) + typical_size(exact) + _TINY)
        return np.asarray(error if self.wrong is None else np.where(self.wrong, error, -1 / (error + _TINY)))

    def notable(self, limit: int) -> list[Index]:
        """The worst elements, or without any error the largest, in descending order."""
        scores = self._notability.ravel()
        marked = self.gap if self.wrong is None else self.wrong
        limit = min(limit, scores.size if marked is None else int(np.count_nonzero(marked)))  # these score highest
        threshold = np.partition(scores, -limit)[-limit]
        candidates = np.concatenate([np.flatnonzero(scores > threshold), np.flatnonzero(scores == threshold)[:limit]])
        ranked = candidates[np.argsort(-scores[candidates], kind="stable")]
        found = [tuple(int(at) for at in np.unravel_index(flat, self.got.shape)) for flat in ranked]
        first = [] if self.known_worst is None else [self.known_worst]
        return list(dict.fromkeys(first + found))[:limit]

    def opening_axes(self) -> tuple[int | None, int | None]:
        """The last two axes that are longer than 1, as rows and columns."""
        long = [axis for axis, size in enumerate(self.got.shape) if size > 1]
        rows, columns = [None, None, *long][-2:]
        return rows, columns

    def slices(self, rows: int | None, columns: int | None, limit: int) -> list[Index]:
        """An index into each plane along these axes, the worst plane first."""
        shown = tuple(axis for axis in (rows, columns) if axis is not None)
        worst = np.asarray(self._notability.max(shown, keepdims=True))
        ranked = np.argsort(-worst.ravel(), kind="stable")[:limit]
        return [tuple(int(at) for at in np.unravel_index(flat, worst.shape)) for flat in ranked]

    def plane(self, rows: int | None, columns: int | None, index: Sequence[int], window: Window | None) -> Plane:
        """`index` has an entry for every axis, and those of the two shown axes are ignored."""

        def cut(values: Array) -> Array:
            shown = [axis for axis in (rows, columns) if axis is not None]
            flat = np.asarray(values[tuple(slice(None) if axis in shown else at for axis, at in enumerate(index))])
            flat = flat.T if shown != sorted(shown) else flat
            return flat.reshape([1 if axis is None else values.shape[axis] for axis in (rows, columns)])

        top, left = window or (0, 0)
        scores = cut(self._notability)
        if window:
            scores = scores[top : top + MAX_CELLS, left : left + MAX_CELLS]
        block, row, column = _best_of_blocks(scores)
        at = row + top, column + left
        expected, wrong = (None if values is None else cut(values)[at] for values in (self.expected, self.wrong))
        return Plane(*at, block, cut(self.got)[at], expected, wrong)


def _best_of_blocks(scores: Array) -> tuple[tuple[int, int], Array, Array]:
    tall, wide = (-(-size // MAX_CELLS) for size in scores.shape)
    padded = np.pad(scores, [(0, -scores.shape[0] % tall), (0, -scores.shape[1] % wide)], constant_values=-np.inf)
    height, width = padded.shape[0] // tall, padded.shape[1] // wide
    best = padded.reshape(height, tall, width, wide).swapaxes(1, 2).reshape(height, width, -1).argmax(-1)
    return (tall, wide), np.arange(height)[:, None] * tall + best // wide, np.arange(width) * wide + best % wide


def ordinary(values: Array) -> Array:
    """The elements that set a colour scale, flat and in float64: all but NaN, Inf and attention-mask values."""
    exact = widened(values).ravel()
    if exact.min() > -_MAX_ORDINARY and exact.max() < _MAX_ORDINARY:
        return exact
    finite = exact[np.isfinite(exact)]
    plain = finite[~mask_values(finite)]
    return plain if plain.size else finite


def histograms(samples: Sequence[Array], is_integer: bool) -> tuple[float, float, list[list[int]]]:
    """The common range of finite samples, and the counts of each. A small range of integers gets a bin per value."""
    filled = [sample for sample in samples if sample.size] or [np.zeros(1)]
    low, high = min(float(s.min()) for s in filled), max(float(s.max()) for s in filled)
    bins = int(high - low) + 1 if low == high or (is_integer and high - low < _BINS) else _BINS
    span = (high / 2 - low / 2) or 1  # halved, since high - low may overflow float64
    places = (np.minimum((sample / 2 - low / 2) / span * bins, bins - 1).astype(np.intp) for sample in samples)
    return low, high, [np.bincount(place, minlength=bins).tolist() for place in places]
