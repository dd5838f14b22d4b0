"""Interpolating operators that onnx.reference gets wrong, or computes too slowly for a real model."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.attributes.conv_pool import sliding_windows
from gpuonnx.graph.attributes.resize import cubic_weights, resampling
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, is_float
from gpuonnx.providers.cpu.ops.windows import add_bias

_STEPS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}


def _weighted(weights: Array, values: Array) -> Array:
    """A neighbour of zero weight is ignored, even if it is infinite."""
    return np.where(weights == 0, 0, weights * values)


def _resize(node: Node, x: Array, *parameters: Array | None, **attributes: Any) -> Array:
    """onnx.reference has no opsets before 11, and takes nearest neighbours as a weighted sum in float64."""
    if node.opset < 7:
        raise Unsupported("Upsample was experimental before opset 7")
    method, axes = resampling(x.shape, node.opset, parameters, attributes)
    y, is_outside = x, np.array(False)
    for along in axes:
        sources, weights, outside = method.taps(along)
        shape = (along.count, *[1] * (x.ndim - 1 - along.axis))
        is_outside = is_outside | outside.reshape(shape)
        if method.mode == "nearest":
            y = y.take(sources[:, 0], along.axis)
        else:
            taps = zip(weights.T, sources.T, strict=True)
            y = np.asarray(sum(_weighted(weight.reshape(shape), y.take(at, along.axis)) for weight, at in taps))
    if y.dtype != x.dtype and x.dtype.kind in "iu":
        y = np.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return np.where(is_outside, method.extrapolation(x.dtype), y.astype(x.dtype))


def _resize_where_onnxruntime_errs(node: Node, x: Array, *parameters: Array | None, **attributes: Any) -> Array:
    """It keeps the aspect ratio of no axis that is counted from the end, and crops no axis whose scale is 1."""
    from_end = min(attributes.get("axes") or [0]) < 0 and attributes["keep_aspect_ratio_policy"] != "stretch"
    if not from_end and attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        raise Unsupported("onnxruntime is right here")
    return _resize(node, x, *parameters, **attributes)


def _interpolated(x: Array, positions: Sequence[Array], mode: str, padding: str, align_corners: int = 0) -> Array:
    """[batch, channels, points], at positions that are [batch, points] for each axis."""
    axes = []
    for size, given in zip(x.shape[2:], positions, strict=True):
        period = max(2 * (size - align_corners), 1)
        at = given.astype(np.float64)
        at = at % (2 * period) if padding == "reflection" else at.clip(-(2**31), 2**31)
        whole = np.nan_to_num(np.rint(at) if mode == "nearest" else np.floor(at)).astype(np.int64)
        taps = []
        for step in _STEPS[mode]:
            tap, gap = whole + step, np.abs(whole + step - at)
            weight = {"nearest": np.ones(gap.shape), "linear": 1 - gap, "cubic": cubic_weights(gap, -0.75)}[mode]
            if padding == "reflection":
                tap = np.where(tap % period < size, tap % period, period - tap % period - 1 + align_corners)
            elif padding == "zeros":
                weight = weight * ((tap >= 0) & (tap < size))
            taps.append((tap.clip(0, size - 1), np.where(np.isnan(at), np.nan, weight)))
        axes.append(taps)
    samples, pixels = np.arange(len(x))[:, None], np.moveaxis(x, 1, -1)
    y = np.zeros((*positions[0].shape, x.shape[1]))
    for corner in itertools.product(*axes):
        sources, weights = zip(*corner, strict=True)
        y += _weighted(np.prod(weights, axis=0)[..., None], pixels[samples, *sources])
    return y.swapaxes(1, 2)


def _grid_sample(node: Node, x: Array, grid: Array, mode: str, padding_mode: str, align_corners: int) -> Array:
    """onnx.reference moves a cubic's centre to the border, where only its taps should move."""
    mode = mode.removeprefix("bi") if node.opset < 20 else mode
    if not is_float(x) or mode not in _STEPS:
        raise Unsupported("only floats are sampled here, in a known mode")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise InvalidNode(f"padding_mode is {padding_mode!r}, but must be zeros, border or reflection")
    aligned = int(bool(align_corners))
    given = grid.reshape(len(x), math.prod(grid.shape[1:-1]), x.ndim - 2)
    given = np.fmod(given, 4) if padding_mode == "reflection" else given.clip(-8, 8)
    positions = [((given[..., -1 - k] + 1) * (n - aligned) - (1 - aligned)) / 2 for k, n in enumerate(x.shape[2:])]
    y = _interpolated(x, positions, mode, padding_mode, aligned)
    return np.ascontiguousarray(y.reshape(*x.shape[:2], *grid.shape[1:-1]), x.dtype)


