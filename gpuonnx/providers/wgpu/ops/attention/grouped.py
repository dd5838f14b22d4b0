"""GroupQueryAttention. Its cache grows with each step, or has a fixed length and is filled."""

from typing import Any

import numpy as np

from gpuonnx.graph.attributes import attention as layout
from gpuonnx.graph.attributes.shapes import CONTRIB
from gpuonnx.graph.values import Array
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.attention.core import Scoring, appended, attend, joined, split
from gpuonnx.providers.wgpu.ops.attention.rotary import given_positions, rotated
from gpuonnx.providers.wgpu.ops.reduction.normalization import rms_normalized
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, kernel, require


def _spans(ctx: Context, seqlens_k: Tensor, query_seqlens: Tensor | None, tokens: int) -> Tensor:
    """[batch, 2]: each sequence's tokens before this step, and after it."""
    sources = {"last": Strided(seqlens_k, (1, 0))} | (
        {"fresh": Strided(query_seqlens, (1, 0))} if query_seqlens else {}
    )
    formula = f"last + 1 - select(0, {'fresh' if query_seqlens else 'min(last + 1, params.tokens)'}, i % 2 == 0)"
    return prim.evaluate(ctx, formula, np.int32, (seqlens_k.size, 2), sources, {"tokens": tokens})


def _own_positions(ctx: Context, spans: Tensor, tokens: int) -> Tensor:
    """Padding gets position 0, which every table has."""
    sources = {"start": Strided(spans, (2, 0)), "end": Strided(spans, (2, 0), 1)}
    formula = "select(0, start + i % params.tokens, start + i % params.tokens < end)"
    return prim.evaluate(ctx, formula, np.int32, (spans.shape[0], tokens), sources, {"tokens": tokens})


@kernel(CONTRIB, "GroupQueryAttention")
def group_query_attention(
    ctx: Context,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor | None, ...]:
    how = layout.GroupedSettings.of(attributes)
    prim.require_floats(query, key, value, past_key, past_value, cos, sin, bias, sinks, q_norm, k_norm)
    parts = layout.grouped_heads(query, key, value, how.num_heads, how.kv_num_heads)
    (batch, heads, tokens, size), cached = parts[0].shape, layout.past_length(parts, past_key, past_value)
    prim.require_dtype("total_sequence_length", total_sequence_length, np.int32)
    total = int(ctx.read(prim.as_scalar(ctx, "total_sequence_length", total_sequence_length)))
    layout.require_grouped_inputs(parts[0], total, seqlens_k, position_ids, bias, sinks, q_norm, k_norm, query_seqlens)
    spans = _spans(ctx, seqlens_k, query_seqlens, tokens)
    angles = cos.shape[0] if how.do_rotary and cos and cos.ndim and not position_ids else total

    def check(values: Array) -> None:
        layout.require_token_counts(values[:, 0], values[:, 1], tokens, cached, total)
        longest = values.max(initial=0)
        require(longest <= angles, f"a sequence has {longest} tokens, but cos_cache has only {angles} rows")

    prim.check_values(ctx, spans, check)
    q, k, v = (split(ctx, part, (query, key, value)[part.source]) for part in parts)
    if q_norm and k_norm:
        (q,) = rms_normalized(ctx, q, [3], how.q_epsilon, q_norm, np.float32)
        (k,) = rms_normalized(ctx, k, [3], how.k_epsilon, k_norm, np.float32)
    if how.do_rotary:
        layout.require_rotary_tables(cos, sin, size)
        assert cos and sin
        if position_ids:
            is_prompt = tokens == total and not query_seqlens
            positions = given_positions(ctx, position_ids, (batch, tokens), cos.shape[0], is_prompt)
        else:
            positions = _own_positions(ctx, spans, tokens)
        q, k = (rotated(ctx, x, positions, cos, sin, 2 * cos.shape[1], how.rotary_interleaved) for x in (q, k))
    k = appended(ctx, past_key, k, spans, max(total, cached), query.dtype)
    v = appended(ctx, past_value, v, spans, max(total, cached), query.dtype)
    if how.smooth_softmax == 1 and not sinks:
        sinks = ctx.zeros([heads], np.float32)
    scoring = Scoring(how.scale, how.softcap, bias, None, bool(how.causal), how.window, sinks)
    return joined(ctx, attend(ctx, q, k, v, spans, total, scoring), query.dtype), k, v, None
