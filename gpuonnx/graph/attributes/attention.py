"""The sizes, masks and cache lengths of onnxruntime's attention operators."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuonnx.errors import Unsupported
from gpuonnx.graph.attributes.shapes import Shaped, require, require_dtype, require_one_of, share, sizes
from gpuonnx.graph.values import Array


class Heads(NamedTuple):
    """One of query, key and value, as [batch, heads, tokens, size], and where it lies in an input of the node."""

    source: int  # that input's position
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]
    offset: int = 0
    bias_offset: int | None = None  # where its part of the merged bias starts, if it gets one


def _in_rows(source: int, rows: Sequence[int], heads: int, size: int, offset: int = 0, head_stride: int = 0) -> Heads:
    batch, tokens, width = rows
    return Heads(source, (batch, heads, tokens, size), (tokens * width, head_stride or size, width, 1), offset)


def _with_bias(parts: Sequence[Heads], bias: Shaped | None) -> list[Heads]:
    *starts, end = itertools.accumulate((part.shape[1] * part.shape[3] for part in parts), initial=0)
    require_one_of("bias", bias, [end])
    return [part._replace(bias_offset=start) for part, start in zip(parts, starts, strict=True)]


def grouped_heads(query: Shaped, key: Shaped | None, value: Shaped | None, heads: int, kv_heads: int) -> list[Heads]:
    """For GroupQueryAttention. Without a key, each row of `query` holds all three."""
    rows = sizes("query", query, 3)
    share("num_heads", heads, "kv_num_heads", kv_heads)
    if key is None and value is None:
        size = share("a packed query", rows[2], "num_heads + 2 * kv_num_heads", heads + 2 * kv_heads)
        parts = [(heads, 0), (kv_heads, heads), (kv_heads, heads + kv_heads)]
        return [_in_rows(0, rows, count, size, before * size) for count, before in parts]
    size = share("query", rows[2], "num_heads", heads)
    if sizes("key", key, 3)[1] != rows[1]:
        raise Unsupported("the key has another number of tokens than the query")
    kv_rows = (*rows[:2], kv_heads * size)
    require_one_of("key", key, kv_rows)
    sizes("value", value, 3)
    require_one_of("value", value, kv_rows)
    return [_in_rows(0, rows, heads, size), *(_in_rows(source, kv_rows, kv_heads, size) for source in (1, 2))]


def multi_heads(
    query: Shaped, key: Shaped | None, value: Shaped | None, bias: Shaped | None, heads: int
) -> list[Heads]:
    """For MultiHeadAttention, in each of its layouts."""

    def interleaved(source: int, name: str, packed: Shaped | None, count: int) -> list[Heads]:
        batch, tokens, *_, size = sizes(name, packed, 5)
        require_one_of(name, packed, (query.shape[0], tokens, heads, count, size))
        rows = (batch, tokens, heads * count * size)
        return [_in_rows(source, rows, heads, size, at * size, count * size) for at in range(count)]

    if key is None:
        return _with_bias(interleaved(0, "a packed query", query, 3), bias)
    rows = sizes("query", query, 3)
    batch, size = rows[0], share("query", rows[2], "num_heads", heads)
    q = _in_rows(0, rows, heads, size)
    if value is None:
        kv = interleaved(1, "a packed key", key, 2)
        require_one_of("key", key, (*key.shape[:4], size))
        return _with_bias([q, *kv], bias)
    if len(key.shape) == 4:  # projected in an earlier step, bias included
        tokens, value_size = key.shape[2], sizes("value", value, 4)[3]
        kv = []
        for source, name, given, n in [(1, "key", key, size), (2, "value", value, value_size)]:
            require_one_of(name, given, (batch, heads, tokens, n))
            kv.append(Heads(source, (batch, heads, tokens, n), (heads * tokens * n, tokens * n, n, 1)))
        return [_with_bias([q, *kv], bias)[0], *kv]
    tokens, width = sizes("key", key, 3)[1], sizes("value", value, 3)[2]
    require_one_of("key", key, (batch, tokens, rows[2]))
    require_one_of("value", value, (batch, tokens, width))
    v = _in_rows(2, value.shape, heads, share("value", width, "num_heads", heads))
    return _with_bias([q, _in_rows(1, key.shape, heads, size), v], bias)


def projected_heads(x: Shaped, weights: Shaped, bias: Shaped | None, heads: int, widths: Sequence[int]) -> list[Heads]:
    """For Attention: the three parts of `x` times `weights`."""
    (batch, tokens, depth), width = sizes("input", x, 3), sizes("weights", weights, 2)[1]
    require_one_of("weights", weights, (depth, width))
    widths = list(widths) or [share("a row of weights", width, "the number of projections", 3)] * 3
    require(
        len(widths) == 3 and widths[0] == widths[1] and sum(widths) == width,
        f"qkv_hidden_sizes is {widths}, but must hold three sizes that add up to {width}, the first two equal",
    )
    parts = [
        _in_rows(0, (batch, tokens, width), heads, share("a projection", own, "num_heads", heads), sum(widths[:at]))
        for at, own in enumerate(widths)
    ]
    return _with_bias(parts, bias)


def past_length(parts: Sequence[Heads], past_key: Shaped | None, past_value: Shaped | None) -> int:
    """The rows of the given cache, whether or not they are filled."""
    if past_key is None and past_value is None:
        return 0
    length = sizes("past_key", past_key, 4)[2]
    for name, past, new in [("past_key", past_key, parts[1]), ("past_value", past_value, parts[2])]:
        sizes(name, past, 4)
        require_one_of(name, past, (*new.shape[:2], length, new.shape[3]))
    return length


def require_score_bias(bias: Shaped | None, query: Heads, keys: int) -> None:
    batch, heads, tokens, _ = query.shape
    require_one_of("attention_bias", bias, *((b, n, tokens, keys) for b in (batch, 1) for n in (heads, 1)))


def require_padding_mask(mask: Shaped | None, query: Heads, keys: int) -> None:
    """A vector holds each sequence's length, and then maybe its start. Other masks hold 0 for padding."""
    batch, _, tokens, _ = query.shape
    if mask is not None and len(mask.shape) == 4:
        raise Unsupported("its mask has rank 4")
    require_dtype("the mask", mask, np.int32)
    vectors = [batch], [2 * batch], [3 * batch + 2]
    require_one_of("the mask", mask, *vectors, (batch, keys), (batch, 1), (1, 1), (batch, tokens, keys))


