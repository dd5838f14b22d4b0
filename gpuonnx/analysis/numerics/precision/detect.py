"""Finds the lower precision that a result was computed in, among those allowed for its provider.

Where that arithmetic can be emulated, the emulation is the reference and the bound stays as tight as ever. Where it
cannot, the bound gets slack that could hide real faults, so the errors as a whole must look like rounding too.
docs/precision.md gives the reasons.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuonnx.analysis.numerics.bounds import Bounds
from gpuonnx.analysis.numerics.chunks import chunks
from gpuonnx.analysis.numerics.metrics import distance, sizes_of, typical_size, widened
from gpuonnx.analysis.numerics.operators.table import Kind, is_convolution, longest_sum
from gpuonnx.analysis.numerics.precision.error_statistics import ErrorSample
from gpuonnx.analysis.numerics.precision.formats import FACTOR_BITS, Lowering, as_int8, factor_roundings, int8_steps
from gpuonnx.analysis.numerics.sums import Sum
from gpuonnx.graph.values import HALF_FLOATS, Array, limits

_MAX_DRIFT = 1 / 32  # a half-precision sum that loses more has stalled, or is too long for its type
_INT8_BLOCKS = (128, 32, 64, 16, 256)
_PERTURBED_MARGIN = 32  # a deviation from a few draws is a rough one
_SINGLE_EPS = limits(np.dtype(np.float32))[0]


@dataclass(frozen=True, eq=False)
class Fit:
    """A node's right result in one arithmetic."""

    lowerings: tuple[Lowering, ...]
    expected: Array
    slack: Array | float = 0.0  # what each element gets beyond its basic bound


def exact_fit(
    bounds: Bounds, output: int, got: Array, want: Array, allowed: Collection[Lowering]
) -> tuple[Fit, float] | None:
    """The emulation that explains a float32 sum alone, and its bound ratio. Unlike `find_fit`, in chunks."""
    if bounds.kind != Kind.SUM or output or want.dtype != np.float32:
        return None
    for fit in emulations(bounds.sum, want, allowed):
        largest, gain = 0.0, 0.0
        for chunk in chunks(want.shape):
            have = widened(chunk.of(got))
            gap, bound = np.abs(have - chunk.of(fit.expected)), bounds.basic(want, want.dtype, chunk)
            largest = float((gap / (bound + chunk.of(np.asarray(fit.slack)))).max(initial=largest))
            if not largest <= 1:
                break
            gain += float(np.abs(have - chunk.of(want)).sum() - gap.sum())
        if largest <= 1 and gain >= 0:
            return fit, largest
    return None


def find_fit(bounds: Bounds, output: int, got: Array, want: Array, allowed: Collection[Lowering]) -> Fit:
    """The arithmetic that explains most of `got`, which is beyond its basic bound. By default the node's own."""
    plain = Fit((), want)
    if not allowed or not want.size:
        return plain
    if bounds.kind == Kind.SUM:
        return _SumFitter(bounds, got, want, allowed).best() if output == 0 else plain
    if bounds.kind == Kind.CONTAINS_PRODUCTS:
        return _fit_by_perturbation(bounds, output, got, want, allowed) or plain
    return plain


def emulations(total: Sum, want: Array, allowed: Collection[Lowering]) -> Iterator[Fit]:
    """The node's result with its operands rounded in each way that is allowed."""
    if Lowering.INT8 in allowed and (packed := total.facts.packed):
        x = total.inputs[0]
        for block in dict.fromkeys([*_INT8_BLOCKS, total.node.attributes[packed.block_size_attribute], x.shape[-1]]):
            rounded, flips = as_int8(x, block)
            ties = np.sqrt(total.times_packed_weights(flips**2, np.square)) if flips.any() else 0.0
            yield Fit((Lowering.INT8,), total.with_activations(rounded).astype(want.dtype), 3 * ties)
    for lowering, bits in FACTOR_BITS.items():
        if lowering in allowed and want.dtype == np.float32:
            # Tensor cores truncate their accumulator after every few terms.
            slack = min(total.terms(want) / 8, 2048) * _SINGLE_EPS * sizes_of(want)
            yield from (Fit((lowering,), total.with_factors(rounding), slack) for rounding in factor_roundings(bits))


