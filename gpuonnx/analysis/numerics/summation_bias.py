"""The rounding bias of a sum whose terms repeat: their roundings all go one way, where those of other sums cancel."""

import math
from collections.abc import Sequence

import numpy as np

from gpuonnx.analysis.numerics.metrics import widened
from gpuonnx.graph.values import Array

_MAX_BIAS = 2.0**-11  # in any order; with the usual bound, still under 0.1%
_MAX_SEQUENTIAL_BIAS = 2.0**-7  # a sum that loses more has stalled
_ACCUMULATORS = (1, 2, 4, 8, 16)  # among which a kernel may share a sum
_MAX_DISTINCT = 256
_MIN_LENGTH, _MAX_LENGTH = 32, 4096  # of the runs of values that are sampled
_ALIKE_BITS = 11  # a long sum rounds values that share these bits alike
_SINGLE_BITS = 24


def bias_bound(terms: float, operands: Sequence[Array], eps: float, are_factors: bool) -> float:
    """The relative error that like terms may add to a running sum, in any order.

    Each of `d` distinct terms is always rounded the same way, so the random walk has `d` steps of `terms / d`
    roundings. The terms are products of the operands if those `are_factors`, and else some function of them.
    """
    runs = [_most_repetitive_run(operand) for operand in operands]
    distinct = math.prod(map(_distinct, runs))
    if not runs or distinct > _MAX_DISTINCT:
        return 0.0
    if are_factors and sum(map(_bits, runs)) + math.log2(terms) <= _SINGLE_BITS:
        return 0.0  # as for a sum of ones, nothing is rounded
    return min(terms * eps / 4 * min(1, 2 / math.sqrt(distinct)), _MAX_BIAS)


def sequential_biases(terms: float, factors: Sequence[Array]) -> list[float]:
    """The relative errors of plain float32 loops over such terms, where they are beyond `bias_bound`."""
    runs = [_most_repetitive_run(factor) for factor in factors]
    if not runs or math.prod(map(_distinct, runs)) > _MAX_DISTINCT:
        return []
    products = math.prod((np.resize(run, round(terms)) for run in runs), start=np.ones(1)).astype(np.float32)
    exact = products.sum(dtype=np.float64)
    totals = [
        sum(float(np.cumsum(part)[-1]) for part in np.array_split(products, n) if part.size) for n in _ACCUMULATORS
    ]
    biases = [float(total / exact - 1) for total in totals] if exact else []
    return [bias for bias in biases if _MAX_BIAS < abs(bias) <= _MAX_SEQUENTIAL_BIAS]


def _most_repetitive_run(operand: Array) -> Array:
    """The first values, or those along one axis through the tensor's middle."""
    middle = [size // 2 for size in operand.shape]
    lines = [
        operand[(*middle[:axis], slice(_MAX_LENGTH), *middle[axis + 1 :])]
        for axis, size in enumerate(operand.shape)
        if size >= _MIN_LENGTH and operand.size
    ]
    first, *others = (run[np.isfinite(run)] for run in map(widened, [operand.flat[:_MAX_LENGTH], *lines]))
    return np.asarray(min([first, *(run for run in others if np.count_nonzero(run) >= _MIN_LENGTH)], key=_distinct))


def _distinct(run: Array) -> float:
    """How many equally common values would repeat as often as its nonzero ones do."""
    fractions, exponents = np.frexp(values := run[run != 0])
    counts = np.unique(np.ldexp(np.round(fractions * 2**_ALIKE_BITS), exponents), return_counts=True)[1]
    pairs = float((counts * (counts - 1)).sum())
    return values.size * (values.size - 1) / pairs if pairs else 1 if values.size == 1 else math.inf


def _bits(run: Array) -> int:
    """How many bits hold all the values in fixed point."""
    scaled = np.ldexp(run, -np.frexp(np.abs(run).max(initial=0))[1])
    return next((bits for bits in range(_SINGLE_BITS) if not (np.ldexp(scaled, bits) % 1).any()), _SINGLE_BITS)
