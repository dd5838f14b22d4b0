"""Rotary position embeddings."""

import numpy as np

from gpuonnx.graph.attributes.attention import rotary_heads
from gpuonnx.graph.attributes.shapes import CONTRIB
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.attention.core import joined, split
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, Unsupported, kernel


def rotated(
    ctx: Context, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, width: int, interleaved: int
) -> Tensor:
    """`positions` is [batch, tokens] in int32."""
    _, heads, tokens, size = x.shape
    y = ctx.empty(x.shape, np.float32)
    reads = {"x": x, "positions": positions, "cosines": cos, "sines": sin}
    params = {"heads": heads, "tokens": tokens, "size": size, "pairs": width // 2, "columns": cos.shape[1]}
    prim.launch(ctx, "rotary.wgsl", y.size, reads, {"y": y}, params, interleaved=bool(interleaved))
    return y


def given_positions(ctx: Context, ids: Tensor, shape: tuple[int, int], rows: int, is_start: bool) -> Tensor:
    """With `is_start`, only the first id counts, and each sequence goes on from it. The tables have `rows`."""
    if not is_start:
        prim.require_within(ctx, "position_ids", ids, 0, rows - 1)
        return prim.convert(ctx, ids, np.int32)
    prim.require_within(ctx, "position_ids", prim.rearrange(ctx, Strided(ids, [0]), [1]), 0, rows - shape[1])
    sources = {"first": Strided(ids, (0, 0))}
    return prim.evaluate(ctx, "i32(first.x) + i % params.tokens", np.int32, shape, sources, {"tokens": shape[1]})


@kernel(CONTRIB, "RotaryEmbedding")
def rotary_embedding(
    ctx: Context,
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if scale != 1:
        raise Unsupported("the specification does not say what scale multiplies")
    prim.require_floats(x, cos, sin)
    part, width = rotary_heads(x, position_ids, cos, sin, num_heads, rotary_embedding_dim)
    shape = part.shape[0], part.shape[2]
    positions = given_positions(ctx, position_ids, shape, cos.shape[0], position_ids.ndim < 2)
    y = rotated(ctx, x if x.ndim == 4 else split(ctx, part, x), positions, cos, sin, width, interleaved)
    return prim.convert(ctx, y, x.dtype) if x.ndim == 4 else joined(ctx, y, x.dtype)
