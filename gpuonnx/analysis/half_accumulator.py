"""The errors of a sum that is kept in half precision. docs/verdicts.md gives the reasons.

Such a sum is legal, and needs room in which real faults would fit. But the accumulator's type belongs to the kernel
and shows all over its result, so the room goes only to a result that looks as if it had one.
"""

import math
from dataclasses import dataclass

import numpy as np

from gpuonnx.analysis.measures import distance, sizes_of
from gpuonnx.graph.values import Array, limits

_MOST_DRIFT = 1 / 32  # a running sum that loses more has stalled, or is too long for its type
_SAMPLE = 1 << 14
_LEAST_WITNESSES = 32


@dataclass(frozen=True)
class HalfSum:
    expected: Array
    terms: float
    magnitudes: Array  # for each element, the sum of its terms' sizes
    norms: Array  # and the root of the sum of their squares

    def room(self) -> Array:
        """Each partial sum is rounded. They are about as large as the result, or as the terms' norm."""
        eps, tiny, _ = limits(self.expected.dtype)
        walk = math.sqrt(self.terms) * eps
        partial_sums = sizes_of(self.expected) + self.norms
        return np.asarray(eps * self.magnitudes + min(walk, _MOST_DRIFT) * partial_sums + walk * tiny, np.float64)

    def explains(self, got: Array, bound: Array) -> bool:
        """Whether the errors as a whole are those of such a sum. `bound` includes the room."""
        at = self._independent_elements()
        gap, magnitudes = distance(got.flat[at], self.expected.flat[at]), self.magnitudes.flat[at]
        # A witness has many terms that do not add up exactly. Half precision seldom gets one right to the last bit.
        is_witness = (magnitudes > 3 * self.norms.flat[at]) & (magnitudes.astype(got.dtype) != magnitudes)
        if is_witness.sum() >= _LEAST_WITNESSES and np.mean(gap[is_witness] == 0) >= 3 / 4:
            return False
        # The bound is there for the unluckiest element, four deviations out. Those beyond it are wrong anyway.
        shares = np.fmin(gap / bound.flat[at], 1)
        return math.sqrt(np.mean(shares**2)) <= 1 / 4 + 1 / math.sqrt(at.size)

    def _independent_elements(self) -> Array:
        """Flat positions. Elements with the same terms, as over a plain background, err alike and count once."""
        size = self.expected.size
        at = np.arange(size) if size <= _SAMPLE else np.random.default_rng(0).integers(size, size=_SAMPLE)
        return np.asarray(at[np.unique(self.magnitudes.flat[at], return_index=True)[1]])