def is_padding(mask: Array, batch: int, keys: int) -> Array:
    """Which keys the mask hides. It broadcasts to [batch, queries, keys]."""
    if mask.ndim > 1:
        return np.asarray(mask <= 0 if mask.ndim == 3 else mask[:, None] <= 0)
    starts = mask[batch:, None, None] if len(mask) == 2 * batch else 0
    return np.asarray((np.arange(keys) < starts) | (np.arange(keys) >= mask[:batch, None, None]))


def is_ahead(tokens: int, keys: int, before: int) -> Array:
    """Which keys a causal mask hides, as [queries, keys]. A lone query sees them all."""
    return np.asarray((np.arange(keys) > before + np.arange(tokens)[:, None]) & (tokens > 1))


def require_stacked_past(past: Shaped | None) -> None:
    if past is not None:
        require_one_of("past", past, (2, *sizes("past", past, 5)[1:]))


class GroupedSettings(NamedTuple):
    """The attributes of a GroupQueryAttention."""

    num_heads: int = 0
    kv_num_heads: int = 0
    scale: float = 0.0
    softcap: float = 0.0
    causal: int = 1
    local_window_size: int = -1
    smooth_softmax: int = -1
    do_rotary: int = 0
    rotary_interleaved: int = 0
    qk_norm_epsilon: float = 1e-6
    q_norm_epsilon: float = 0.0
    k_norm_epsilon: float = 0.0

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "GroupedSettings":
        """Any other attribute must be off, such as those of a quantized cache, or of one that evicts."""
        for name, value in attributes.items():
            if name not in cls._fields and value not in (0, "NONE"):
                raise Unsupported(f"{name} is {value!r}")
        return cls(**{name: value for name, value in attributes.items() if name in cls._fields})

    @property
    def window(self) -> int:
        """How many keys a query sees, its own included; 0 for all."""
        return max(self.local_window_size, 0)

    @property
    def q_epsilon(self) -> float:
        return self.q_norm_epsilon or self.qk_norm_epsilon

    @property
    def k_epsilon(self) -> float:
        return self.k_norm_epsilon or self.qk_norm_epsilon


