"""Attention and rotary embeddings."""

from collections.abc import Sequence

import numpy as np

from gpuonnx.errors import Unsupported
from gpuonnx.graph.attributes import attention as layout
from gpuonnx.graph.attributes.attention import Heads
from gpuonnx.graph.attributes.shapes import require, require_dtype
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array
from gpuonnx.providers.cpu.ops.contrib.float64 import InFloat64, contrib
from gpuonnx.providers.cpu.ops.contrib.normalization import root_mean_square


def _split(parts: Sequence[Heads], sources: Sequence[Array | None], bias: Array | None = None) -> list[Array]:
    found = []
    for part in parts:
        flat = np.ascontiguousarray(sources[part.source]).reshape(-1)[part.offset :]
        x = np.lib.stride_tricks.as_strided(flat, part.shape, [flat.itemsize * step for step in part.strides]).copy()
        if bias is not None and part.bias_offset is not None:
            _, heads, _, size = part.shape
            x += bias[part.bias_offset :][: heads * size].reshape(heads, 1, size)
        found.append(x)
    return found


def _joined(y: Array) -> Array:
    batch, heads, tokens, size = y.shape
    return y.swapaxes(1, 2).reshape(batch, tokens, heads * size)


def _softmax(scores: Array, sink: float = -np.inf) -> Array:
    """A sink is one more score, whose key has no value."""
    peak = scores.max(-1, keepdims=True, initial=sink)
    weights = np.exp(scores - peak)
    return np.asarray(weights / (weights.sum(-1, keepdims=True) + np.exp(sink - peak)))


def _rotated(x: Array, positions: Array, cos: Array, sin: Array, width: int, interleaved: int) -> Array:
    """Pairs of the first `width` values of each head are turned by the angles at the token's position."""
    for wrong in positions[(positions < 0) | (positions >= len(cos))][:1]:
        require(False, f"a token's position is {wrong}, but must be in [0, {len(cos) - 1}], the rows of cos_cache")
    half = width // 2
    cos, sin = (table[positions, :half][:, None].astype(np.float64) for table in (cos, sin))
    first, second = (slice(0, width, 2), slice(1, width, 2)) if interleaved else (slice(half), slice(half, width))
    y = x.copy()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y


