"""How far each element of a node's result may be from the reference. docs/verdicts.md gives the reasons."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import ml_dtypes
import numpy as np

from gpuonnx.analysis import operator_classes as classes
from gpuonnx.analysis.half_accumulator import HalfSum
from gpuonnx.analysis.measures import distance, is_finite, mask_values, sizes_of, typical_size, widened
from gpuonnx.analysis.pieces import Piece
from gpuonnx.analysis.reference import Reference
from gpuonnx.graph.node import Node
from gpuonnx.graph.roles import parameter_positions
from gpuonnx.graph.schema import all_attributes
from gpuonnx.graph.values import FLOATS, HALF_FLOATS, Array, DType, Value, is_float, limits

_DRAWS = 3


def _accumulator_eps(dtype: DType) -> float:
    return min(limits(dtype)[0], limits(np.dtype(np.float32))[0])


def unit(dtype: DType) -> float:
    """The "small multiple of eps": 16 eps for float32, and 4 for float16."""
    return 4 * limits(dtype)[0] + 12 * _accumulator_eps(dtype)


def _drift(terms: float, dtype: DType) -> float:
    """The roundings of a running sum add up as a random walk, not as the textbook worst case."""
    return min(4 * math.sqrt(terms), 2048) * _accumulator_eps(dtype)


def _absolute(scale: Array, typical: float, dtype: DType) -> Array:
    """The error of a difference between values of this size. In half precision it must not swamp the result."""
    half = unit(dtype) * np.minimum(scale, 8 * typical)
    return np.asarray(np.maximum(half, 16 * _accumulator_eps(dtype) * scale))


class Bounds:
    """The bounds of one node on one set of inputs. The costly parts are computed only when asked for."""

    def __init__(self, node: Node, inputs: Sequence[Value], reference: Reference) -> None:
        self._node = node
        self._inputs = inputs
        self._reference = reference
        self._found_magnitudes: Array | None = None
        self._typical_sizes: dict[int, tuple[float, Array]] = {}  # by id, which the array is kept to hold

    def basic(self, result: Array, dtype: DType, piece: Piece | None = None) -> Array:
        """For each element of `result`, or of a piece of it, a right value of an output whose own type is `dtype`."""
        piece = piece or Piece(result.shape)
        if dtype not in FLOATS or classes.is_exact(self._node):
            return np.zeros(piece.of(result).shape)
        size = widened(sizes_of(piece.of(result)))
        eps, tiny, _ = limits(dtype)
        # float16 keeps its subnormals, whose spacing is eps * tiny; wider types may lose theirs.
        floor = 4 * eps * tiny if dtype == np.float16 else tiny
        return np.asarray(self._rounding(size, result, piece, dtype) + floor)

    def _typical(self, values: Array) -> float:
        if id(values) not in self._typical_sizes:
            self._typical_sizes[id(values)] = typical_size(values), values
        return self._typical_sizes[id(values)][0]

    def _rounding(self, size: Array, result: Array, piece: Piece, dtype: DType) -> Array:
        """`size` holds the piece's magnitudes, and `result` is whole."""
        node, inputs, step = self._node, self._inputs, unit(dtype)
        if node.operator in classes.ROUNDED or node.operator in classes.SMOOTH:
            return np.asarray(step * size)
        if node.operator in classes.NEAR_ONE:
            return np.asarray(step * size + _absolute(np.ones(()), self._typical(result), dtype))
        if node.operator in classes.GATED:
            gate, *factors = (widened(sizes_of(piece.of(value))) for value in inputs)
            # Far from zero the function is exactly 0 or 1.
            scale = math.prod(factors, start=np.minimum(gate, 8))
            return np.asarray(step * size + _absolute(scale, self._typical(result), dtype))
        if node.operator in classes.SUMS:
            terms = classes.SUMS[node.operator](node, inputs, result)
            lost = terms * limits(np.dtype(np.float32))[1]  # each product may be a flushed subnormal
            # A sum whose terms overflow the accumulator in some order has no one right value.
            magnitudes, most = widened(piece.of(self._magnitudes)), max(limits(dtype)[2], 3.4e38)
            if not magnitudes.max(initial=0) <= most:
                magnitudes = np.where(magnitudes > most, np.inf, magnitudes)
            # Even with a wide accumulator, a partial sum may be stored once or twice, as before a bias is added.
            cancelling = min(step, limits(dtype)[0] + 16 * _accumulator_eps(dtype)) * magnitudes
            return np.asarray(np.maximum(cancelling, step * size) + _drift(terms, dtype) * size + lost)
        if node.operator in ("Softmax", "LogSoftmax"):
            axis = all_attributes(node)["axis"]
            length = result.shape[axis] if node.opset >= 13 else math.prod(result.shape[axis:])
            summing = 2 * step + _drift(length, dtype)
            if node.operator == "LogSoftmax":
                return summing + step * size
            # exp magnifies the rounding of x - max, whose size is about -log(y).
            return np.asarray(size * (summing + step * np.abs(np.log(np.maximum(size, 1e-300))) / 4))
        terms = max((value.size for value in inputs if is_float(value)), default=0) / max(result.size, 1)
        bound = (step + _drift(max(terms, 256), dtype)) * (size + self._typical(result))
        if node.operator in classes.SAMPLERS and all_attributes(node).get("mode") != "nearest":
            # A position's error moves the result by that share of the difference between two pixels.
            pixels = result if node.operator == "DeformConv" else inputs[0]
            bound += 2 * _accumulator_eps(dtype) * max(inputs[0].shape[2:], default=0) * self._typical(pixels)
        return np.asarray(bound)

    @property
    def _magnitudes(self) -> Array:
        if self._found_magnitudes is None:  # in Python 3.11, a cached_property holds one lock for all threads
            self._found_magnitudes = self._sum_of_sizes(1)
        return self._found_magnitudes

    def _sum_of_sizes(self, power: int) -> Array:
        """|A|·|B|: the same sum over the sizes of its terms, or over their squares."""
        node = self._node
        if node.operator == "Gemm":
            factors = {name: abs(all_attributes(node)[name]) ** power for name in ("alpha", "beta")}
            node = node.with_attributes(**factors)
        sizes = [sizes_of(value) if is_float(value) else value for value in self._inputs]
        if power > 1:
            sizes = [value**power if is_float(value) else value for value in sizes]
        found = self._reference.execute(node, sizes)[0]
        return np.asarray(found if is_finite(found) else self._reference.referee(node, sizes)[0])

    def half_room(self, expected: Array, got: Array | None = None) -> Array | float:
        """What a sum gets beyond `basic` for a half-precision accumulator; nothing if `got` did not come from one."""
        node = self._node
        if expected.dtype not in HALF_FLOATS or node.operator not in classes.SUMS or not expected.size:
            return 0.0
        terms = max(classes.SUMS[node.operator](node, self._inputs, expected), 1)
        is_product = node.operator in classes.PRODUCTS
        norms = np.sqrt(self._sum_of_sizes(2)) if is_product else self._magnitudes / math.sqrt(terms)
        half = HalfSum(expected, terms, self._magnitudes, np.asarray(np.fmin(norms, self._magnitudes)))
        room = half.room()
        return room if got is None or half.explains(got, self.basic(expected, expected.dtype) + room) else 0.0

    def allowance(self, output: int, truth: Array, dtype: DType) -> Array:
        """What a close call gets beyond `basic`. `truth` is the referee's result."""
        node = self._node
        if dtype not in FLOATS:
            return self._integer_allowance(output, truth, dtype)
        spread = np.zeros(truth.shape)
        nudged = self.nudged(output, truth)
        for up, down in zip(nudged[::2], nudged[1::2], strict=True):
            # At a step, such as a rounding inside the operator, only one of the two moves.
            spread = np.maximum(spread, np.minimum(_spread(truth, [up]), _spread(truth, [down])))
        if node.operator not in classes.ELEMENTWISE and truth.ndim:
            # Among a million elements, some stay still in every draw by chance. Their row does not.
            spread = np.maximum(spread, np.median(spread, axis=-1, keepdims=True))
        return np.asarray(2 * spread)

    def nudged(self, output: int, truth: Array) -> list[Array]:
        """The results for inputs a rounding away, in opposite pairs. Empty where that cannot matter."""
        is_plain = self._node.operator in {*classes.ROUNDED, *classes.SUMS, "Softmax", "LogSoftmax"}
        if is_plain or classes.is_exact(self._node) or not is_float(truth):
            return []
        return [found if (found := draw[output]).shape == truth.shape else truth for draw in self._draws]

    @cached_property
    def _draws(self) -> list[list[Value]]:
        results = []
        for seed, sign in itertools.product(range(_DRAWS), (1, -1)):
            random = np.random.default_rng(seed)
            inputs = [self._nudged(at, random, sign) for at in range(len(self._inputs))]
            results.append(self._reference.referee(self._node, inputs))
        return results

    def _nudged(self, at: int, random: np.random.Generator, sign: int) -> Value:
        value = self._inputs[at]
        if not is_float(value) or at in parameter_positions(self._node):
            return value
        exact = widened(value)
        fixed = mask_values(exact)
        if self._node.operator == "Pow" and at == 1:  # a negative base has only whole powers
            fixed = fixed | (self._inputs[0] < 0).any() & (exact == np.round(exact))
        step = limits(value.dtype)[0] / 2 + 4 * _accumulator_eps(value.dtype)
        return np.where(fixed, exact, exact * (1 + sign * step * random.choice([-1.0, 1.0], exact.shape)))

    def _integer_allowance(self, output: int, truth: Array, dtype: DType) -> Array:
        node, inputs = self._node, self._inputs
        if node.operator in ("Cast", "CastLike") and is_float(inputs[0]) and "int" in dtype.name:
            # ONNX leaves the result undefined where the value does not fit.
            values, info = np.trunc(widened(inputs[0])), ml_dtypes.iinfo(dtype)
            return np.where((values >= info.min) & (values < float(info.max + 1)), 0, np.inf)
        if node.operator in classes.QUANTIZERS:
            at = classes.QUANTIZERS[node.operator]
            step = unit(inputs[at].dtype if is_float(inputs[at]) else np.dtype(np.float32))
            rescaled = [[*inputs[:at], widened(inputs[at]) * (1 + side * step), *inputs[at + 1 :]] for side in (-1, 1)]
            spread = _spread(truth, [self._reference.referee(node, scaled)[output] for scaled in rescaled])
            # No integer stands for NaN.
            return np.where(np.isnan(inputs[0]), np.inf, spread) if node.operator == "QuantizeLinear" else spread
        if node.operator == "DynamicQuantizeLinear":
            x = widened(inputs[0])
            least = x.min(initial=0)
            scale = (x.max(initial=0) - least) / 255
            ties = _near_tie(-least / scale)  # a different zero point moves every element
            return np.asarray(ties + (_near_tie(x / scale) if output == 0 else 0))
        return np.zeros(truth.shape)


def _spread(truth: Array, others: Sequence[Array]) -> Array:
    gaps = [distance(other, truth) for other in others if other.shape == truth.shape]
    return np.asarray(np.max([np.zeros(truth.shape), *(np.where(np.isfinite(gap), gap, 0) for gap in gaps)], axis=0))


def _near_tie(values: Array) -> Array:
    return np.asarray(np.abs(values - np.floor(values) - 0.5) <= unit(np.dtype(np.float32)) * np.abs(values), float)