def _deform_conv(
    node: Node,
    x: Array,
    w: Array,
    offset: Array,
    b: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Array:
    """onnx.reference has two dimensions only, and fails on an axis of size 1."""
    windows = sliding_windows(x.shape[2:], w.shape[2:], **geometry)
    rank, taps, counts = len(windows), math.prod(w.shape[2:]), tuple(axis.count for axis in windows)
    if offset.shape != (len(x), offset_group * taps * rank, *counts):
        raise InvalidNode(f"offset has shape {list(offset.shape)}, which must suit X, W and offset_group")
    sharers, points = len(x) * offset_group, math.prod(counts)
    grid = np.indices((*w.shape[2:], *counts)).reshape(2 * rank, taps, points)
    shifts = offset.reshape(sharers, taps, rank, points)
    regular = [grid[k] * axis.dilation + grid[rank + k] * axis.stride - axis.before for k, axis in enumerate(windows)]
    positions = [(at + shifts[:, :, k]).reshape(-1, taps * points) for k, at in enumerate(regular)]
    read = _interpolated(x.reshape(sharers, x.shape[1] // offset_group, *x.shape[2:]), positions, "linear", "zeros")
    if mask is not None:
        read = read * mask.reshape(sharers, 1, taps * points)
    depth = w.shape[1] * taps
    y = w.reshape(group, len(w) // group, depth) @ read.reshape(len(x), group, depth, points)
    return add_bias(y.reshape(len(x), len(w), *counts), b, like=x)


def _roi_taps(start: float, extent: float, bins: int, ratio: int, size: int) -> tuple[Array, Array, Array]:
    """The sources and weights of one axis, each [bins, samples, 2], and which samples lie in the image."""
    samples = ratio or max(math.ceil(extent / bins), 0)
    at = start + (np.arange(bins * samples).reshape(bins, samples, 1) + 0.5) * extent / (bins * samples)
    inside, at = (at >= -1) & (at <= size), at.clip(0, size - 1)
    return np.minimum(at.astype(np.int64) + np.arange(2), size - 1), np.abs(at % 1 - [1, 0]), inside


def _roi_align(
    node: Node,
    x: Array,
    rois: Array,
    images: Array,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Array:
    """onnx.reference shifts opset 10's regions as later opsets do."""
    mode = mode.lower()
    shift = {"half_pixel": 0.5, "output_half_pixel": 0}.get(coordinate_transformation_mode)
    if shift is None or mode not in ("avg", "max") or sampling_ratio < 0 or images.min(initial=0) < 0:
        raise InvalidNode("mode, coordinate_transformation_mode, sampling_ratio or a batch index is out of range")
    y = np.zeros((len(rois), x.shape[1], output_height, output_width), x.dtype)
    for result, corners, image in zip(y, rois * spatial_scale - shift, images, strict=True):
        width, height = np.maximum(corners[2:] - corners[:2], -np.inf if shift else 1)
        rows, *by_row = _roi_taps(corners[1], height, output_height, sampling_ratio, x.shape[2])
        columns, *by_column = _roi_taps(corners[0], width, output_width, sampling_ratio, x.shape[3])
        if rows.size and columns.size:
            weights, inside = map(np.multiply.outer, by_row, by_column)
            terms = np.where(inside, weights * x[image][:, rows][..., columns], 0)
            result[...] = terms.max((2, 3, 5, 6)) if mode == "max" else terms.mean((2, 3, 5, 6)) * 4
    return y


OVERRIDES = {"Resize": _resize_where_onnxruntime_errs}
CORRECTIONS = {
    "DeformConv": _deform_conv,
    "GridSample": _grid_sample,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Upsample": _resize,
}
