"""Describes patterns in a mismatch. A hint is a checked fact about the tensors, never a guess at the cause."""

from collections.abc import Iterator

import numpy as np

from gpuonnx.analysis.numerics.compare import Mismatch
from gpuonnx.analysis.numerics.metrics import is_numeric, typical_size, widened
from gpuonnx.graph.values import FLOATS, HALF_FLOATS, Array, DType, limits
from gpuonnx.text import count, shape_text

# A region is named only if this much of it is wrong. Not all: a dropped write is right wherever the reference is 0.
_MIN_WRONG_SHARE = 0.4
# A shorter run of right elements at the start is likely to be chance.
_MIN_PREFIX = 16
# A scale, offset or reordering must account for all but this share of the error.
_MAX_UNEXPLAINED = 0.1
_MIN_SAMPLES = 3


def hints(mismatch: Mismatch) -> list[str]:
    got, expected, wrong = mismatch.got, mismatch.expected, mismatch.wrong
    if not (is_numeric(got) and is_numeric(expected)):
        return []
    with np.errstate(all="ignore"):
        if wrong is None:
            return list(_wrong_shape_or_dtype(got, expected))
        return [*_locations(wrong), *_values(got, expected, wrong)]


def _wrong_shape_or_dtype(got: Array, expected: Array) -> Iterator[str]:
    if got.size == expected.size > 0 and _fit_float64(got, expected):
        have, want, rounding = widened(got).ravel(), widened(expected).ravel(), _rounding(expected.dtype)
        if _close(have, want, rounding):
            yield f"The values are right, and only the {'dtype' if got.shape == expected.shape else 'shape'} is wrong."
        elif _close(np.sort(have), np.sort(want), rounding):
            yield "These are the right values in another order."


def _locations(wrong: Array) -> Iterator[str]:
    total = int(wrong.sum())
    if total == wrong.size:
        return
    if total == 1:
        yield f"Only the element at {shape_text(np.argwhere(wrong)[0])} is wrong."
        return
    along_axes = list(_along_axes(wrong, total))
    yield from along_axes or _edges(wrong, total)
    first = int(wrong.argmax())
    rest = wrong.size - first
    if first and total == rest:
        yield f"Everything from flat index {first:,} on is wrong, and everything before it is right."
    elif first >= _MIN_PREFIX and total >= _MIN_WRONG_SHARE * rest and not along_axes:
        yield f"Everything before flat index {first:,} is right. From there on, {total:,} of {rest:,} are wrong."


def _along_axes(wrong: Array, total: int) -> Iterator[str]:
    hits = [np.flatnonzero(wrong.any(tuple(set(range(wrong.ndim)) - {axis}))) for axis in range(wrong.ndim)]
    if total < _MIN_WRONG_SHARE * np.prod([hit.size for hit in hits]):
        return
    for axis, (hit, size) in enumerate(zip(hits, wrong.shape, strict=True)):
        noun = _noun(axis, wrong.ndim)
        if hit.size == size or (wrong.ndim == 1 and total == size - hit[0]):
            continue
        if hit.size == size - hit[0]:
            yield f"Errors lie only in the last {_several(hit.size, noun)} of {size:,} (axis {axis})."
        elif hit.size == 1:
            yield f"Errors lie only in one {noun} of {size:,}: index {hit[0]} of axis {axis}."
        elif hit.size == hit[-1] + 1:
            yield f"Errors lie only in the first {_several(hit.size, noun)} of {size:,} (axis {axis})."


def _edges(wrong: Array, total: int) -> Iterator[str]:
    """Detects errors in only the last rows and columns, as a kernel that mishandles partial tiles causes."""
    if wrong.ndim < 2:
        return
    plane = np.asarray(wrong.reshape(-1, *wrong.shape[-2:]).any(0))
    height, width = plane.shape
    rows = height - int(plane[:, 0].argmax())
    columns = width - int(plane[0].argmax())
    inner = plane[: height - rows, : width - columns]
    is_filled = total >= _MIN_WRONG_SHARE * wrong.size * (1 - inner.size / plane.size)
    if inner.size >= plane.size / 4 and not inner.any() and is_filled:
        yield f"Errors lie only in the last {_several(rows, 'row')} and the last {_several(columns, 'column')}."


