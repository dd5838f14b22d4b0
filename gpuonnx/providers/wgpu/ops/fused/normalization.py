"""Normalization layers with a sum or a look-up before them. The sum stays in float32."""

import numpy as np

from gpuonnx.graph.attributes import fused_norms as layout
from gpuonnx.graph.attributes.shapes import CONTRIB
from gpuonnx.graph.values import dtype_of
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.indexing.gather import take
from gpuonnx.providers.wgpu.ops.reduction.normalization import layer_normalization, rms_normalized, standardized
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, elementwise, kernel, require

_Outputs = tuple[Tensor | None, ...]


def _sum(ctx: Context, **terms: Tensor | None) -> Tensor:
    given = {name: term for name, term in terms.items() if term}
    return elementwise(ctx, " + ".join(given), np.float32, None, **given)


def _if_wanted(ctx: Context, output: int, total: Tensor, like: Tensor) -> Tensor | None:
    return prim.convert(ctx, total, like.dtype) if ctx.wants(output) else None


@kernel("", "LayerNormalization", until=16)
def early_layer_normalization(
    ctx: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> _Outputs:
    """onnxruntime's optimizers put it in the standard domain before ONNX defined it."""
    prim.require_floats(x, scale, bias)
    return tuple(layer_normalization(ctx, x, scale, bias, axis=axis, epsilon=epsilon, stash_type=stash_type))


@kernel("", "SimplifiedLayerNormalization")
def simplified_layer_normalization(
    ctx: Context, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> _Outputs:
    prim.require_floats(x)
    prim.require_floats(scale)
    prim.require_broadcasts_to("scale", scale, x)
    axes = range(prim.checked_axis(axis, x.ndim), x.ndim)
    more = {"inverse": dtype_of(stash_type)} if ctx.output_count > 1 else {}
    return tuple(rms_normalized(ctx, x, axes, epsilon, scale, scale.dtype, **more))


@kernel(CONTRIB, "SkipLayerNormalization")
def skip_layer_normalization(
    ctx: Context,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> _Outputs:
    prim.require_floats(x, skip, gamma, beta, bias)
    layout.require_skip_inputs(x, skip, gamma=gamma, beta=beta, bias=bias)
    total = _sum(ctx, x=x, skip=skip, bias=bias)
    more = dict.fromkeys(["center", "inverse"], np.float32) if ctx.wants(1) or ctx.wants(2) else {}
    y, *statistics = standardized(ctx, total, [x.ndim - 1], epsilon, gamma, beta, y=x.dtype, **more)
    return y, *(*statistics, None, None)[:2], _if_wanted(ctx, 3, total, x)


@kernel(CONTRIB, "SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    ctx: Context, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> _Outputs:
    prim.require_floats(x, skip, gamma, bias)
    layout.require_skip_inputs(x, skip, gamma=gamma, bias=bias)
    total = _sum(ctx, x=x, skip=skip, bias=bias)
    more = {"inverse": np.float32} if ctx.wants(2) else {}
    y, *inverse = rms_normalized(ctx, total, [x.ndim - 1], epsilon, gamma, x.dtype, **more)
    mean = ctx.zeros((*x.shape[:-1], 1), np.float32) if ctx.wants(1) else None  # none is subtracted
    return y, mean, next(iter(inverse), None), _if_wanted(ctx, 3, total, x)


def _rows(ctx: Context, name: str, table: Tensor, ids: Tensor) -> Tensor:
    prim.require_within(ctx, name, ids, 0, table.shape[0] - 1)
    return take(ctx, table, ids, 0)


@kernel(CONTRIB, "EmbedLayerNormalization")
def embed_layer_normalization(
    ctx: Context,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> _Outputs:
    prim.require_floats(words, places, segments, gamma, beta)
    layout.require_embed_inputs(ids, segment_ids, words, places, segments, gamma, beta, mask, position_ids)
    (batch, tokens), (most, hidden) = ids.shape, places.shape
    if position_ids:
        place = _rows(ctx, "position_ids", places, position_ids)
    else:
        require(tokens <= most, f"input_ids has {tokens} tokens, but position_embedding has only {most} rows")
        place = prim.rearrange(ctx, Strided(places, (hidden, 1)), (tokens, hidden))
    segment = segments and segment_ids and _rows(ctx, "segment_ids", segments, segment_ids)
    total = _sum(ctx, word=_rows(ctx, "input_ids", words, ids), place=place, segment=segment)
    (y,) = standardized(ctx, total, [2], epsilon, gamma, beta, y=words.dtype)
    lengths = prim.fold(ctx, mask, [1], "add", "i32(x == 1)") if mask else ctx.zeros([batch], np.int32)
    return y, ctx.view(lengths, [batch]), _if_wanted(ctx, 2, total, words)


def _group_norm(
    ctx: Context,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> _Outputs:
    prim.require_floats(x, skip, bias)
    prim.require_floats(gamma, beta)
    grouped, axes, vector = layout.checked_groups(x, gamma, beta, skip, bias, groups, activation, channels_last)
    total = x
    if skip:
        total = _sum(
            ctx, x=x, skip=skip if skip.ndim == 4 else ctx.view(skip, (x.shape[0], 1, 1, x.shape[3])), bias=bias
        )
    gamma, beta, dtype = ctx.view(gamma, vector), ctx.view(beta, vector), np.float32 if activation else x.dtype
    (y,) = standardized(ctx, ctx.view(total, grouped), axes, epsilon, gamma, beta, y=dtype)
    if activation:
        y = elementwise(ctx, "y * logistic(y)", x.dtype, y=y)
    return ctx.view(y, x.shape), _if_wanted(ctx, 1, total, x)


GROUP_NORMS = [kernel(CONTRIB, name)(_group_norm) for name in ("GroupNorm", "SkipGroupNorm")]