def _rotary_embedding(
    node: Node,
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Array:
    if scale != 1:
        raise Unsupported("the specification does not say what scale multiplies")
    part, width = layout.rotary_heads(x, positions, cos, sin, num_heads, rotary_embedding_dim)
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + np.arange(part.shape[2])
    y = _rotated(_split([part], [x])[0], positions, cos, sin, width, interleaved)
    return y if x.ndim == 4 else _joined(y)


def _group_query_attention(
    node: Node,
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    seqlens_k: Array,
    total_sequence_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    bias: Array | None = None,
    sinks: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    query_seqlens: Array | None = None,
    **attributes: object,
) -> tuple[Array, ...]:
    how = layout.GroupedSettings.of(attributes)
    parts = layout.grouped_heads(query, key, value, how.num_heads, how.kv_num_heads)
    batch, heads, tokens, size = parts[0].shape
    require_dtype("total_sequence_length", total_sequence_length, np.int32)
    total, given = int(total_sequence_length.item()), layout.past_length(parts, past_key, past_value)
    layout.require_grouped_inputs(parts[0], total, seqlens_k, positions, bias, sinks, q_norm, k_norm, query_seqlens)
    before, after = layout.token_counts(seqlens_k, tokens, query_seqlens)
    layout.require_token_counts(before, after, tokens, given, total)
    q, k, v = _split(parts, [query, key, value])
    if q_norm is not None and k_norm is not None:
        q, k = root_mean_square(q, how.q_epsilon)[0] * q_norm, root_mean_square(k, how.k_epsilon)[0] * k_norm
    places = before[:, None] + np.arange(tokens)
    if how.do_rotary:
        layout.require_rotary_tables(cos, sin, size)
        assert cos is not None and sin is not None
        if positions is None:
            positions = np.where(places < after[:, None], places, 0)
        elif tokens == total and query_seqlens is None:  # the first prompt
            positions = positions.flat[0] + places
        q, k = (_rotated(x, positions, cos, sin, 2 * cos.shape[1], how.rotary_interleaved) for x in (q, k))
    keys, values = np.zeros((2, batch, how.kv_num_heads, max(total, given), size))
    y = np.zeros(q.shape)
    for at, (start, end) in enumerate(zip(before, after, strict=True)):
        for cache, past, new in [(keys, past_key, k), (values, past_value, v)]:
            cache[at, :, :start] = 0 if past is None else past[at, :, :start]
            cache[at, :, start : start + tokens] = new[at, :, : cache.shape[2] - start]
        distances = np.minimum(places[at], end - 1)[:, None] - np.arange(end)
        is_hidden = ((distances < 0) & bool(how.causal)) | (distances >= (how.window or end))
        for head in range(heads):
            shared = head // (heads // how.kv_num_heads)
            scores = q[at, head] @ keys[at, shared, :end].T * (how.scale or size**-0.5)
            if how.softcap > 0:
                scores = how.softcap * np.tanh(scores / how.softcap)
            if bias is not None:
                scores += bias[at % len(bias), head % bias.shape[1], :, :end]
            sink = sinks[head] if sinks is not None else 0.0 if how.smooth_softmax == 1 else -np.inf
            y[at, head] = _softmax(np.where(is_hidden, -np.inf, scores), sink) @ values[at, shared, :end]
    return _joined(y), keys, values


def _padded_attention(
    parts: Sequence[Heads],
    qkv: Sequence[Array],
    past: Sequence[Array | None],
    mask: Array | None,
    bias: Array | None,
    unidirectional: int,
    scale: float,
    mask_filter_value: float,
) -> tuple[Array, Array, Array]:
    q, *new = qkv
    before = layout.past_length(parts, *past)
    k, v = (x if old is None else np.concatenate([old, x], 2) for old, x in zip(past, new, strict=True))
    (batch, heads, tokens, size), keys = q.shape, k.shape[2]
    layout.require_padding_mask(mask, parts[0], keys)
    layout.require_score_bias(bias, parts[0], keys)
    added = 0.0 if mask is None else np.where(layout.is_padding(mask, batch, keys), mask_filter_value, 0.0)
    is_hidden = layout.is_ahead(tokens, keys, before) & bool(unidirectional)
    y = np.empty((batch, heads, tokens, v.shape[3]))
    for head in range(heads):
        scores = q[:, head] @ k[:, head].swapaxes(1, 2) * (scale or size**-0.5) + added
        if bias is not None:
            scores += bias[:, head % bias.shape[1]]
        y[:, head] = _softmax(np.where(is_hidden, -np.inf, scores)) @ v[:, head]
    return _joined(y), k, v


def _multi_head_attention(
    node: Node,
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *sharing: Array | None,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Array, ...]:
    if any(x is not None for x in sharing):
        raise Unsupported("its past and present share a buffer")
    parts = layout.multi_heads(query, key, value, bias, num_heads)
    qkv, past = _split(parts, [query, key, value], bias), [past_key, past_value]
    return _padded_attention(parts, qkv, past, mask, attention_bias, unidirectional, scale, mask_filter_value)


def _attention(
    node: Node,
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_sequence_length: Array | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Array, ...]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("it has rotary embeddings, or its past and present share a buffer")
    parts = layout.projected_heads(x, weights, bias, num_heads, qkv_hidden_sizes)
    layout.require_stacked_past(past)
    qkv, halves = _split(parts, [x @ weights], bias), [None, None] if past is None else list(past)
    y, k, v = _padded_attention(parts, qkv, halves, mask, attention_bias, unidirectional, scale, mask_filter_value)
    return (y, np.stack([k, v])) if any(node.outputs[1:]) else (y,)


CORRECTIONS = contrib(
    Attention=_attention,
    GroupQueryAttention=InFloat64(_group_query_attention, tables=(3, 4, 7, 8)),
    MultiHeadAttention=_multi_head_attention,
    RotaryEmbedding=InFloat64(_rotary_embedding, tables=(2, 3)),
)
