"""Normalization layers that are fused with what comes before or after them."""

import numpy as np

from gpuonnx.graph.attributes import fused_norms as layout
from gpuonnx.graph.attributes.shapes import require
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array
from gpuonnx.providers.cpu.ops.contrib.activations import logistic
from gpuonnx.providers.cpu.ops.contrib.float64 import InFloat64, contrib


def root_mean_square(x: Array, epsilon: float, axes: tuple[int, ...] = (-1,)) -> tuple[Array, Array]:
    """`x` over its root mean square, and the inverse of that."""
    inverse = 1 / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon)
    return x * inverse, inverse


def _plus(x: Array, *others: Array | None) -> Array:
    return sum((other for other in others if other is not None), x)


def _simplified(
    node: Node, x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    require(-x.ndim <= axis < x.ndim, f"axis {axis} is out of range for rank {x.ndim}")
    y, inverse = root_mean_square(x, epsilon, tuple(range(axis % x.ndim, x.ndim)))
    return y * np.broadcast_to(scale, x.shape), inverse.astype(np.float32)


def _skip(
    node: Node,
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    layout.require_skip_inputs(x, skip, gamma=gamma, beta=beta, bias=bias)
    total = _plus(x, skip, bias)
    mean = total.mean(-1, keepdims=True)
    y, inverse = root_mean_square(total - mean, epsilon)
    return _plus(y * gamma, beta), mean.astype(np.float32), inverse.astype(np.float32), total


def _skip_simplified(
    node: Node, x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    layout.require_skip_inputs(x, skip, gamma=gamma, bias=bias)
    total = _plus(x, skip, bias)
    y, inverse = root_mean_square(total, epsilon)
    return y * gamma, np.zeros(inverse.shape, np.float32), inverse.astype(np.float32), total


def _rows(name: str, table: Array, ids: Array) -> Array:
    for wrong in ids[(ids < 0) | (ids >= len(table))][:1]:
        require(False, f"{name} holds {wrong}, but must be in [0, {len(table) - 1}]")
    return np.asarray(table[ids], np.float64)


def _embed(
    node: Node,
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    places: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, ...]:
    layout.require_embed_inputs(ids, segment_ids, words, places, segments, gamma, beta, mask, position_ids)
    position_ids = np.arange(ids.shape[1]) if position_ids is None else position_ids
    total = _rows("input_ids", words, ids) + _rows("position_ids", places, position_ids)
    if segments is not None and segment_ids is not None:
        total += _rows("segment_ids", segments, segment_ids)
    y = root_mean_square(total - total.mean(-1, keepdims=True), epsilon)[0] * gamma + beta
    return y, np.zeros(len(ids), np.int32) if mask is None else (mask == 1).sum(1, np.int32), total


def _group_norm(
    node: Node,
    x: Array,
    gamma: Array,
    beta: Array,
    skip: Array | None = None,
    bias: Array | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Array, Array]:
    grouped, axes, vector = layout.checked_groups(x, gamma, beta, skip, bias, groups, activation, channels_last)
    if skip is not None:
        x = _plus(x, skip if skip.ndim == 4 else skip[:, None, None], bias)
    y = x.reshape(grouped)
    y = root_mean_square(y - y.mean(axes, keepdims=True), epsilon, axes)[0] * gamma.reshape(vector)
    y = (y + beta.reshape(vector)).reshape(x.shape)
    return y * logistic(y) if activation else y, x


CORRECTIONS = {
    "SimplifiedLayerNormalization": InFloat64(_simplified, like=1, mixes_types=True),
    **contrib(
        EmbedLayerNormalization=InFloat64(_embed, like=5, tables=(2, 3, 4)),
        GroupNorm=InFloat64(_group_norm, mixes_types=True),
        SkipGroupNorm=InFloat64(_group_norm, mixes_types=True),
        SkipLayerNormalization=_skip,
        SkipSimplifiedLayerNormalization=_skip_simplified,
    ),
}
