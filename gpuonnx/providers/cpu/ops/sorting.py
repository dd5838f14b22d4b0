"""Operators that sort. NaN is one value, greater than all others: onnxruntime's order breaks down around it."""

import math
from collections.abc import Callable

import numpy as np

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value, is_float


def _ranks(x: Array) -> Array:
    comparable = x.astype(np.float64) if is_float(x) else x
    return np.unique(comparable, return_inverse=True)[1].reshape(x.shape)


def _top_k(
    node: Node, x: Array, k: Array | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """Sorted even where any order would do, so that there is one right result."""
    count = np.asarray(k).item()
    if not 0 <= count <= x.shape[axis]:
        raise InvalidNode(f"K is {count}, but must be in [0, {x.shape[axis]}]")
    order = np.argsort(-_ranks(x) if largest else _ranks(x), axis, kind="stable")
    indices = np.take(order, np.arange(count), axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


def _unique(node: Node, x: Array, *, sorted: int, axis: int | None = None) -> tuple[Array, ...]:
    if x.dtype.kind in "OSUc":
        raise Unsupported("only real numbers are sorted here")
    if axis is None:
        x, axis = x.reshape(-1), 0
    slices = np.moveaxis(_ranks(x), axis, 0)
    rows = slices.reshape(len(slices), math.prod(slices.shape[1:]))
    # Whole rows are slow to sort, and one number stands for a row of one.
    _, first, inverse, counts = np.unique(rows[:, 0] if rows.shape[1] == 1 else rows, True, True, True, axis=0)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    numbers = first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
    return np.take(x, first[order], axis), *(values.astype(np.int64) for values in numbers)


OVERRIDES: dict[str, Callable[..., Value]] = {"TopK": _top_k, "Unique": _unique}
