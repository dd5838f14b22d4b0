"""Whether a result's errors, taken together, are those of rounding. docs/precision.md gives the reasons."""

import math
from collections.abc import Iterator

import numpy as np

from gpuonnx.analysis.numerics.metrics import widened
from gpuonnx.graph.values import HALF_FLOATS, Array

_SAMPLE = 1 << 14
_MIN_ELEMENTS = 32
# The rms of errors over bounds. A bound is there for the unluckiest element, many deviations out.
_MAX_RMS, _MAX_BIASED_RMS = 1 / 6, 1 / 4
_MAX_SYSTEMATIC = 1 / 24  # the same for the part that is a wrong factor or offset
_SIGNIFICANT = 6  # standard errors
_MARGIN = 16


class ErrorSample:
    """Some elements of a result. For a sum, `magnitudes` and `norms` describe each element's terms."""

    def __init__(self, got: Array, want: Array, magnitudes: Array | None = None, norms: Array | None = None) -> None:
        random = np.random.default_rng(0)
        at = np.arange(want.size) if want.size <= _SAMPLE else random.integers(want.size, size=_SAMPLE)
        at = at[np.isfinite(got.flat[at]) & np.isfinite(want.flat[at])]
        # Elements with the same terms, as over a plain background, err alike and count once.
        self._at = at[np.unique((want if magnitudes is None else magnitudes).flat[at], return_index=True)[1]]
        self._shape = want.shape
        self._got, self._want = self._of(got), self._of(want)
        # An informative element is not clamped by an activation.
        # In half precision it also has many terms, which do not add up exactly.
        self._is_informative = (self._want != 0) & (self._want != self._want.max(initial=0))
        self._cancels = np.ones(self._at.size, bool)
        if magnitudes is not None and norms is not None:
            sizes = self._of(magnitudes)
            if got.dtype in HALF_FLOATS:
                self._is_informative &= (sizes > 3 * self._of(norms)) & (sizes.astype(got.dtype) != sizes)
            self._cancels = np.abs(self._want) < sizes / 2

    def _of(self, values: Array | float) -> Array:
        return widened(np.broadcast_to(values, self._shape).flat[self._at])

    def _rows(self) -> Iterator[Array]:
        """Masks for those along the last axis that have enough elements here to be judged alone."""
        rows = self._at // max(self._shape[-1], 1) if self._shape else self._at
        numbers, counts = np.unique(rows, return_counts=True)
        return (rows == number for number in numbers[counts >= _MIN_ELEMENTS])

    def _errors(self, expected: Array) -> Array:
        return np.asarray(np.nan_to_num(self._got - self._of(expected)))

    def typical_error(self, expected: Array) -> float:
        return float(np.median(np.abs(self._errors(expected)))) if self._at.size else 0.0

    def is_closer(self, expected: Array, other: Array, times: float = 1) -> bool:
        """A sign test: whether clearly more than half of the elements are so many times closer to `expected`."""
        first, second = (np.abs(self._errors(values)) for values in (expected, other))
        differ = first != second
        if not differ.any():
            return False
        return bool(np.mean(times * first[differ] < second[differ]) >= min(3 / 4, 1 / 2 + 2 / math.sqrt(differ.sum())))

    def slack_for(self, expected: Array, bound: Array, slack: Array, margin: float = _MARGIN) -> Array | None:
        """As much of the slack beyond `bound` as the errors show a need for. None if they are not those of rounding.

        The need is `margin` times the errors' upper quartile.
        """
        errors, whole = self._errors(expected), self._of(bound) + self._of(slack)
        shares = np.nan_to_num(errors / whole).clip(-1, 1)  # those beyond the bound are wrong anyway
        # Where terms have one sign, so may their roundings.
        if not shares.size or _is_above(shares, _MAX_BIASED_RMS, 4) or _is_above(shares[self._cancels], _MAX_RMS, 1.5):
            return None
        patterns = (np.nan_to_num(pattern / whole)[self._cancels] for pattern in (self._want, 1))
        if any(_is_systematic(shares[self._cancels], pattern) for pattern in patterns):
            return None
        if self._is_informative.sum() < _MIN_ELEMENTS:
            return slack
        # A kernel treats all elements alike, so one that is exact on most gets no slack for the rest.
        needed = margin * float(np.quantile(np.abs(shares[self._is_informative]), 3 / 4))
        rows = (np.abs(shares[row & self._cancels]) for row in self._rows())
        if not needed or any(row.size >= _MIN_ELEMENTS and np.median(row) > min(needed, 1) / 4 for row in rows):
            return None
        return np.asarray(min(needed, 1) * slack)


def _rms(values: Array) -> float:
    return math.sqrt(np.mean(values**2))


def _is_above(shares: Array, limit: float, luck: float) -> bool:
    """Few elements may be unlucky together."""
    return bool(shares.size) and _rms(shares) > limit * (1 + luck / math.sqrt(shares.size))


def _is_systematic(shares: Array, pattern: Array) -> bool:
    """Whether much of the error follows the pattern, and not by chance."""
    if not pattern.any():
        return False
    pattern = pattern.clip(*np.quantile(np.abs(pattern), 0.95) * np.array([-1, 1]))  # so that no few elements decide
    size = _rms(pattern)
    part = float(np.mean(shares * pattern)) / size if size else 0.0
    rest = math.sqrt(max(_rms(shares) ** 2 - part**2, 0))
    return shares.size >= 8 and abs(part) > _MAX_SYSTEMATIC + _SIGNIFICANT * rest / math.sqrt(shares.size)
