"""How far each element of a node's result may be from the reference. docs/verdicts.md gives the reasons."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpuonnx.analysis.numerics.chunks import Chunk
from gpuonnx.analysis.numerics.metrics import distance, mask_values, sizes_of, typical_size, widened
from gpuonnx.analysis.numerics.operators.table import Kind, facts_of, kind_of, longest_sum
from gpuonnx.analysis.numerics.sums import Sum, bias_bound, sequential_biases
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import parameter_positions
from gpuonnx.graph.schema import all_attributes
from gpuonnx.graph.values import FLOATS, HALF_FLOATS, Array, DType, Value, is_float, limits
from gpuonnx.runtime.provider.reference import Reference

_DRAWS = 3


def _accumulator_eps(dtype: DType) -> float:
    return min(limits(dtype)[0], limits(np.dtype(np.float32))[0])


def unit(dtype: DType) -> float:
    """The basic relative bound: 16 eps for float32, and 4 eps for float16."""
    return 4 * limits(dtype)[0] + 12 * _accumulator_eps(dtype)


def _drift(terms: float, dtype: DType) -> float:
    """The roundings of a running sum add up as a random walk, not as the textbook worst case."""
    return min(4 * math.sqrt(terms), 2048) * _accumulator_eps(dtype)


def _absolute(scale: Array, typical: float, dtype: DType) -> Array:
    """The error of a difference between values of this size. In half precision it must not swamp the result."""
    half = unit(dtype) * np.minimum(scale, 8 * typical)
    return np.asarray(np.maximum(half, 16 * _accumulator_eps(dtype) * scale))


class Bounds:
    """The bounds of one node on one set of inputs. The costly chunk_values are computed only when asked for."""

    def __init__(self, node: Node, inputs: Sequence[Value], reference: Reference) -> None:
        self.node, self.inputs, self.reference = node, inputs, reference
        self.facts, self.kind = facts_of(node), kind_of(node, reference.declared_kind(node))
        self.sum = Sum(node, inputs, reference)
        self._typical_sizes: dict[int, tuple[float, Array]] = {}  # by id; keeping the array stops its id being reused
        self._found_draws: dict[float, list[list[Value]]] = {}

    def basic(self, result: Array, dtype: DType, chunk: Chunk | None = None) -> Array:
        """The bound of each element of `result`, or of a chunk of it. `result` is a right value of a `dtype` output."""
        chunk = chunk or Chunk(result.shape)
        if dtype not in FLOATS or self.kind == Kind.EXACT:
            return np.zeros(chunk.of(result).shape)
        size = widened(sizes_of(chunk.of(result)))
        eps, tiny, _ = limits(dtype)
        # float16 keeps its subnormals, whose spacing is eps * tiny; wider types may lose theirs.
        floor = 4 * eps * tiny if dtype == np.float16 else tiny
        return np.asarray(self._rounding(size, result, chunk, dtype) + floor)

    def _typical(self, values: Array) -> float:
        if id(values) not in self._typical_sizes:
            self._typical_sizes[id(values)] = typical_size(values), values
        return self._typical_sizes[id(values)][0]

    def _rounding(self, size: Array, result: Array, chunk: Chunk, dtype: DType) -> Array:
        """`size` holds the chunk's magnitudes, and `result` is whole."""
        node, inputs, step = self.node, self.inputs, unit(dtype)
        if self.kind in (Kind.ROUNDED, Kind.SMOOTH):
            return np.asarray(step * size)
        if self.kind == Kind.NEAR_ONE:
            return np.asarray(step * size + _absolute(np.ones(()), self._typical(result), dtype))
        if self.kind == Kind.GATED:
            gate, *others = (widened(sizes_of(chunk.of(value))) for value in inputs if value is not None)
            # Far from zero the gate is exactly 0 or 1.
            gate, others = (sum(others, gate), []) if self.facts.adds_inputs else (gate, others)
            scale = math.prod(others, start=np.minimum(gate, 8))
            return np.asarray(step * size + _absolute(scale, self._typical(result), dtype))
        terms = self.terms(result)
        if self.kind == Kind.SUM:
            lost = terms * limits(np.dtype(np.float32))[1]  # each product may be a flushed subnormal
            cancelling = self._cancellation(result, chunk, dtype)
            rounding = cancelling + step * size if dtype in HALF_FLOATS else np.maximum(cancelling, step * size)
            return np.asarray(rounding + _drift(terms, dtype) * size + lost)
        if self.kind == Kind.SOFTMAX:
            summing = 2 * step + _drift(terms, dtype)
            if self.facts.is_logarithm:
                return summing + step * size
            # exp magnifies the rounding of x - max, whose size is about -log(y).
            return np.asarray(size * (summing + step * np.abs(np.log(np.maximum(size, 1e-300))) / 4))
        bound = (step + _drift(max(terms, 256), dtype)) * (size + self._typical(result))
        if self.facts.interpolates and all_attributes(node).get("mode") != "nearest":
            # A position's error moves the result by that share of the difference between two pixels.
            pixels = result if self.facts.interpolates == "result" else inputs[0]
            bound += 2 * _accumulator_eps(dtype) * max(inputs[0].shape[2:], default=0) * self._typical(pixels)
        return np.asarray(bound)

    def terms(self, result: Array) -> float:
        """How many values are added up for each element."""
        if self.kind == Kind.SUM:
            return self.sum.terms(result)
        if self.kind == Kind.SOFTMAX:
            axis = all_attributes(self.node)["axis"]
            return float(result.shape[axis] if self.node.opset >= 13 else math.prod(result.shape[axis:]))
        read = (value for at, value in enumerate(self.inputs) if is_float(value) and at not in self.facts.tables)
        terms = max((value.size for value in read), default=0) / max(result.size, 1)
        return max(terms, longest_sum(self.node, self.inputs)) if self.kind == Kind.CONTAINS_PRODUCTS else terms

    def _cancellation(self, result: Array, chunk: Chunk, dtype: DType) -> Array:
        """The part of a sum's error that goes with the size of its terms, and not with that of the result."""
        if dtype in HALF_FLOATS:
            # The accumulator is float32. Each product may be rounded, and a partial sum, as before a bias is added.
            norms = widened(chunk.of(self.sum.norms(result)))
            magnitudes = math.sqrt(self.sum.terms(result)) * norms  # at most
            bound = 2 * limits(dtype)[0] * norms + 16 * _accumulator_eps(dtype) * magnitudes
        else:
            magnitudes = widened(chunk.of(self.sum.magnitudes()))
            bound = unit(dtype) * magnitudes
        # A sum whose terms overflow the accumulator in some order has no one right value.
        most = max(limits(dtype)[2], 3.4e38)
        return bound if magnitudes.max(initial=0) <= most else np.where(magnitudes > most, np.inf, bound)

    def conditioning_term(self, output: int, truth: Array, dtype: DType) -> Array:
        """What an element beyond `basic` gets in addition. `truth` is the float64 reference's result."""
        if dtype not in FLOATS:
            return self._integer_tolerance(output, truth, dtype)
        spread = np.zeros(truth.shape)
        perturbed = self.perturbed(output, truth)
        for up, down in zip(perturbed[::2], perturbed[1::2], strict=True):
            # At a step, such as a rounding inside the operator, only one of the two moves.
            spread = np.maximum(spread, np.minimum(_spread(truth, [up]), _spread(truth, [down])))
        if self.kind not in (Kind.SMOOTH, Kind.NEAR_ONE, Kind.GATED) and truth.ndim and truth.size:
            # Among a million elements, some stay still in every draw by chance. Their whole row does not.
            spread = np.maximum(spread, np.median(spread, axis=-1, keepdims=True))
        return np.asarray(2 * spread + self._bias(truth, dtype))

    def _bias(self, truth: Array, dtype: DType) -> Array | float:
        if self.kind not in (Kind.SUM, Kind.SOFTMAX, Kind.CONTAINS_PRODUCTS, Kind.GENERAL):
            return 0.0
        is_sum = self.kind == Kind.SUM
        operands = self.sum.factors if is_sum else [value for value in self.inputs[:1] if is_float(value)]
        share = bias_bound(self.terms(truth), operands, _accumulator_eps(dtype), are_factors=is_sum)
        return share if self.facts.is_logarithm else share * sizes_of(truth)

    def sequential_sums(self, truth: Array, dtype: DType) -> Iterator[tuple[Array, Array]]:
        """The results of naive loops over a very long sum of similar terms, each with its bound."""
        if self.kind == Kind.SUM and dtype == np.float32:
            for bias in sequential_biases(self.terms(truth), self.sum.factors):
                yield truth * (1 + bias), abs(bias) / 16 * sizes_of(truth)

    def perturbed(self, output: int, truth: Array) -> list[Array]:
        """The results for inputs perturbed by one rounding, in opposite pairs. Empty where that cannot matter."""
        if self.kind in (Kind.EXACT, Kind.ROUNDED, Kind.SUM, Kind.SOFTMAX) or not is_float(truth):
            return []
        return [found if (found := draw[output]).shape == truth.shape else truth for draw in self._draws(0)]

    def deviation(self, output: int, result: Array, noise: float) -> Array:
        """The standard deviation of each element when the inputs have this relative noise; at least its row's."""
        draws = [draw[output] for draw in self._draws(noise)]
        variance = np.mean([_spread(up, [down]) ** 2 for up, down in zip(draws[::2], draws[1::2], strict=True)], 0) / 4
        if variance.shape != result.shape or not variance.ndim:
            return np.zeros(result.shape)
        return np.asarray(np.sqrt(np.maximum(variance, variance.mean(-1, keepdims=True))))

    def _draws(self, noise: float) -> list[list[Value]]:
        if noise not in self._found_draws:
            results = []
            for seed, sign in itertools.product(range(_DRAWS), (1, -1)):
                random = np.random.default_rng(seed)
                inputs = [self._perturbed(at, random, sign, noise) for at in range(len(self.inputs))]
                results.append(self.reference.execute_fp64(self.node, inputs))
            self._found_draws[noise] = results
        return self._found_draws[noise]

    def _perturbed(self, at: int, random: np.random.Generator, sign: int, noise: float) -> Value:
        """The input at this position, perturbed by the relative `noise`, or by one rounding if that is 0."""
        value = self.inputs[at]
        if not is_float(value) or at in (*parameter_positions(self.node), *self.facts.tables):
            return value
        exact = widened(value)
        fixed = mask_values(exact) | self.facts.unperturbed(self.inputs, at, exact)
        step = noise or limits(value.dtype)[0] / 2 + 4 * _accumulator_eps(value.dtype)
        moves = random.choice([-1.0, 1.0], exact.shape)
        if noise and exact.ndim > 1:  # a sum errs in proportion to itself too, as if a whole row were scaled
            moves = (moves + random.choice([-1.0, 1.0], (*exact.shape[:-1], 1))) / 2
        return np.where(fixed, exact, exact * (1 + sign * step * moves))

    def _integer_tolerance(self, output: int, truth: Array, dtype: DType) -> Array:
        inputs, facts, tolerance = self.inputs, self.facts, np.zeros(truth.shape)
        for at in facts.scale_inputs:
            step = unit(inputs[at].dtype if is_float(inputs[at]) else np.dtype(np.float32))
            rescaled = [[*inputs[:at], widened(inputs[at]) * (1 + sign * step), *inputs[at + 1 :]] for sign in (-1, 1)]
            results = [self.reference.execute_fp64(self.node, each)[output] for each in rescaled]
            tolerance = np.maximum(tolerance, _spread(truth, results))
        if facts.unrounded:
            tolerance = np.asarray(sum(map(_near_tie, facts.unrounded(inputs, output))))
        return np.where(facts.undefined(inputs, dtype), np.inf, tolerance)


def _spread(truth: Array, others: Sequence[Array]) -> Array:
    gaps = [distance(other, truth) for other in others if other.shape == truth.shape]
    return np.asarray(np.max([np.zeros(truth.shape), *(np.where(np.isfinite(gap), gap, 0) for gap in gaps)], axis=0))


def _near_tie(values: Array) -> Array:
    return np.asarray(np.abs(values - np.floor(values) - 0.5) <= unit(np.dtype(np.float32)) * np.abs(values), float)
