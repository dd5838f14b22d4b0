"""The terms of a node that is a sum of products, for the bounds that depend on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpuonnx.analysis.numerics import operators as classes
from gpuonnx.analysis.numerics.metrics import is_finite, sizes_of, widened
from gpuonnx.graph.attributes import matmul_nbits as block_weights
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import HALF_FLOATS, Array, Value, is_float
from gpuonnx.runtime.provider.reference import Reference

Change = Callable[[Array], Array]


class Sum:
    """One such node on one set of inputs. Each quantity is the node itself, computed on changed inputs."""

    def __init__(self, node: Node, inputs: Sequence[Value], reference: Reference) -> None:
        self.node, self.inputs = node, inputs
        self._reference = reference
        self._found: dict[int, Array] = {}  # in Python 3.11, a cached_property holds one lock for all threads

    @property
    def factors(self) -> list[Array]:
        """The inputs that are multiplied, or the one that is summed. Packed weights stand here by their scales."""
        positions = (0, 2) if self.node.operator == block_weights.MATMUL_NBITS else self._factor_positions
        return [self.inputs[at] for at in positions if is_float(self.inputs[at])]

    @property
    def _factor_positions(self) -> Sequence[int]:
        return range(len(self.inputs) if self.node.operator == "Einsum" else min(len(self.inputs), 2))

    def terms(self, result: Array) -> float:
        """How many there are in each element's sum."""
        return max(classes.SUMS.get(self.node.operator, classes.estimated_terms)(self.node, self.inputs, result), 1)

    def magnitudes(self) -> Array:
        """|A|·|B|: for each element, the sum of its terms' sizes."""
        return self._of_sizes(1)

    def norms(self, result: Array) -> Array:
        """For each element, the root of the sum of its terms' squares."""
        if self.node.operator in classes.POSITIVE_SUMS:
            return np.asarray(self.magnitudes() / math.sqrt(self.terms(result)))
        if 0 not in self._found:
            weight = 1 / self.terms(result) if self.node.operator in classes.MEANS else 1
            self._found[0] = np.asarray(np.sqrt(weight * self._of_sizes(2)))
        return self._found[0]

    def with_factors(self, change: Change) -> Array:
        """The result in float32, had the factors been changed so. A bias stays as it is."""
        inputs = [_single(value) for value in self.inputs]
        if self.node.operator == block_weights.MATMUL_NBITS:
            return self._by_blocks(inputs, change(inputs[0]), change)
        for at in self._factor_positions:
            inputs[at] = change(inputs[at]) if is_float(inputs[at]) else inputs[at]
        return np.asarray(self._reference.execute(self.node, inputs)[0])

    def with_activations(self, x: Array) -> Array:
        """The result in float32 for another first input."""
        return np.asarray(self._reference.execute(self.node, [x, *map(_single, self.inputs[1:])])[0])

    def _by_blocks(self, inputs: Sequence[Value], x: Array, change: Change) -> Array:
        bias = inputs[block_weights.BIAS] if len(inputs) > block_weights.BIAS else None
        return np.asarray(block_weights.multiply(self.node, self.inputs, x, change) + (0 if bias is None else bias))

    def _of_sizes(self, power: int) -> Array:
        if power not in self._found:
            # The squares of float16 values fit in float32, and those of other types may not.
            is_wide = power > 1 and any(value.dtype != np.float16 for value in self.factors)
            sizes = [_powered(value, power, is_wide) for value in self.inputs]
            if self.node.operator == block_weights.MATMUL_NBITS:
                found = self._by_blocks(sizes, sizes[0], np.square if power > 1 else np.abs)
            else:
                found = self._linear(sizes, power)
            self._found[power] = found
        return self._found[power]

    def _linear(self, sizes: Sequence[Value], power: int) -> Array:
        """The node without its activation, and with positive coefficients."""
        node = self.node
        if node.operator in classes.SUMS:
            kept = {name: value for name, value in node.source.items() if not name.startswith("activation")}
            node = replace(node, source=kept)
            if node.operator == "com.microsoft::FusedGemm":  # which must have an activation
                node = replace(node, domain="", op_type="Gemm")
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
    sizes = widened(sizes) if is_wide and not _squares_fit(sizes) else sizes
    return np.asarray(sizes if power == 1 else sizes**power)


def _squares_fit(sizes: Array) -> bool:
    return bool(1e-6 < sizes.max(initial=0) < 1e6)


def _single(value: Value) -> Value:
    return value.astype(np.float32) if is_float(value) and value.dtype in HALF_FLOATS else value
