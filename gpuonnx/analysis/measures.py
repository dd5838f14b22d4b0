"""How far one tensor is from another."""

import numpy as np

from gpuonnx.graph.values import Array, Value, same

# The additive masks in common use run from -1e4 to the most negative float.
_LEAST_MASK = 9e3
_MASK_GAP = 100
_SURELY_MASK = 1e30
_TINY = float(np.finfo(np.float32).tiny)


def is_numeric(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSUc"


def widened(values: Array) -> Array:
    return np.asarray(values, np.float64)


def mask_values(values: Array) -> Array:
    """Where the float64 tensor holds attention-mask values: hugely negative, and far from all the others."""
    sure = np.asarray(np.abs(values) >= _SURELY_MASK)
    candidates = np.asarray((values <= -_LEAST_MASK) | sure)
    rest = values[~candidates & np.isfinite(values)]
    if rest.size and candidates.any() and np.abs(values[candidates]).min() > _MASK_GAP * _rms(rest):
        return candidates
    return sure


def typical_size(values: Array) -> float:
    """The root mean square of a float64 tensor, without its mask values, NaNs and infinities."""
    if values.size and np.abs(values).max() < _LEAST_MASK:
        return _rms(values)
    return _rms(values[np.isfinite(values) & ~mask_values(values)])


def _rms(values: Array) -> float:
    flat = values.reshape(-1)  # einsum, because BLAS would wake its threads for every tensor
    return float(np.sqrt(np.einsum("i,i", flat, flat) / flat.size)) if flat.size else 0.0


def distance(got: Array, want: Array) -> Array:
    """|got - want| in float64: 0 where both hold the same NaN or infinity, and infinite where only one does."""
    a, b = widened(got), widened(want)
    gap = np.asarray(np.abs(a - b))
    if got.dtype.kind in "iu" and want.dtype.kind in "iu":  # float64 cannot tell large int64s apart
        return np.asarray(np.maximum(gap, got != want))
    if np.isnan(gap).any():
        gap[np.isnan(gap)] = np.inf
        gap[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return gap


def relative_error(got: Value, want: Value) -> float:
    """The largest |got - want| / (|want| + rms(want)). Infinite if the two cannot be compared by element."""
    if same(got, want):
        return 0.0
    if isinstance(got, list) and isinstance(want, list) and len(got) == len(want):
        return max(map(relative_error, got, want))
    if isinstance(got, dict) and isinstance(want, dict) and got.keys() == want.keys():
        return relative_error(np.array([got[key] for key in want]), np.array(list(want.values())))
    if not (is_numeric(got) and is_numeric(want)) or got.shape != want.shape:
        return float("inf")
    exact = widened(want)
    scale = np.where(np.isfinite(exact), np.abs(exact), 0) + (typical_size(exact) + _TINY)
    return float(np.max(distance(got, want) / scale, initial=0))
