"""Operators that ONNX defines as functions, where an engine departs from the definition."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import require_valid_shapes
from gpuonnx.graph.values import HALF_FLOATS, Array, Value, as_float32, dtype_of
from gpuonnx.providers.cpu.engines import numpy_engine


def _affine_grid(node: Node, theta: Array, size: Array, *, align_corners: int) -> Array:
    """onnx.reference divides by zero on an axis of one, and onnxruntime refuses an empty one."""
    batch, _, *spatial = size.tolist()
    if len(spatial) not in (2, 3) or theta.shape != (batch, len(spatial), len(spatial) + 1):
        raise InvalidNode(f"theta has shape {list(theta.shape)}, which does not suit the size {size.tolist()}")
    axes = [np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in spatial]
    positions = np.stack([*reversed(np.meshgrid(*axes, indexing="ij")), np.ones(spatial)], -1)
    return np.asarray(np.einsum("...j,nij->n...i", positions, theta.astype(np.float64)), theta.dtype, order="C")


def _attention(node: Node, *inputs: Any, is_causal: int, **attributes: Any) -> tuple[Value, ...]:
    """Given one row of mask for all queries, onnx.reference gives them all the first one's causal mask."""
    (q, k, v), mask = inputs[:3], (*inputs, None)[3]
    past = (*inputs, None, None, None)[4:6]
    keys = k.shape[-2] + (0 if past[0] is None else past[0].shape[2])
    if 0 in (len(q), q.shape[-2], keys):
        require_valid_shapes(node, inputs)
        return _empty_attention(q, k, v, past, attributes.get("q_num_heads", 0), attributes.get("kv_num_heads", 0))
    if not is_causal or mask is None or (mask.ndim > 1 and mask.shape[-2] != 1):
        raise Unsupported("onnx.reference is right on this Attention")
    rows = np.broadcast_to(mask, (*mask.shape[:-2], q.shape[-2], mask.shape[-1]))
    return tuple(numpy_engine().run(node, [q, k, v, rows, *inputs[4:]]))


def _attention_with_masked_scores(node: Node, *inputs: Any, **attributes: Any) -> tuple[Value, ...]:
    """Where a score is masked, onnxruntime gives the least finite float in place of -inf."""
    if len(node.outputs) < 4 or attributes["qk_matmul_output_mode"] != 2:
        raise Unsupported("the masked scores are not asked for")
    wide = [as_float32(x) if x is not None and x.dtype in HALF_FLOATS else x for x in inputs]
    require_valid_shapes(node, inputs)
    try:
        results: Sequence[Value] = _attention(node, *wide, **attributes)
    except Unsupported:
        results = numpy_engine().run(node, wide)
    dtypes = [inputs[at].dtype for at in (0, 1, 2, 0)]
    return tuple(None if x is None else x.astype(dtype) for x, dtype in zip(results, dtypes, strict=True))


def _empty_attention(
    q: Array, k: Array, v: Array, past: Sequence[Array | None], q_heads: int, kv_heads: int
) -> tuple[Array, ...]:
    """Both engines fail without queries or keys. A query that attends to nothing gives zeros."""
    if q.ndim == 3:
        k, v = (x.reshape(*x.shape[:2], kv_heads, x.shape[2] // kv_heads).swapaxes(1, 2) for x in (k, v))
    k, v = (new if old is None else np.concatenate([old, new], 2) for old, new in zip(past, (k, v), strict=True))
    y = np.zeros((*q.shape[:-1], v.shape[3] * (q_heads if q.ndim == 3 else 1)), q.dtype)
    return y, k, v, np.zeros((len(q), q_heads or q.shape[1], q.shape[-2], k.shape[2]), q.dtype)


def _loss(
    node: Node,
    scores: Array,
    target: Array,
    weight: Array | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> tuple[Array, Array]:
    """onnxruntime fails on an empty batch, and rounds the smallest cross entropies to zero."""
    require_valid_shapes(node, [scores, target, weight][: len(node.inputs)])
    logs, classes = scores.astype(np.float64), scores.shape[1]
    if node.op_type == "SoftmaxCrossEntropyLoss":
        logs = logs - logs.max(1, keepdims=True)
        is_peak = logs == 0
        others = np.exp(logs).sum(1, keepdims=True, where=~is_peak)
        logs -= np.log1p(others + (is_peak.sum(1, keepdims=True) - 1))
    counted = target != ignore_index
    chosen = np.where(counted, target, 0)
    for wrong in chosen[(chosen < -classes) | (chosen >= classes)][:1]:  # the function body counts negative ones back
        raise InvalidNode(f"target holds {wrong}, but must be in [0, {classes - 1}] or equal ignore_index")
    weights = np.where(counted, 1 if weight is None else weight.astype(np.float64)[chosen], 0)
    losses = np.where(counted, -np.take_along_axis(logs, chosen[:, None], 1)[:, 0] * weights, 0)
    loss = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]
    return np.asarray(loss).astype(scores.dtype), logs.astype(scores.dtype)


def _flex_attention(node: Node, q: Array, k: Array, v: Array, *captured: Value, **attributes: Any) -> Array:
    """onnx.reference hides the model's tensors from the subgraphs."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and often never needed

    if not captured:
        raise Unsupported("the subgraphs read nothing of the model")
    wide = np.promote_types(q.dtype, np.float32)
    precision = dtype_of(attributes["softmax_precision"]) if "softmax_precision" in attributes else wide

    def modified(name: str, x: Array) -> Array:
        if name not in attributes:
            return x
        graph = ir.serde.serialize_graph(attributes[name])
        feeds = {**dict(zip(node.capture_labels, captured, strict=True)), graph.input[0].name: x.astype(precision)}
        results: Any = ReferenceEvaluator(graph, opsets=dict(node.imports.opsets)).run(None, feeds)
        return np.asarray(results[0], wide)

    keys, values = (np.repeat(x.astype(wide), q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = modified("score_mod", q.astype(wide) @ keys.swapaxes(2, 3) * attributes.get("scale", q.shape[3] ** -0.5))
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(modified("prob_mod", weights / weights.sum(-1, keepdims=True)) @ values, q.dtype)


OVERRIDES = {
    "AffineGrid": _affine_grid,
    "Attention": _attention_with_masked_scores,
    "NegativeLogLikelihoodLoss": _loss,
    "SoftmaxCrossEntropyLoss": _loss,
    "ai.onnx.preview::FlexAttention": _flex_attention,
}
CORRECTIONS = {"Attention": _attention}
