"""Generators, movement, scatters and sorts that an engine gets wrong, or computes too slowly for a real model."""

import math
from typing import Any

import numpy as np

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, is_float

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _range(node: Node, start: Array, limit: Array, delta: Array, stash_type: int = 1) -> Array:
    """onnxruntime adds up its steps, which drifts, and onnx.reference counts integers in floating point."""
    first, end, step = start.item(), limit.item(), delta.item()
    if step == 0:
        raise InvalidNode("delta is 0, but must be positive or negative")
    if is_float(start):
        return np.asarray(first + np.arange(max(math.ceil((end - first) / step), 0)) * step, start.dtype)
    return np.asarray(first + np.arange(len(range(first, end, step))) * step).astype(start.dtype)


def _one_hot(node: Node, indices: Array, depth: Array, values: Array, axis: int) -> Array:
    """Both engines count negative indices from the end before opset 11, and onnx.reference does not truncate."""
    classes = int(depth.item())
    if classes < 0 or values.size != 2:
        raise InvalidNode("depth must be at least 0, and values must have two elements")
    whole = np.expand_dims(indices if indices.dtype.kind in "iu" else np.trunc(indices.astype(np.float64)), -1)
    on = (whole == np.arange(classes)) | ((whole == np.arange(-classes, 0)) & (node.opset >= 11))
    return np.ascontiguousarray(values.ravel()[np.moveaxis(on, -1, axis).astype(np.intp)])


def _non_zero(node: Node, x: Array) -> Array:
    """onnxruntime gives a scalar one row of indices, where the specification gives none."""
    if x.ndim:
        raise Unsupported("the engines are right for other ranks")
    return np.empty((0, np.count_nonzero(x)), np.int64)


def _check_split(node: Node, *inputs: Array | None, num_outputs: int | None = None, **others: Any) -> Array:
    """onnxruntime kills the process if the node has more outputs than num_outputs."""
    if num_outputs not in (None, len(node.outputs)):
        raise InvalidNode(f"num_outputs is {num_outputs}, but the node has {len(node.outputs)} outputs")
    raise Unsupported("the engines split a valid node correctly")


def _squeeze(node: Node, x: Array, axes: Any = None) -> Array:
    """onnxruntime takes an empty list of axes for all of them."""
    if axes is None or np.size(axes):
        raise Unsupported("the engines are right for other axes")
    return x


def _pad(node: Node, x: Array, *inputs: Array | None, mode: str, **legacy: Any) -> Array:
    """Both engines refuse to reflect more than once, as numpy.pad does, by which ONNX defines the mode."""
    if not x.ndim:  # which they refuse too
        return x
    if mode != "reflect" or node.opset < 2:
        raise Unsupported("onnx.reference is right in the other modes")
    pads, _, axes = [*inputs, None, None, None][:3]
    amounts = np.reshape(legacy["pads"] if pads is None else pads, (2, -1))
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = amounts.T
    if amounts.shape[1] != (x.ndim if axes is None else len({range(x.ndim)[axis] for axis in axes})):
        raise InvalidNode(f"pads is {amounts.ravel().tolist()}, but must hold two values for each of its axes")
    shape = widths.sum(axis=1) + x.shape
    if not shape.all():
        return np.empty(shape, x.dtype)
    kept = x[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)]
    return np.asarray(np.pad(kept, widths.clip(0), "reflect"))


def _scattered(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    y = x.astype(np.float64 if is_float(x) and reduction != "none" else x.dtype)
    if reduction == "none":
        y[index] = updates  # numpy lets the last update win
    else:
        _REDUCTIONS[reduction].at(y, index, updates.astype(y.dtype))
    return y.astype(x.dtype)


def _scatter_elements(
    node: Node, x: Array, indices: Array, updates: Array, axis: int, reduction: str = "none"
) -> Array:
    """onnx.reference has no Scatter, and drops an update that is NaN from a maximum or a minimum."""
    _check_reduction(reduction)
    if indices.shape != updates.shape or indices.ndim != x.ndim:
        raise InvalidNode("indices and updates must have one shape, of the data's rank")
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return _scattered(x, tuple(index), updates, reduction)


def _scatter_nd(node: Node, x: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    _check_reduction(reduction)
    if updates.shape != indices.shape[:-1] + x.shape[indices.shape[-1] :]:
        raise InvalidNode("updates must have a slice of the data for each tuple of indices")
    index = np.zeros(indices.shape[:-1], np.intp), *np.moveaxis(indices, -1, 0)  # also for tuples of no indices
    return np.asarray(_scattered(x[None], index, updates, reduction)[0])


def _check_reduction(reduction: str) -> None:
    if reduction == "mean":
        raise Unsupported("onnx.reference computes the mean correctly")
    if reduction not in ("none", *_REDUCTIONS):
        raise InvalidNode(f"reduction is {reduction!r}, but must be none, mean or one of {', '.join(_REDUCTIONS)}")


def _ranks(x: Array) -> Array:
    """NaN is one value, greater than all others. onnxruntime's sort order breaks down around it."""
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
    # Whole rows are slow to sort, so a row of one element is sorted as a number.
    _, first, inverse, counts = np.unique(rows[:, 0] if rows.shape[1] == 1 else rows, True, True, True, axis=0)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    numbers = first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
    return np.take(x, first[order], axis), *(values.astype(np.int64) for values in numbers)


OVERRIDES = {
    "NonZero": _non_zero,
    "OneHot": _one_hot,
    "Range": _range,
    "Split": _check_split,
    "Squeeze": _squeeze,
    "TopK": _top_k,
    "Unique": _unique,
}
CORRECTIONS = {
    "Pad": _pad,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}
