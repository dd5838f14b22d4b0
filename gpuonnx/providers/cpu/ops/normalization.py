"""Normalization layers, with their statistics in float64.

onnx.reference takes some in float32 even for a float64 input, some as E[x²] - E[x]², which a large mean
ruins, and mixes the batch's statistics into BatchNormalization's given ones at opsets 7 to 13.
"""

import math
from collections.abc import Sequence

import numpy as np

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, dtype_of
from gpuonnx.providers.cpu.ops.arithmetic import mean_over


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    mean = mean_over(x, axes)
    return mean, mean_over((x - mean) ** 2, axes)


def _axes_from(axis: int, x: Array) -> range:
    if not -x.ndim <= axis < x.ndim:
        raise InvalidNode(f"axis {axis} is out of range for rank {x.ndim}")
    return range(axis % x.ndim, x.ndim)


def _batch(
    node: Node, x: Array, *vectors: Array, epsilon: float, momentum: float, spatial: int = 1, training_mode: int = 0
) -> tuple[Array, ...]:
    if len(node.outputs) > 1 and not training_mode:
        raise Unsupported("training before opset 14")
    shape = (x.shape[1:2] if spatial else x.shape[1:]) or (1,)
    scale, bias, *given = (v.astype(np.float64).reshape(shape + (1,) * (x.ndim - 1 - len(shape))) for v in vectors)
    mean, variance = used = _moments(x, [0, *range(2, x.ndim)]) if training_mode else given
    updated = [old * momentum + new * (1 - momentum) for old, new in zip(given, used, strict=True)]
    y = (x - mean) / np.sqrt(variance + epsilon) * scale + bias
    return y.astype(x.dtype), *(statistic.reshape(shape).astype(vectors[2].dtype) for statistic in updated)


def _group(
    node: Node, x: Array, scale: Array, bias: Array, num_groups: int, epsilon: float, stash_type: int = 1
) -> Array:
    groups = x.reshape(len(x), num_groups, x.shape[1] // num_groups, math.prod(x.shape[2:]))
    mean, variance = _moments(groups, [2, 3])
    shape = (num_groups, groups.shape[2] if node.opset >= 21 else 1, 1)
    y = (groups - mean) / np.sqrt(variance + epsilon) * scale.reshape(shape) + bias.reshape(shape)
    return np.asarray(y.reshape(x.shape), x.dtype)


def _instance(node: Node, x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    mean, variance = _moments(x, _axes_from(2, x))
    shape = x.shape[1:2] + (1,) * (x.ndim - 2)
    return np.asarray((x - mean) / np.sqrt(variance + epsilon) * scale.reshape(shape) + bias.reshape(shape), x.dtype)


def _layer(
    node: Node,
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, ...]:
    """Before opset 17 it is onnxruntime's own operator, and ONNX has no defaults for it."""
    mean, variance = _moments(x, _axes_from(axis, x))
    inverse = 1 / np.sqrt(variance + epsilon)
    y = (x - mean) * inverse * np.broadcast_to(scale, x.shape) + np.broadcast_to(0 if bias is None else bias, x.shape)
    return y.astype(x.dtype), mean.astype(dtype_of(stash_type)), inverse.astype(dtype_of(stash_type))


def _rms(node: Node, x: Array, scale: Array, axis: int, epsilon: float, stash_type: int) -> Array:
    mean_square = mean_over(x.astype(np.float64) ** 2, _axes_from(axis, x))
    return np.asarray(x / np.sqrt(mean_square + epsilon) * np.broadcast_to(scale, x.shape), scale.dtype)


def _mean_variance(node: Node, x: Array, axes: Sequence[int], epsilon: float = 1e-9) -> Array:
    mean, variance = _moments(x, axes or range(x.ndim))
    return np.asarray((x - mean) / (np.sqrt(variance) + epsilon), x.dtype)


# onnxruntime expands these two into bodies that take E[x²] - E[x]².
OVERRIDES = {"GroupNormalization": _group, "MeanVarianceNormalization": _mean_variance}
CORRECTIONS = {
    "BatchNormalization": _batch,
    "InstanceNormalization": _instance,
    "LayerNormalization": _layer,
    "RMSNormalization": _rms,
}
