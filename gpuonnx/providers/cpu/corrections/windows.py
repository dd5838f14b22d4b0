"""Sliding-window operators that onnx.reference gets wrong, or computes too slowly to referee a real model."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuonnx.errors import Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value
from gpuonnx.graph.windows import Windows, sliding_windows, transposed_windows


def _taps(windows: Sequence[Windows]) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...]]]:
    """Each tap, and the positions that it reads in an array with `_padding`."""
    for tap in itertools.product(*(range(axis.taps) for axis in windows)):
        starts = [(at * axis.dilation, axis) for at, axis in zip(tap, windows, strict=True)]
        yield (
            tap,
            (..., *(slice(start, start + axis.count * axis.stride, axis.stride) for start, axis in starts)),
        )


def _padding(windows: Sequence[Windows]) -> list[tuple[int, int]]:
    """The declared padding, and beyond it room for a last window that overhangs."""
    return [(0, 0), (0, 0), *((axis.before, axis.after + axis.stride) for axis in windows)]


def _max_pool(node: Node, x: Array, storage_order: int = 0, **geometry: Any) -> Array:
    if len(node.outputs) > 1:
        raise Unsupported("the Indices output")
    windows = sliding_windows(x.shape[2:], **geometry)
    least = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    padded = np.pad(x, _padding(windows), constant_values=least)
    result = np.full((*x.shape[:2], *(axis.count for axis in windows)), least, x.dtype)
    for _, positions in _taps(windows):
        np.maximum(result, padded[positions], out=result)
    return result


def _average_pool(node: Node, x: Array, count_include_pad: int = 0, **geometry: Any) -> Array:
    """onnx.reference shifts windows that overhang under ceil_mode, counts the overhang, and skips NaN."""
    windows = sliding_windows(x.shape[2:], **geometry)
    padded = np.pad(x.astype(np.float64), _padding(windows))
    counted = np.zeros(padded.shape[2:])
    spans = [(0, axis.after) if count_include_pad else (axis.before, 0) for axis in windows]
    counted[tuple(slice(start, w.before + w.size + more) for w, (start, more) in zip(windows, spans, strict=True))] = 1
    total = sum(padded[positions] for _, positions in _taps(windows))
    return np.asarray(total / sum(counted[positions] for _, positions in _taps(windows)), x.dtype)


def _conv_transpose(
    node: Node,
    x: Array,
    w: Array,
    b: Array | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Array:
    """onnx.reference gives each group the wrong filters and the first group's bias."""
    windows = transposed_windows(x.shape[2:], w.shape[2:], **geometry)
    batch, filters = x.shape[0], w.shape[1] * group
    padded = np.pad(np.zeros((batch, filters, *(axis.size for axis in windows)), x.dtype), _padding(windows))
    inputs = x.reshape(batch, group, x.shape[1] // group, math.prod(x.shape[2:]))
    for tap, positions in _taps(windows):
        weights = np.moveaxis(w, (0, 1), (-2, -1))[tap].reshape(group, -1, w.shape[1]).swapaxes(1, 2)
        padded[positions] += (weights @ inputs).reshape(batch, filters, *x.shape[2:])
    result = padded[(slice(None),) * 2 + tuple(slice(axis.before, axis.before + axis.size) for axis in windows)]
    return np.ascontiguousarray(result if b is None else result + b.reshape(filters, *[1] * len(windows)))


CORRECTIONS: dict[str, Callable[..., Value]] = {
    "AveragePool": _average_pool,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
}
