"""The terms of a node that is a sum of products, for the bounds that depend on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpuonnx.analysis.numerics.metrics import is_finite, sizes_of, widened
from gpuonnx.analysis.numerics.operators.table import Kind, facts_of
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value, as_float32, is_float, is_half
from gpuonnx.runtime.provider.reference import Reference

Change = Callable[[Array], Array]

# The roundings of a sum whose terms repeat all go one way, where those of other sums cancel.
_MAX_BIAS = 2.0**-11  # in any order; with the usual bound, still under 0.1%
_MAX_SEQUENTIAL_BIAS = 2.0**-7  # a sum that loses more has stalled
_ACCUMULATORS = (1, 2, 4, 8, 16)  # among which a kernel may share a sum
_MAX_DISTINCT = 256
_MIN_LENGTH, _MAX_LENGTH = 32, 4096  # of the runs of values that are sampled
_ALIKE_BITS = 11  # a long sum rounds values that share these bits alike
_SINGLE_BITS = 24


class Sum:
    """One such node on one set of inputs. Each quantity is the node itself, computed on changed inputs."""

    def __init__(self, node: Node, inputs: Sequence[Value], reference: Reference) -> None:
        self.node, self.inputs, self.facts = node, inputs, facts_of(node)
        self._reference = reference
        self._found: dict[int, Array] = {}  # in Python 3.11, a cached_property holds one lock for all threads

    @property
    def factors(self) -> list[Array]:
        """The inputs that are multiplied, or the one that is summed."""
        return [value for at, value in enumerate(self.inputs) if self._is_factor(at)]

    def _is_factor(self, at: int) -> bool:
        return is_float(self.inputs[at]) and (self.facts.factors is None or at in self.facts.factors)

    def terms(self, result: Array) -> float:
        """How many terms each element's sum has."""
        return max(self.facts.terms(self.node, self.inputs, result), 1)

    def magnitudes(self) -> Array:
        """|A|·|B|: for each element, the sum of its terms' sizes."""
        return self._of_sizes(1)

    def norms(self, result: Array) -> Array:
        """For each element, the root of the sum of its terms' squares."""
        if self.facts.has_positive_terms:
            return np.asarray(self.magnitudes() / math.sqrt(self.terms(result)))
        if 0 not in self._found:
            weight = 1 / self.terms(result) if self.facts.is_mean else 1
            self._found[0] = np.asarray(np.sqrt(weight * self._of_sizes(2)))
        return self._found[0]

    def with_factors(self, change: Change) -> Array:
        """The result in float32, with `change` applied to each factor. A bias stays as it is."""
        inputs = [_single(value) for value in self.inputs]
        if self.facts.packed:
            return self._packed_result(inputs, change(inputs[0]), change)
        inputs = [change(value) if self._is_factor(at) else value for at, value in enumerate(inputs)]
        return np.asarray(self._reference.execute(self.node, inputs)[0])

    def with_activations(self, x: Array) -> Array:
        """The result in float32 for another first input."""
        return np.asarray(self._reference.execute(self.node, [x, *map(_single, self.inputs[1:])])[0])

    def times_packed_weights(self, x: Array, change: Change) -> Array:
        assert self.facts.packed
        return self.facts.packed.multiply(self.node, self.inputs, x, change)

    def _packed_result(self, inputs: Sequence[Value], x: Array, change: Change) -> Array:
        bias = dict(enumerate(inputs)).get(self.facts.packed.bias_input) if self.facts.packed else None
        return np.asarray(self.times_packed_weights(x, change) + (0 if bias is None else bias))

    def _of_sizes(self, power: int) -> Array:
        if power not in self._found:
            # The squares of float16 values fit in float32, and those of other types may not.
            is_wide = power > 1 and any(value.dtype != np.float16 for value in self.factors)
            sizes = [_powered(value, power, is_wide) for value in self.inputs]
            if self.facts.packed:
                self._found[power] = self._packed_result(sizes, sizes[0], np.square if power > 1 else np.abs)
            else:
                self._found[power] = self._linear(sizes, power)
        return self._found[power]

    def _linear(self, sizes: Sequence[Value], power: int) -> Array:
        """The node without its activation, and with positive coefficients."""
        node = self.node
        if self.facts.kind == Kind.SUM and (node.source or self.facts.unfused):
            kept = {name: value for name, value in node.source.items() if not name.startswith("activation")}
            node = replace(node, source=kept)
            if self.facts.unfused:
                node = replace(node, domain="", op_type=self.facts.unfused)
            given = [name for name in ("alpha", "beta") if name in node.source]
            node = node.with_attributes(**{name: abs(node.attributes[name]) ** power for name in given})
        if not any(is_float(value) and value.dtype == np.float64 for value in sizes):
            found = self._reference.execute(node, sizes)[0]
            if is_finite(found):
                return np.asarray(found)
        return np.asarray(self._reference.execute_fp64(node, sizes)[0])


def _powered(value: Value, power: int, is_wide: bool) -> Value:
    if not is_float(value):
        return value
    sizes = sizes_of(value)
    if is_wide and not 1e-6 < sizes.max(initial=0) < 1e6:  # the squares may not fit in float32
        sizes = widened(sizes)
    return np.asarray(sizes if power == 1 else sizes**power)


def _single(value: Value) -> Value:
    return as_float32(value) if is_half(value) else value


def bias_bound(terms: float, operands: Sequence[Array], eps: float, are_factors: bool) -> float:
    """The relative error that similar terms may add to a running sum, in any order.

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
    """The relative errors of naive float32 loops over such terms, where they are beyond `bias_bound`."""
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
