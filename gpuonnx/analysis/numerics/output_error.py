"""How far a model's outputs are from the right ones."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gpuonnx.analysis.numerics.chunks import chunk_values
from gpuonnx.analysis.numerics.metrics import is_numeric, mask_values, widened
from gpuonnx.graph.values import FLOATS, Array, Value, dtype_name, limits, same
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count

FAR = 0.1  # an error that no user would take for rounding
_SMALL = 1 << 16
_LEAST_NORM, _MOST_NORM = 1e-50, 9e3  # no square of an error underflows, and no value is a mask


@dataclass(frozen=True)
class OutputError:
    output: str
    error: float = math.nan  # the difference's norm over the right result's; for integers, the share that differs
    cosine: float = math.nan
    nonfinite: int = 0  # elements that are NaN or Inf where the right ones are finite
    is_against_float64: bool = False  # and not against the CPU's run in the model's own types
    excuse: str = ""  # why a large error is not a finding, as a clause

    @property
    def is_far(self) -> bool:
        return self.error > FAR


def output_errors(record: RunRecord, right: RunRecord) -> list[OutputError]:
    """An output that either run lacks has an error of NaN."""
    return [
        measure(name, record.value(name), right.value(name))
        if record.has(name) and right.has(name)
        else OutputError(name)
        for name in record.graph.outputs
    ]


def distance_text(row: OutputError, right: str) -> str:
    """The end of a sentence about the output, such as "is off by 0.2 from the CPU". `right` names the other run."""
    if row.nonfinite:
        return f"is NaN or Inf in {count(row.nonfinite, 'element')} where {right} is finite"
    if math.isinf(row.error):
        return f"is nothing like that of {right}: it differs in shape, or where that is zero or not finite"
    cosine = "" if math.isnan(row.cosine) else f" (cosine {row.cosine:.6f})"
    return f"is off by {row.error:.2g} from {right}{cosine}" if row.error else f"equals that of {right}"


def error_of(got: Value, right: Value) -> float:
    return 0.0 if same(got, right) else measure("", got, right).error


def measure(name: str, got: Value, right: Value) -> OutputError:
    """A sequence or a map counts as one tensor. `right` may have a wider type."""
    pairs = list(_arrays(got, right))
    if not all(
        isinstance(value, np.ndarray) and np.shape(have) == np.shape(want)
        for have, want in pairs
        for value in (have, want)
    ):
        return OutputError(name, 0.0 if same(got, right) else math.inf)
    numeric = [(have, want) for have, want in pairs if is_numeric(have) and is_numeric(want)]
    with np.errstate(all="ignore"):
        error, cosine, nonfinite = _by_norm(numeric)
    if len(numeric) < len(pairs) or not any("float" in dtype_name(have.dtype) for have, _ in pairs):
        error = sum(int(np.sum(have != want)) for have, want in pairs) / max(sum(have.size for have, _ in pairs), 1)
    return OutputError(name, error, cosine, nonfinite)


def _arrays(got: Value, right: Value) -> Iterator[tuple[Value, Value]]:
    if isinstance(got, list) and isinstance(right, list) and len(got) == len(right):
        for pair in zip(got, right, strict=True):
            yield from _arrays(*pair)
    elif isinstance(got, Mapping) and isinstance(right, Mapping) and got.keys() == right.keys():
        yield np.array([got[key] for key in right]), np.array(list(right.values()))
    else:
        yield got, right


def _by_norm(pairs: Sequence[tuple[Array, Array]]) -> tuple[float, float, int]:
    """The error, the cosine and the number of stray NaNs and infinities."""
    compared, nonfinite, is_comparable = [], 0, True
    for got, right in pairs:
        if plain := _plain_norms(got, right):
            compared.append(plain)
            continue
        masks = mask_values(right)
        for have, want, is_mask in zip(chunk_values(got), chunk_values(right), chunk_values(masks), strict=True):
            have, want = _without_agreed_extremes(have, want, is_mask)
            nonfinite += int((~np.isfinite(have) & np.isfinite(want)).sum())
            is_comparable &= bool(np.isfinite(have).all() and np.isfinite(want).all())
            compared.append(_Norms.of(have, want))
    if not is_comparable:
        return math.inf, math.nan, nonfinite
    own, scale, gap = (math.hypot(*(getattr(each, name) for each in compared)) for name in ("own", "right", "gap"))
    if not gap:
        return 0.0, 1.0 if pairs else math.nan, 0
    error = np.nan_to_num(np.divide(gap, scale), nan=np.inf, posinf=np.inf)
    cosine = sum(each.cosine * np.divide(each.own, own) * np.divide(each.right, scale) for each in compared)
    return float(error), float(np.clip(cosine, -1, 1)), 0


def _plain_norms(got: Array, right: Array) -> "_Norms | None":
    """A shortcut for a small float tensor whose values are all moderate, such as each part of a cache."""
    if got.dtype not in FLOATS or not 0 < got.size <= _SMALL:
        return None
    have, want = widened(got).ravel(), widened(right).ravel()
    own, scale = math.sqrt(have @ have), math.sqrt(want @ want)
    if not (_LEAST_NORM < own < _MOST_NORM and _LEAST_NORM < scale < _MOST_NORM):
        return None
    gap = have - want
    return _Norms(own, scale, math.sqrt(gap @ gap), float(have @ want) / own / scale)


def _without_agreed_extremes(got: Array, right: Array, is_mask: Array) -> tuple[Array, Array]:
    """In float64. Masks would swamp the norm, and saturation is the only way for a type to hold what is beyond it."""
    have, want = widened(got), widened(right)
    is_left_out = ~np.isfinite(want) & ((have == want) | (np.isnan(have) & np.isnan(want)))
    if got.dtype in FLOATS:
        largest = limits(got.dtype)[2]
        is_left_out |= (np.abs(have) == largest) & (want * np.sign(have) >= largest)
        is_left_out |= is_mask & ((np.abs(have - want) <= np.abs(want) / 100) | ((want < -largest) & (have == -np.inf)))
    return have[~is_left_out], want[~is_left_out]


class _Norms(NamedTuple):
    own: float
    right: float
    gap: float
    cosine: float

    @classmethod
    def of(cls, have: Array, want: Array) -> Self:
        own, right = _norm(have), _norm(want)
        return cls(own, right, _norm(have - want), float(((have / own) * (want / right)).sum()) if own and right else 0)


def _norm(values: Array) -> float:
    peak = float(np.abs(values).max(initial=0))
    return peak * math.sqrt(np.square(values / peak).sum()) if peak else 0.0
