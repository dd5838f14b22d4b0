"""The energy of a tensor and of its error, which add up over samples into an SQNR."""

import math
from dataclasses import dataclass

import numpy as np

from gpuonnx.analysis.numerics.chunks import chunk_values
from gpuonnx.analysis.numerics.metrics import is_numeric, widened
from gpuonnx.graph.values import Array, Value, is_float, same

# Attention masks lie below this. Converters and exporters swap one such value for another, to no effect.
MASK = -9e3
_MASK_GAP = 100
# A float32 layer whose error is below this is right, whatever it computes.
ROUNDING = 8 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Noise:
    """Sums of squares. Values that are not floats count 1 for each element, and 1 for each that differs."""

    signal: float = 0.0
    noise: float = 0.0

    def __add__(self, other: "Noise") -> "Noise":
        return Noise(self.signal + other.signal, self.noise + other.noise)

    @property
    def error(self) -> float:
        """The norm of the difference over the norm of the right result."""
        return math.sqrt(self.noise / self.signal) if self.signal else math.inf if self.noise else 0.0


def sqnr(error: float) -> float:
    """A relative error in decibels: infinite for none."""
    return -20 * math.log10(error) + 0.0 if error else math.inf


def noise_of(got: Value, want: Value) -> Noise:
    if isinstance(got, list) and isinstance(want, list) and len(got) == len(want):
        return sum(map(noise_of, got, want), Noise())
    if not (is_numeric(got) and is_numeric(want) and got.shape == want.shape):
        return Noise(1, 0 if same(got, want) else math.inf)
    if not is_float(want):
        return Noise(want.size, int(np.count_nonzero(got != want)))
    return sum(map(_of_floats, chunk_values(got), chunk_values(want)), Noise())


def finite_noise_of(got: Value, want: Value) -> Noise:
    """Only where the right value is finite. Integers hold no NaN or Inf, which says nothing of their precision."""
    if not _are_alike_floats(got, want) or (is_finite := np.isfinite(want)).all():
        return noise_of(got, want)
    return noise_of(got[is_finite], want[is_finite])


def with_nans_of(want: Value, got: Value) -> Value:
    """`got` with NaN wherever the reference has it, since there is no right value to lose. Else `got` itself."""
    if not _are_alike_floats(got, want) or not (is_lost := np.isnan(want) & ~np.isnan(got)).any():
        return got
    return np.where(is_lost, want, got)


def _are_alike_floats(got: Value, want: Value) -> bool:
    return is_float(got) and is_float(want) and got.shape == want.shape


def _of_floats(got: Array, want: Array) -> Noise:
    have, right = widened(got), widened(want)
    if not (right.min(initial=0) > MASK and right.max(initial=0) < np.inf):
        is_low, others = right <= MASK, np.abs(right[(right > MASK) & np.isfinite(right)])
        are_masks = -right[is_low].max(initial=-np.inf) > _MASK_GAP * (others.mean() if others.size else 0)
        agree = (is_low & (have <= MASK) & are_masks) | (np.isinf(right) & (have == right))
        agree |= np.isnan(right) & np.isnan(have)
        have, right = have[~agree], right[~agree]
    signal, noise = float(np.square(right).sum()), float(np.square(have - right).sum())
    return Noise(signal, noise) if math.isfinite(signal + noise) else Noise(1, math.inf)
