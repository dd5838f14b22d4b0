"""How far one tensor is from another."""

import math

import numpy as np

from gpuonnx.analysis.numerics.chunks import chunk_values, chunks
from gpuonnx.graph.values import HALF_FLOATS, Array, Value, as_float32, same

# The additive masks in common use run from -1e4 to the most negative float.
_MIN_MASK = 9e3
_MASK_GAP = 100
_SURELY_MASK = 1e30
_TINY = float(np.finfo(np.float32).tiny)
# Between these, a float32 result has lost nothing to underflow or overflow.
_SAFE_LEAST, _SAFE_MOST = 1e-25, 1e30
_SINGLE = (*HALF_FLOATS, np.dtype(np.float32))


def is_numeric(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSUc"


def widened(values: Array) -> Array:
    return np.asarray(values, np.float64)


def _computable(values: Array) -> Array:
    """In float32 where that holds them exactly, and else in float64."""
    return as_float32(values) if values.dtype in _SINGLE else widened(values)


def is_finite(values: Array) -> bool:
    return all(np.isfinite(part).all() for part in chunk_values(values))


def sizes_of(values: Array) -> Array:
    """|values| in at least float32, with 0 for NaNs and infinities."""
    sizes = np.asarray(np.abs(_computable(values)))
    return sizes if sizes.max(initial=0) < np.inf else np.where(np.isfinite(sizes), sizes, 0)


def mask_values(values: Array) -> Array:
    """Where the float64 tensor holds attention-mask values: hugely negative, and far from all the others."""
    return _may_be_mask(values) if _size_and_masks(values)[1] else np.asarray(np.abs(values) >= _SURELY_MASK)


def furthest(got: Array, want: Array, among: Array | None = None) -> tuple[int, ...]:
    """The index of the largest difference, optionally only among the marked elements."""
    gap = distance(got, want) if among is None else np.where(among, distance(got, want), -1)
    return tuple(int(at) for at in np.unravel_index(gap.argmax(), got.shape))


def typical_size(values: Array) -> float:
    """The root mean square of a tensor, without its mask values, NaNs and infinities."""
    return _size_and_masks(values)[0]


def _may_be_mask(values: Array) -> Array:
    return np.asarray((values <= -_MIN_MASK) | (values >= _SURELY_MASK))


def _size_and_masks(values: Array) -> tuple[float, bool]:
    """The typical size, and whether the values that may be masks are far enough from the others to be masks."""
    plain, maybe_masks, nearest = np.zeros(2), np.zeros(2), math.inf
    with np.errstate(all="ignore"):
        for part in map(_computable, chunk_values(values)):
            tally = _sum_of_squares(part)
            if not (tally[0] < _MIN_MASK**2 or np.abs(part).max() < _MIN_MASK):
                candidates = _may_be_mask(part)
                sizes = np.abs(part[candidates])
                nearest = min(nearest, float(sizes.min(initial=np.inf)))
                maybe_masks += _sum_of_squares(sizes[sizes < _SURELY_MASK])
                tally = _sum_of_squares(part[~candidates & np.isfinite(part)])
            plain += tally
    are_masks = bool(plain[1]) and nearest > _MASK_GAP * math.sqrt(plain[0] / plain[1])
    squares, number = plain if are_masks else plain + maybe_masks
    return math.sqrt(squares / max(number, 1)), are_masks


def _sum_of_squares(values: Array) -> tuple[float, int]:
    """The sum of the squares, and their number. Not by BLAS, which would wake its threads for every tensor."""
    squares = float(np.square(values).sum())
    if squares < _SAFE_LEAST or squares == math.inf:
        squares = float(np.square(widened(values)).sum())
    return squares, values.size


def distance(got: Array, want: Array) -> Array:
    """|got - want| in float64: 0 where both hold the same NaN or infinity, and infinite where only one does."""
    a, b = widened(got), widened(want)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.asarray(np.abs(a - b))
    if got.dtype.kind in "iu" and want.dtype.kind in "iu":  # float64 cannot distinguish large int64s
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
    floor = typical_size(want) + _TINY
    with np.errstate(all="ignore"):
        return max(_largest_error(chunk.of(got), chunk.of(want), floor) for chunk in chunks(got.shape))


def _largest_error(got: Array, want: Array, floor: float) -> float:
    if got.dtype in _SINGLE and want.dtype in _SINGLE and got.ndim and _SAFE_LEAST < floor < _SAFE_MOST:
        exact = _computable(want)
        gap, scale = _computable(got) - exact, np.abs(exact)
        scale += floor
        error = float(np.divide(np.abs(gap, out=gap), scale, out=scale).max(initial=0))
        if _SAFE_LEAST < error < _SAFE_MOST or not gap.any():
            return error
    return float(np.max(distance(got, want) / (widened(sizes_of(want)) + floor), initial=0))
