"""The steps that the attention operators share. Between them, tensors are [batch, heads, tokens, size] in float32."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from gpuonnx.graph.attributes.attention import Heads
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor


def split(ctx: Context, part: Heads, source: Tensor | None, bias: Tensor | None = None) -> Tensor:
    assert source
    operands = {"x": Strided(source, part.strides, part.offset)}
    if bias and part.bias_offset is not None:
        operands["bias"] = Strided(bias, (0, part.shape[3], 0, 1), part.bias_offset)
    return prim.evaluate(ctx, " + ".join(operands), np.float32, part.shape, operands)


def joined(ctx: Context, y: Tensor, dtype: DTypeLike) -> Tensor:
    """As [batch, tokens, heads * size]."""
    batch, heads, tokens, size = y.shape
    source = Strided(y, (heads * tokens * size, size, tokens * size, 1))
    rows = prim.evaluate(ctx, "y", dtype, (batch, tokens, heads, size), {"y": source})
    return ctx.view(rows, (batch, tokens, heads * size))


def appended(ctx: Context, past: Tensor | None, new: Tensor, spans: Tensor, length: int, dtype: DTypeLike) -> Tensor:
    """A cache of `length` rows. `spans` holds each sequence's tokens before this step, and after it."""
    batch, heads, tokens, size = new.shape
    cache = ctx.empty((batch, heads, length, size), dtype)
    reads = {"fresh": new, "spans": spans} | ({"past": past} if past else {})
    params = {"heads": heads, "tokens": tokens, "size": size, "length": length, "cached": past.shape[2] if past else 0}
    prim.launch(ctx, "attention_cache.wgsl", cache.size, reads, {"cache": cache}, params, has_past=bool(past))
    return cache


@dataclass(frozen=True)
class Scoring:
    """What happens to the products of queries and keys before the softmax, in this order."""

    scale: float = 0.0  # 0 for the inverse root of a head's size
    softcap: float = 0.0
    bias: Tensor | None = None  # broadcasts to [batch, heads, queries, keys]
    padding: Tensor | None = None  # likewise
    is_causal: bool = False
    window: int = 0
    sinks: Tensor | None = None  # one more score for each head, whose key has no value


def attend(ctx: Context, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, keys: int, scoring: Scoring) -> Tensor:
    """Only the first `keys` rows of the caches are read. The query heads that share one are rows of one product."""
    (batch, heads, tokens, size), (_, kv_heads, length, value_size) = q.shape, v.shape
    rows, width = heads // kv_heads * tokens, keys + bool(scoring.sinks)
    params = {"batch": [batch * kv_heads], "a_batch": [rows * size], "b_batch": [length * size]}
    params |= {"a_stride": [size, 1], "b_stride": [1, size]}
    layout = prim.Layout(batch * kv_heads, rows, keys, size, along_depth=(True, True))
    products = prim.product(ctx, "matmul.wgsl", layout, {"a": q, "b": k}, params, rank=1)

    scores = ctx.empty((batch, heads, tokens, width), np.float32)
    added = {name: x for name, x in [("bias", scoring.bias), ("padding", scoring.padding)] if x}
    strides = {f"{name}_stride": prim.broadcast_strides(x.shape, scores.shape) for name, x in added.items()}
    numbers = {"scale": float(scoring.scale or size**-0.5), "softcap": float(scoring.softcap)}
    prim.launch(
        ctx,
        "attention_scores.wgsl",
        scores.size,
        {"products": products, "spans": spans, **added} | ({"sinks": scoring.sinks} if scoring.sinks else {}),
        {"scores": scores},
        {"shape": scores.shape, "keys": keys, "window": min(scoring.window or keys, keys), **numbers, **strides},
        added=tuple(added),
        is_capped=scoring.softcap > 0,
        is_causal=scoring.is_causal,
        has_sinks=bool(scoring.sinks),
    )
    del products

    reads = {"weights": ctx.op("Softmax", scores, axis=-1), "values": v, "spans": spans}
    layout = prim.Layout(batch * kv_heads, rows, value_size, keys, along_depth=(True, False))
    y = prim.product(ctx, "attention_values.wgsl", layout, reads, {"line": width, "length": length, "heads": kv_heads})
    return ctx.view(y, (batch, heads, tokens, value_size))
