"""Sliding-window operators that an engine gets wrong, or computes too slowly for a real model."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.attributes.conv_pool import Windows, pooling_windows, sliding_windows, transposed_windows
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import HALF_FLOATS, Array, Value, as_float32
from gpuonnx.providers.cpu.ops.arithmetic import mean_over


def _taps(windows: Sequence[Windows]) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...]]]:
    """Each tap, and the positions that it reads in an array with `_padding`."""
    for tap in itertools.product(*(range(axis.taps) for axis in windows)):
        starts = [(at * axis.dilation, axis) for at, axis in zip(tap, windows, strict=True)]
        yield (tap, (..., *(slice(start, start + axis.count * axis.stride, axis.stride) for start, axis in starts)))


def _padding(windows: Sequence[Windows]) -> list[tuple[int, int]]:
    """The declared padding, and beyond it room for a last window that overhangs."""
    return [(0, 0), (0, 0), *((axis.before, axis.after + axis.stride) for axis in windows)]


def _widened(x: Array) -> Array:
    return as_float32(x) if x.dtype in HALF_FLOATS else x


def _max_pool(node: Node, x: Array, storage_order: int = 0, **geometry: Any) -> tuple[Array, Array]:
    """onnx.reference ignores storage_order when the strides are 1."""
    windows = pooling_windows(x.shape[2:], **geometry)
    least = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    padded = np.pad(x, _padding(windows), constant_values=least)
    result = np.full((*x.shape[:2], *(axis.count for axis in windows)), least, x.dtype)
    for _, positions in _taps(windows):
        np.maximum(result, padded[positions], out=result)
    found = np.full(result.shape, -1, np.int64)
    if len(node.outputs) > 1:
        order = [0, 1, *range(2, x.ndim)[:: -1 if storage_order else 1]]
        numbers = np.arange(x.size).reshape(x.transpose(order).shape).transpose(order)
        numbers = np.pad(numbers, _padding(windows), constant_values=-1)
        for _, positions in _taps(windows):
            is_best = (padded[positions] == result) | np.isnan(padded[positions])
            np.copyto(found, numbers[positions], where=is_best & (found < 0))
    return result, found


def _window_sums(padded: Array, windows: Sequence[Windows]) -> Array:
    return np.asarray(sum(padded[positions].astype(np.float64) for _, positions in _taps(windows)))


def _average_pool(node: Node, x: Array, count_include_pad: int = 0, **geometry: Any) -> Array:
    """onnx.reference shifts windows that overhang under ceil_mode, counts the overhang, and skips NaN."""
    windows = pooling_windows(x.shape[2:], **geometry)
    padded = np.pad(x, _padding(windows))
    counted = np.zeros(padded.shape[2:])
    spans = [(0, axis.after) if count_include_pad else (axis.before, 0) for axis in windows]
    counted[tuple(slice(start, w.before + w.size + more) for w, (start, more) in zip(windows, spans, strict=True))] = 1
    return np.asarray(_window_sums(padded, windows) / _window_sums(counted, windows), x.dtype)


def _lp_pool(node: Node, x: Array, p: float, **geometry: Any) -> Array:
    """onnx.reference refuses ceil_mode with auto_pad, and sums the powers in float32."""
    if p <= 0:
        raise InvalidNode(f"p is {p}, but must be positive")
    windows, powers = pooling_windows(x.shape[2:], **geometry), np.abs(x.astype(np.float64)) ** p
    return np.asarray(_window_sums(np.pad(powers, _padding(windows)), windows) ** (1 / p), x.dtype)


def _global_average_pool(node: Node, x: Array) -> Array:
    """onnx.reference divides by zero on an empty batch."""
    return mean_over(x, range(2, x.ndim)).astype(x.dtype)


def add_bias(y: Array, b: Array | None, like: Array) -> Array:
    return np.ascontiguousarray(y if b is None else y + b.reshape(y.shape[1], *[1] * (y.ndim - 2)), like.dtype)


def _overlap_add(planes: Sequence[int], windows: Sequence[Windows], block: Callable[..., Array], dtype: Any) -> Array:
    padded = np.pad(np.zeros((*planes, *(axis.size for axis in windows)), dtype), _padding(windows))
    for tap, positions in _taps(windows):
        padded[positions] += block(*tap).reshape(*planes, *(axis.count for axis in windows))
    return padded[(slice(None),) * 2 + tuple(slice(axis.before, axis.before + axis.size) for axis in windows)]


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
    if x.ndim != w.ndim or x.shape[1] != len(w) or tuple(kernel_shape or w.shape[2:]) != w.shape[2:]:
        raise InvalidNode(f"W has shape {list(w.shape)}, which must suit X's {list(x.shape)} and kernel_shape")
    windows = transposed_windows(x.shape[2:], w.shape[2:], **geometry)
    inputs = _widened(x).reshape(len(x), group, len(w) // group, math.prod(x.shape[2:]))
    filters = _widened(w).reshape(group, len(w) // group, *w.shape[1:]).swapaxes(1, 2)

    def block(*tap: int) -> Array:
        return np.asarray(np.ascontiguousarray(np.moveaxis(filters, (0, 1, 2), (-3, -2, -1))[tap]) @ inputs)

    return add_bias(_overlap_add((len(x), w.shape[1] * group), windows, block, np.float64), b, like=x)


def _col2im(node: Node, x: Array, image_shape: Array, block_shape: Array, **geometry: Any) -> Array:
    """onnxruntime misplaces the blocks of some volumes, and onnx.reference takes a Python step for each element."""
    windows = sliding_windows(image_shape.tolist(), block_shape.tolist(), **geometry)
    blocks = x.reshape(len(x), x.shape[1] // block_shape.prod(), *block_shape, *x.shape[2:])
    y = _overlap_add(blocks.shape[:2], windows, lambda *tap: blocks[:, :, *tap], _widened(x).dtype)
    return np.array(y, x.dtype, order="C")


def _where_same_padding_is_hard(function: Callable[..., Value]) -> Callable[..., Value]:
    """Under auto_pad SAME, onnxruntime overlooks dilations, and strides longer than the window."""

    def override(node: Node, *inputs: Array, **attributes: Any) -> Value:
        taps = attributes.get("kernel_shape") or inputs[1].shape[2:]
        skips = any(stride > size for stride, size in zip(attributes.get("strides", ()), taps, strict=False))
        if not attributes["auto_pad"].startswith("SAME") or not (skips or max(attributes.get("dilations") or [1]) > 1):
            raise Unsupported("the engines pad this node correctly")
        return function(node, *inputs, **attributes)

    return override


CORRECTIONS: dict[str, Callable[..., Value]] = {
    "AveragePool": _average_pool,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": _global_average_pool,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
}
OVERRIDES = {"Col2Im": _col2im} | {
    operator: _where_same_padding_is_hard(CORRECTIONS[operator])
    for operator in ("AveragePool", "ConvTranspose", "LpPool", "MaxPool")
}