class _SumFitter:
    def __init__(self, bounds: Bounds, got: Array, want: Array, allowed: Collection[Lowering]) -> None:
        self._sum, self._got, self._want, self._allowed = bounds.sum, got, want, allowed
        self._basic = bounds.basic(want, want.dtype)
        self._is_half = Lowering.HALF_ACCUMULATOR in allowed and want.dtype in HALF_FLOATS
        self._found_sample: ErrorSample | None = None

    def best(self) -> Fit:
        plain, emulated = Fit((), self._want), []
        for fit in emulations(self._sum, self._want, self._allowed):
            # The slack for near ties could admit a result that was never quantized.
            if self._fits(fit) and self._mean_error(fit) <= self._mean_error(plain):
                return fit
            emulated.append(fit)
            if self._is_half and self._sample.is_closer(fit.expected, self._want, times=2):
                break  # no emulation can fit alone, and this one leaves little to explain
            if self._is_half and len(emulated) == 1 and self._fits(summed := self._with_accumulator(plain)):
                return summed  # the usual case, which spares the emulations of rare block sizes
        closest = min([plain, *emulated], key=lambda fit: self._sample.typical_error(fit.expected))
        fit = self._with_accumulator(closest)
        if self._fits(fit) or self._sample.is_closer(closest.expected, self._want):
            return fit
        return next(self._unemulated(), None) or (fit if closest is plain else self._with_accumulator(plain))

    def _fits(self, fit: Fit) -> bool:
        return bool((distance(self._got, fit.expected) <= self._basic + fit.slack).all())

    def _mean_error(self, fit: Fit) -> float:
        return float(np.mean(np.nan_to_num(distance(self._got, fit.expected), posinf=0)))

    @property
    def _sample(self) -> ErrorSample:
        if self._found_sample is None:
            magnitudes, norms = self._sum.magnitudes(), self._sum.norms(self._want)
            self._found_sample = ErrorSample(self._got, self._want, magnitudes, norms)
        return self._found_sample

    def _with_accumulator(self, fit: Fit) -> Fit:
        if not self._is_half:
            return fit
        slack = self._sample.slack_for(fit.expected, self._basic + fit.slack, self._accumulator_slack())
        if slack is None:
            return fit
        return replace(fit, lowerings=(*fit.lowerings, Lowering.HALF_ACCUMULATOR), slack=fit.slack + slack)

    def _accumulator_slack(self) -> Array:
        """Each partial sum is rounded. They are about as large as the result, or as the terms' norm."""
        eps, tiny, _ = limits(self._want.dtype)
        walk = math.sqrt(self._sum.terms(self._want)) * eps
        partial_sums = sizes_of(self._want) + self._sum.norms(self._want)
        slack = 2 * eps * self._sum.magnitudes() + min(walk, _MAX_DRIFT) * partial_sums + walk * tiny
        return np.asarray(slack, np.float64)

    def _unemulated(self) -> Iterator[Fit]:
        """For kernels that round something other than the operands, or round them in a way of their own."""
        for lowering, slack in self._rounding_slacks():
            both = slack + self._accumulator_slack() if self._is_half else slack
            if (granted := self._sample.slack_for(self._want, self._basic, both)) is not None:
                yield Fit((lowering,), self._want, granted)

    def _rounding_slacks(self) -> Iterator[tuple[Lowering, Array]]:
        """Eight standard deviations of the error that rounded operands give."""
        node, inputs = self._sum.node, self._sum.inputs
        for lowering, bits in FACTOR_BITS.items():
            if lowering in self._allowed and self._want.dtype == np.float32:
                norms = self._sum.norms(self._want)
                if is_convolution(node) and max(inputs[1].shape[2:], default=1) > 1:
                    # Winograd and FFT round transformed values, whose errors are larger and spread to neighbours.
                    norms = 2 * (norms + typical_size(norms))
                yield lowering, 2.5 * 2.0**-bits * norms
        if Lowering.OTHER_INT8 in self._allowed:
            variances = np.minimum(int8_steps(inputs[0], inputs[0].shape[-1]) ** 2 / 12, sizes_of(inputs[0]) ** 2)
            yield Lowering.OTHER_INT8, 8 * np.sqrt(self._sum.times_packed_weights(variances, np.square))


def _fit_by_perturbation(
    bounds: Bounds, output: int, got: Array, want: Array, allowed: Collection[Lowering]
) -> Fit | None:
    """Attention and the like pass their products through a function, which may magnify their errors."""
    for lowering in filter(allowed.__contains__, Lowering):
        if size := relative_noise(lowering, want.dtype, longest_sum(bounds.node, bounds.inputs)):
            slack = 8 * bounds.deviation(output, want, size) + 2 * size * (sizes_of(want) + typical_size(want))
            granted = ErrorSample(got, want).slack_for(want, bounds.basic(want, want.dtype), slack, _PERTURBED_MARGIN)
            if granted is not None:
                return Fit((lowering,), want, granted)
    return None


def relative_noise(lowering: Lowering, dtype: np.dtype, terms: float) -> float:
    """About how far this arithmetic moves a sum of products of that type, relative to its size."""
    if lowering == Lowering.HALF_ACCUMULATOR:
        return min(math.sqrt(terms) * limits(dtype)[0], _MAX_DRIFT) / 4 if dtype in HALF_FLOATS else 0.0
    if lowering in FACTOR_BITS:
        return 2.0 ** -FACTOR_BITS[lowering] / 2 if dtype == np.float32 else 0.0
    return 1 / 128 if lowering in (Lowering.INT8, Lowering.OTHER_INT8) else 0.0
