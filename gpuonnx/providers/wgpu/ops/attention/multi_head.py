"""MultiHeadAttention, and Attention, which also projects its input. Both take masks of padding."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuonnx.graph.attributes import attention as layout
from gpuonnx.graph.attributes.attention import Heads
from gpuonnx.graph.attributes.shapes import CONTRIB
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.attention.core import Scoring, appended, attend, joined, split
from gpuonnx.providers.wgpu.ops.linalg.matmul import multiply
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, Unsupported, elementwise, kernel


def _padding(ctx: Context, mask: Tensor, batch: int, keys: int, fill: float) -> Tensor:
    """What the mask adds to the scores."""
    params = {"fill": float(fill), "keys": keys}
    if mask.ndim > 1:
        mask = ctx.view(mask, (mask.shape[0], 1, *(1, *mask.shape[1:])[-2:]))
        return elementwise(ctx, "select(0.0, params.fill, mask <= 0)", np.float32, params, mask=mask)
    is_hidden, sources = "i % params.keys >= end", {"end": Strided(mask, (1, 0, 0, 0))}
    if mask.size == 2 * batch:
        is_hidden, sources["start"] = f"{is_hidden} || i % params.keys < start", Strided(mask, (1, 0, 0, 0), batch)
    return prim.evaluate(
        ctx, f"select(0.0, params.fill, {is_hidden})", np.float32, (batch, 1, 1, keys), sources, params
    )


def _padded_attention(
    ctx: Context,
    parts: Sequence[Heads],
    qkv: Sequence[Tensor],
    past: Sequence[Tensor | None],
    mask: Tensor | None,
    fill: float,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv
    (batch, _, tokens, _), before = q.shape, layout.past_length(parts, *past)
    keys = before + k.shape[2]
    layout.require_padding_mask(mask, parts[0], keys)
    layout.require_score_bias(scoring.bias, parts[0], keys)
    spans = ctx.tensor(np.tile([before, keys], (batch, 1)), np.int32)
    if before:
        k, v = (appended(ctx, old, new, spans, keys, np.float32) for old, new in zip(past, (k, v), strict=True))
    padding = mask and _padding(ctx, mask, batch, keys, fill)
    scoring = replace(scoring, padding=padding, is_causal=scoring.is_causal and tokens > 1)
    return attend(ctx, q, k, v, spans, keys, scoring), k, v


@kernel(CONTRIB, "MultiHeadAttention")
def multi_head_attention(
    ctx: Context,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *sharing: Tensor | None,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Tensor | None, ...]:
    if any(sharing) or ctx.wants(3):
        raise Unsupported("its past and present share a buffer" if any(sharing) else "its scores are an output")
    prim.require_floats(query, key, value, bias, attention_bias, past_key, past_value)
    parts = layout.multi_heads(query, key, value, bias, num_heads)
    qkv = [split(ctx, part, (query, key, value)[part.source], bias) for part in parts]
    scoring = Scoring(scale, bias=attention_bias, is_causal=bool(unidirectional))
    y, *cache = _padded_attention(ctx, parts, qkv, [past_key, past_value], mask, mask_filter_value, scoring)
    present = [prim.convert(ctx, x, query.dtype) if ctx.wants(at) else None for at, x in enumerate(cache, 1)]
    return joined(ctx, y, query.dtype), *present, None


@kernel(CONTRIB, "Attention")
def attention(
    ctx: Context,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Tensor, Tensor | None]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("it has rotary embeddings" if do_rotary else "its past and present share a buffer")
    prim.require_floats(x, weights, bias, past, attention_bias)
    parts = layout.projected_heads(x, weights, bias, num_heads, qkv_hidden_sizes)
    layout.require_stacked_past(past)
    projected = multiply(ctx, x, weights)
    qkv = [split(ctx, part, projected, bias) for part in parts]
    halves = [past and ctx.op("Gather", past, at, axis=0) for at in range(2)]
    scoring = Scoring(scale, bias=attention_bias, is_causal=bool(unidirectional))
    y, *cache = _padded_attention(ctx, parts, qkv, halves, mask, mask_filter_value, scoring)
    present = None
    if ctx.wants(1):
        present = prim.convert(ctx, ctx.op("Concat", *(ctx.view(t, (1, *t.shape)) for t in cache), axis=0), x.dtype)
    return joined(ctx, y, x.dtype), present
