"""The rules of single operators. `OperatorFacts` describes each kind of hook, and the table attaches them."""

import math
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from gpuonnx.analysis.numerics.metrics import widened
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, DType, Value, describe, is_float, same


def estimated_terms(node: Node, inputs: Sequence[Value], result: Array) -> float:
    """An upper estimate of the terms in each sum, exact for a matrix product."""
    sizes = [value.size for value in inputs if is_float(value)] or [1]
    sizes = sizes if node.operator == "Einsum" else sorted(sizes)[-2:]
    pairs = math.prod(sizes) if len(sizes) > 1 else sizes[0] ** 2 / max(result.size, 1)
    return math.sqrt(pairs / max(result.size, 1))


def reduction_terms(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[0].size / max(result.size, 1))


def pool_terms(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(math.prod(node.attributes["kernel_shape"]))


def conv_terms(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[1].size / max(result.shape[1], 1))


def gemm_terms(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[0].size / max(len(result), 1))


def matmul_terms(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[0].shape[-2 if node.attributes.get("transA") and inputs[0].ndim > 1 else -1])


def cast_out_of_range(inputs: Sequence[Value], dtype: DType) -> Array | bool:
    if not (is_float(inputs[0]) and "int" in dtype.name):
        return False
    values, info = np.trunc(widened(inputs[0])), ml_dtypes.iinfo(dtype)
    return np.asarray(~((values >= info.min) & (values < float(info.max + 1))))


def dynamic_quantize_unrounded(inputs: Sequence[Value], output: int) -> list[Array]:
    x = widened(inputs[0])
    least = x.min(initial=0)
    scale = (x.max(initial=0) - least) / 255
    zero_point = -least / scale  # if it rounds the other way, every element moves
    return [zero_point, x / scale] if output == 0 else [zero_point]


def pow_whole_exponents(inputs: Sequence[Value], at: int, values: Array) -> Array | bool:
    """A negative base has only whole powers."""
    return np.asarray(values == np.round(values)) if at == 1 and (inputs[0] < 0).any() else False


def topk_order(node: Node, got: Sequence[Value], expected: Sequence[Value]) -> Sequence[Value]:
    """An unsorted TopK may give its elements in any order."""
    if node.attributes.get("sorted") != 0 or len(got) != 2 or describe(got[1]) != describe(expected[1]):
        return expected
    axis = node.attributes.get("axis", -1)
    order = np.take_along_axis(expected[1].argsort(axis), got[1].argsort(axis).argsort(axis), axis)
    return [np.take_along_axis(part, order, axis) for part in expected]


def topk_hint(node: Node, inputs: Sequence[Value], wrong: Mapping[str, tuple[Array, Array]]) -> str:
    if list(wrong) != list(node.outputs[1:]):
        return ""
    x, axis, (got, expected) = inputs[0], node.attributes.get("axis", -1), wrong[node.outputs[1]]
    is_in_range = ((got >= 0) & (got < x.shape[axis])).all()
    if is_in_range and same(np.take_along_axis(x, got, axis), np.take_along_axis(x, expected, axis)):
        return "Ties were reordered: these indices point to equal values, and ONNX puts the lower index first."
    return ""