def require_grouped_inputs(query: Heads, total: int, seqlens_k: Shaped, *others: Shaped | None) -> None:
    """The others are position_ids, attention_bias, head_sink, the two norm weights and query_seqlens."""
    batch, heads, tokens, size = query.shape
    positions, bias, sinks, q_norm, k_norm, query_seqlens = others
    require(total >= max(tokens, 1), f"total_sequence_length is {total}, but must be at least {max(tokens, 1)}")
    is_chunk = 1 < tokens < total and query_seqlens is None
    require(
        batch == 1 or not is_chunk, f"it has {batch} sequences, but several tokens after a past need 1 or query_seqlens"
    )
    require_dtype("seqlens_k", seqlens_k, np.int32)
    require_dtype("query_seqlens", query_seqlens, np.int32)
    require_dtype("position_ids", positions, np.int64)
    require_one_of("seqlens_k", seqlens_k, [batch], [batch, 1], *[[]] * (batch == 1))
    require_one_of("query_seqlens", query_seqlens, [batch])
    require_one_of("position_ids", positions, (batch, tokens))
    require_score_bias(bias, query, total)
    require_one_of("head_sink", sinks, [heads])
    require((q_norm is None) == (k_norm is None), "q_norm_weight and k_norm_weight must be given together")
    require_one_of("q_norm_weight", q_norm, [size])
    require_one_of("k_norm_weight", k_norm, [size])


def require_token_counts(before: Array, after: Array, tokens: int, cached: int, total: int) -> None:
    for at, (start, end) in enumerate(zip(before.tolist(), after.tolist(), strict=True)):
        given = f"seqlens_k[{at}] is {end - 1}, but"
        require(0 < end <= total, f"{given} must be from 0 to {total - 1}, one less than total_sequence_length")
        require(0 <= start <= end <= start + tokens, f"{given} query_seqlens says that {end - start} tokens are new")
        require(start <= cached, f"{given} that needs {start} tokens in past_key, which has {cached}")


def token_counts(seqlens_k: Array, tokens: int, query_seqlens: Array | None) -> tuple[Array, Array]:
    """For each sequence of a GroupQueryAttention, its tokens before this step, and after it."""
    after = seqlens_k.reshape(-1).astype(np.int64) + 1
    return after - (np.minimum(after, tokens) if query_seqlens is None else query_seqlens.reshape(-1)), after


def rotary_heads(x: Shaped, positions: Shaped, cos: Shaped, sin: Shaped, heads: int, rotated: int) -> tuple[Heads, int]:
    """For RotaryEmbedding: its input, and how many values of each head are rotated."""
    half = sizes("cos_cache", cos, 2)[1]
    if len(x.shape) == 4:
        batch, heads, tokens, size = x.shape
        part = Heads(0, (batch, heads, tokens, size), (heads * tokens * size, tokens * size, size, 1))
    else:
        width = sizes("input", x, 3)[2]
        require(heads or not rotated, "num_heads must be given with rotary_embedding_dim")
        heads = heads if rotated else share("input", width, "twice the width of cos_cache", 2 * half)
        part = _in_rows(0, x.shape, heads, share("input", width, "num_heads", heads))
    require_dtype("position_ids", positions, np.int64)
    require_one_of("position_ids", positions, (part.shape[0], part.shape[2]), [1], [])
    rotated = rotated or part.shape[3]
    require_rotary_tables(cos, sin, part.shape[3])
    require(2 * half in (rotated, part.shape[3]), f"cos_cache has {half} columns, but must have {rotated // 2}")
    require(rotated <= 2 * half and not rotated % 2, f"rotary_embedding_dim is {rotated}, but must be even and fit")
    return part, rotated


def require_rotary_tables(cos: Shaped | None, sin: Shaped | None, size: int) -> None:
    rows, half = sizes("cos_cache", cos, 2)
    sizes("sin_cache", sin, 2)
    require_one_of("sin_cache", sin, (rows, half))
    require(2 * half <= size, f"cos_cache has {half} columns, but must have at most half of a head's {size}")
