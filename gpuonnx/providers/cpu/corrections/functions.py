"""Operators that ONNX defines as functions, where an engine departs from the definition."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value, dtype_of


def _affine_grid(node: Node, theta: Array, size: Array, *, align_corners: int) -> Array:
    """onnx.reference divides by zero on an axis of one, and onnxruntime refuses an empty one."""
    batch, _, *spatial = size.tolist()
    if len(spatial) not in (2, 3) or theta.shape != (batch, len(spatial), len(spatial) + 1):
        raise InvalidNode(f"theta has shape {list(theta.shape)}, which does not suit the size {size.tolist()}")
    axes = [np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in spatial]
    positions = np.stack([*reversed(np.meshgrid(*axes, indexing="ij")), np.ones(spatial)], -1)
    return np.asarray(np.einsum("...j,nij->n...i", positions, theta.astype(np.float64)), theta.dtype, order="C")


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


OVERRIDES: dict[str, Callable[..., Value]] = {
    "AffineGrid": _affine_grid,
    "ai.onnx.preview::FlexAttention": _flex_attention,
}