def _noun(axis: int, rank: int) -> str:
    if rank == 1:
        return "element"
    return {rank - 1: "column", rank - 2: "row"}.get(axis, "channel" if axis == 1 else "slice")


def _several(number: int, noun: str) -> str:
    return noun if number == 1 else count(number, noun)


def _values(got: Array, expected: Array, wrong: Array) -> Iterator[str]:
    have, want, rounding = widened(got[wrong]), widened(expected[wrong]), _rounding(expected.dtype)
    if not widened(got).any():
        yield "The output is all zeros."
    elif have.size < 2:
        return
    elif np.isnan(have).all():
        yield "Every wrong value is NaN."
    elif (got[wrong] == got[wrong][0]).all():
        yield f"Every wrong value is {got[wrong][0]!s}."
    elif not (np.isfinite(have).all() and np.isfinite(want).all() and _fit_float64(got, expected)):
        return
    elif pattern := _reordering(got, expected, have, want, rounding) or _scale_or_offset(have, want, rounding):
        yield pattern
    else:
        yield from _row_factors(widened(got), widened(expected), wrong, rounding)


def _reordering(got: Array, expected: Array, have: Array, want: Array, rounding: float) -> str:
    # Equal sums are a quick test that spares most tensors the sort.
    if abs(have.sum() - want.sum()) > (rounding + 1e-12) * (np.abs(want).sum() + want.size * typical_size(want)):
        return ""
    if not _explains(np.sort(have), np.sort(want), have - want, rounding):
        return ""
    if got.ndim > 1 and _close(widened(got).ravel(), widened(expected).swapaxes(-1, -2).ravel(), rounding):
        return "These are the right values in another order: the last two axes are transposed."
    return "These are the right values in another order."


def _scale_or_offset(have: Array, want: Array, rounding: float) -> str:
    if have.size < _MIN_SAMPLES or want.min() == want.max():  # then a factor and an offset would both fit
        return ""
    factor, offset = np.vdot(have, want) / np.vdot(want, want), np.median(have - want)
    if _explains(have, factor * want, have - want, rounding):
        return f"Every wrong value is the right one times a constant factor, {factor:.6g}."
    if _explains(have, want + offset, have - want, rounding):
        return f"Every wrong value is the right one plus a constant, {offset:.6g}."
    return ""


def _row_factors(got: Array, expected: Array, wrong: Array, rounding: float) -> Iterator[str]:
    """Detects a separate scale factor for each row, as a wrong sum or norm causes."""
    if got.ndim < 2 or got.shape[-1] < _MIN_SAMPLES:
        return
    have, want = got[wrong.any(-1)], expected[wrong.any(-1)]
    factors = (have * want).sum(-1, keepdims=True) / (want * want).sum(-1, keepdims=True)
    has_enough_samples = np.median(np.count_nonzero(want, axis=-1)) >= _MIN_SAMPLES
    if has_enough_samples and _explains(have, factors * want, have - want, rounding):
        yield (
            "Each wrong row (along the last axis) is the right one times a factor of its own, "
            f"from {factors.min():.6g} to {factors.max():.6g}."
        )


def _fit_float64(*tensors: Array) -> bool:
    """Whether float64 represents every element exactly, which large integers prevent."""
    return all(values.dtype.kind not in "iu" or np.abs(widened(values)).max() < 2**53 for values in tensors)


def _explains(have: Array, predicted: Array, error: Array, rounding: float) -> bool:
    residue = np.abs(have - predicted).max()
    return _close(have, predicted, rounding) and bool(residue <= _MAX_UNEXPLAINED * np.abs(error).max())


def _close(have: Array, want: Array, rounding: float) -> bool:
    return bool(np.isclose(have, want, rounding, rounding * typical_size(want), equal_nan=True).all())


def _rounding(dtype: DType) -> float:
    if dtype not in FLOATS:
        return 0.0
    return limits(dtype)[0] * (2 if dtype in HALF_FLOATS else 64)
