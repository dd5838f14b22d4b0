"""The shapes of onnxruntime's fused normalization layers."""

import math

import numpy as np

from gpuonnx.graph.attributes.shapes import Shaped, require, require_dtype, require_one_of, share, sizes


def require_skip_inputs(x: Shaped, skip: Shaped, **vectors: Shaped | None) -> None:
    require(len(x.shape) in (2, 3), f"input has rank {len(x.shape)}, but must have rank 2 or 3")
    require_one_of("skip", skip, x.shape, x.shape[-2:], *[(1, *x.shape[1:])] * (len(x.shape) == 3))
    for name, vector in vectors.items():
        require_one_of(name, vector, x.shape[-1:])


def require_embed_inputs(ids: Shaped, *others: Shaped | None) -> None:
    """The inputs of an EmbedLayerNormalization, in order."""
    segment_ids, words, places, segments, gamma, beta, mask, position_ids = others
    shape, hidden = sizes("input_ids", ids, 2), sizes("word_embedding", words, 2)[1]
    require((segment_ids is None) == (segments is None), "segment_ids and segment_embedding must be given together")
    for name, table in [
        ("position_embedding", places),
        ("segment_embedding", places if segments is None else segments),
    ]:
        require_one_of(name, table, (sizes(name, table, 2)[0], hidden))
    for name, given in [
        ("input_ids", ids),
        ("segment_ids", segment_ids),
        ("mask", mask),
        ("position_ids", position_ids),
    ]:
        require_dtype(name, given, np.int32)
    require_one_of("segment_ids", segment_ids, shape)
    require_one_of("mask", mask, shape)
    require_one_of("position_ids", position_ids, shape, (1, shape[1]))
    require_one_of("gamma", gamma, [hidden])
    require_one_of("beta", beta, [hidden])


def checked_groups(
    x: Shaped,
    gamma: Shaped,
    beta: Shaped,
    skip: Shaped | None,
    bias: Shaped | None,
    groups: int,
    activation: int,
    channels_last: int,
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """For GroupNorm: a shape for `x` with the groups on one axis, the axes of a group, and a shape for the vectors."""
    batch, *rest = sizes("X", x, 4)
    channels = rest.pop(-1 if channels_last else 0)
    size = share("X's channel axis", channels, "groups", groups)
    require(activation in (0, 1), f"activation is {activation}, but must be 0 or 1")
    require(channels_last or skip is None, "channels_last is 0, but must be 1 with a skip")
    require_one_of("skip", skip, x.shape, (batch, 1, 1, channels), (batch, channels))
    for name, vector in [("gamma", gamma), ("beta", beta), ("bias", bias)]:
        require_one_of(name, vector, [channels])
    if channels_last:
        return (batch, math.prod(rest), groups, size), (1, 3), (groups, size)
    return (batch, groups, size, math.prod(rest)), (2, 3), (groups, size, 1)
