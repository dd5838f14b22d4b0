"""What the specifications of onnxruntime's own operators leave open. The reference has accepted these inputs."""

from collections.abc import Sequence

import numpy as np

from gpuonnx.analysis.numerics.metrics import widened
from gpuonnx.graph.attributes.attention import is_ahead, is_padding, token_counts
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value

_QUERY_SEQLENS, _ROUTER_WEIGHTS = 16, 14  # their positions among the inputs


def beyond_sequence_ends(node: Node, inputs: Sequence[Value], got: Sequence[Value]) -> dict[int, Array]:
    """In a GroupQueryAttention, the results for padding and the rows of the cache that hold no token."""
    tokens = inputs[0].shape[1]
    before, after = token_counts(inputs[5], tokens, dict(enumerate(inputs)).get(_QUERY_SEQLENS))
    free = {0: (np.arange(tokens) >= (after - before)[:, None])[..., None]}
    for at in (at for at, name in enumerate(node.outputs) if name and at in (1, 2)):
        rows, held = got[at].shape[2], after
        if node.attributes.get("sliding_window_cache"):  # it drops its oldest tokens, several at a time
            dropped = rows - node.attributes["local_window_size"] + 1
            held = after + dropped * np.minimum((rows - after) // dropped, 0)
        free[at] = (np.arange(rows) >= held[:, None])[:, None, :, None]
    return {at: mask for at, mask in free.items() if mask.any()}


def fully_masked_queries(
    node: Node, inputs: Sequence[Value], got: Sequence[Value], mask_input: int
) -> dict[int, Array]:
    """A query that may see no key, as in left padding, may give any finite result."""
    given = dict(enumerate(inputs))
    mask, (batch, tokens, _) = given.get(mask_input), got[0].shape
    if mask is None or mask.ndim > 3:
        return {}
    if node.op_type == "Attention":
        past, fresh = given.get(4), tokens
    else:
        past, key = given.get(6), given.get(1)
        fresh = tokens if key is None else key.shape[2 if key.ndim == 4 else 1]
    before = 0 if past is None else past.shape[-2]
    keys = mask.shape[-1] if mask.ndim > 1 and mask.shape[-1] > 1 else before + fresh
    ahead = is_ahead(tokens, keys, keys - fresh) & bool(node.attributes.get("unidirectional"))
    is_blind = (is_padding(mask, batch, keys) | ahead).all(-1, keepdims=True)
    return {0: is_blind & np.isfinite(got[0])} if is_blind.any() else {}


def broken_router_ties(node: Node, inputs: Sequence[Value]) -> list[Sequence[Value]]:
    """Of two experts with equal scores, either may be chosen. These inputs favour the first, and then the last."""
    router = widened(inputs[1])
    if np.diff(np.sort(router), axis=-1).all():
        return []
    nudge = np.arange(router.shape[-1]) * 2.0**-48 * (np.abs(router) + 2.0**-40)
    return [[inputs[0], router + sign * nudge, *inputs[2:]] for sign in (-1, 1)]


def quantized_routings(node: Node, inputs: Sequence[Value]) -> list[Sequence[Value]]:
    """Unless a QMoE normalizes, its softmax is over the chosen experts on the CPU, and over all of them on CUDA."""
    versions, given = broken_router_ties(node, inputs), dict(enumerate(inputs))
    if node.attributes.get("normalize_routing_weights") or given.get(_ROUTER_WEIGHTS) is not None:
        return versions
    shares = np.exp(widened(inputs[1]) - inputs[1].max(-1, keepdims=True))
    shares /= shares.sum(-1, keepdims=True)
    padded = [[*version, *[None] * _ROUTER_WEIGHTS][:_ROUTER_WEIGHTS] for version in versions or [inputs]]
    return [*versions, *([*version, shares] for version in padded)]
