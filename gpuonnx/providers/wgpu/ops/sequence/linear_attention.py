"""LinearAttention, whose function body is a Scan."""

import numpy as np

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Tensor, Unsupported, elementwise, kernel, require

_RULES = {"linear": [], "gated": ["decay"], "delta": ["beta"], "gated_delta": ["decay", "beta"]}


@kernel("", "LinearAttention", since=27)
def linear_attention(
    ctx: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str,
    scale: float,
    chunk_size: int,
    v_num_heads: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    require(update_rule in _RULES, f"update_rule is {update_rule!r}, but must be one of {', '.join(_RULES)}")
    gates = {name: tensor for name, tensor in {"decay": decay, "beta": beta}.items() if tensor}
    needed = _RULES[update_rule]
    require(list(gates) == needed, f"it is given {list(gates)}, but update_rule {update_rule!r} takes {needed}")
    heads, readers = _head_counts(q_num_heads, kv_num_heads, v_num_heads)
    require(query.ndim == value.ndim == 3, "query and value must have rank 3")
    batch, steps = query.shape[:2]
    d_k, d_v = query.shape[2] // q_num_heads, value.shape[2] // heads
    require(d_k and d_v, "query and value must have at least one element for each head")
    widths = {"query": [q_num_heads * d_k], "key": [kv_num_heads * d_k], "value": [heads * d_v]}
    widths |= {"decay": [heads * d_k, heads], "beta": [1, heads]}
    reads = {"query": query, "key": key, "value": value, **gates}
    for name, tensor in reads.items():
        if tensor.shape not in [(batch, steps, width) for width in widths[name]]:
            prim.require_shape(name, tensor, (batch, steps, widths[name][-1]))
    past_state = past_state or prim.filled(ctx, (batch, heads, d_k, d_v), np.zeros(1, query.dtype))
    prim.require_shape("past_state", past_state, (batch, heads, d_k, d_v))
    tokens_at_once = prim.LOOP_BUDGET // ((d_k + 2) * (readers + 2))
    if not tokens_at_once:
        raise Unsupported(f"keys of {d_k:,} elements, read by {readers} heads each, are too long for one shader")

    state = elementwise(ctx, "x", np.float32, x=past_state)
    output = ctx.empty((batch, steps, heads * readers * d_v), query.dtype)
    states = ctx.empty((batch, steps if ctx.output_count > 2 else 0, heads, d_k, d_v), past_state.dtype)
    writes = {"state": state, "output": output} | ({"states": states} if states.size else {})
    params = {"steps": steps, "heads": heads, "readers": readers, "d_k": d_k, "d_v": d_v, "scale": scale or d_k**-0.5}
    params |= {f"{name}_width": tensor.shape[2] for name, tensor in reads.items()}
    for start in range(0, steps, tokens_at_once):
        span = {**params, "start": start, "end": min(steps, start + tokens_at_once)}
        prim.launch(ctx, "linear_attention.wgsl", batch * heads * d_v, reads, writes, span, bound=(*reads, *writes))
    return output, prim.convert(ctx, state, past_state.dtype), states


def _head_counts(queries: int, keys: int, values: int) -> tuple[int, int]:
    """How many heads the state has, and how many output heads read each."""
    require(
        min(queries, keys) > 0 and queries % keys == 0,
        f"q_num_heads is {queries}, but must be a positive multiple of kv_num_heads, {keys}",
    )
    require(
        values == 0 or (values > 0 and queries == keys and values % keys == 0),
        f"v_num_heads is {values}, but must be 0, or a multiple of kv_num_heads where that equals q_num_heads",
    )
    return values or keys, queries // keys
