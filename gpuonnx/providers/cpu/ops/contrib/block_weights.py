"""Operators on weights that are quantized in blocks, and mixtures of experts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuonnx.graph.attributes import matmul_nbits
from gpuonnx.graph.attributes.experts import Layer, checked_experts
from gpuonnx.graph.attributes.matmul_nbits import checked_packing, checked_table, times_packed, unpacked
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value
from gpuonnx.providers.cpu.ops.contrib.activations import gelu_by_tanh, logistic
from gpuonnx.providers.cpu.ops.contrib.float64 import InFloat64, contrib

_CHUNK = 1 << 18  # weights that are widened at a time


def _matmul_nbits(node: Node, *inputs: Array, **attributes: Value) -> Array:
    """In float32 unless the activations are float64, since it is most of the work of a language model."""
    checked_packing(attributes, inputs)
    x = inputs[0]
    bias = inputs[matmul_nbits.BIAS] if len(inputs) > matmul_nbits.BIAS else None
    y = matmul_nbits.multiply(node, inputs, x.astype(np.promote_types(x.dtype, np.float32), copy=False))
    return np.asarray(y if bias is None else y + bias, x.dtype)


def _gather_block_quantized(
    node: Node,
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    bits: int = 4,
    block_size: int = 128,
) -> Array:
    table = checked_table(data, scales, zeros, gather_axis, quantize_axis, bits, block_size)
    axis, size = table.gather_axis, table.shape[table.gather_axis]
    is_inside = ((-size <= indices) & (indices < size)).reshape(-1)
    rows = np.where(is_inside, indices.reshape(-1), 0) % size

    def taken(x: Array, at: Array, is_packed: bool) -> Array:
        x = x.take(at, axis)
        return unpacked(x, table.bits, np.dtype(np.float64)) if is_packed else x.astype(np.float64)

    def spread(x: Array, is_packed: bool) -> Array:
        if table.quantize_axis == axis:
            return taken(x, rows // table.block, is_packed)
        blocks = np.arange(table.shape[table.quantize_axis]) // table.block
        return taken(x, rows, is_packed).take(blocks, table.quantize_axis)

    zero = table.zero if zeros is None else spread(zeros, table.bits < 8)
    y = (taken(data, rows, table.bits < 8) - zero) * spread(scales, False)
    y = np.where(is_inside.reshape(-1, *[1] * (data.ndim - 1 - axis)), y, 0)
    return y.reshape(*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])


def _linear(x: Array, layer: Layer[Array], expert: int) -> Array:
    weights = layer.weights[expert]
    if layer.packing and layer.scales is not None:
        zeros = None if layer.zeros is None else layer.zeros[expert]
        if zeros is not None and zeros.ndim == 1:  # packed along the columns
            zeros = unpacked(zeros, layer.packing.bits, x.dtype)[: len(weights)]
        y = times_packed(x, layer.packing, weights, layer.scales[expert], zeros)
    else:
        parts = np.array_split(weights, weights.size // _CHUNK + 1)
        y = np.concatenate([x @ part.astype(np.float64).T for part in parts], 1)
    return y if layer.bias is None else np.asarray(y + layer.bias[expert])


def _activated(x: Array, linear: Array | None, settings: Mapping[str, Any]) -> Array:
    activation, fusion = settings["activation_type"], settings["swiglu_fusion"]
    if activation in ("swiglu", "geglu") and fusion:
        x, linear = (x[:, ::2], x[:, 1::2]) if fusion == 1 else np.split(x, 2, 1)
    if activation == "swiglu":
        assert linear is not None
        limit, is_late = settings["swiglu_limit"], settings["swiglu_limit_after_activation"]
        x = x if is_late else np.minimum(x, limit)
        x = np.minimum(x * logistic(settings["activation_alpha"] * x), limit if is_late else np.inf)
        linear = np.clip(linear, -limit, limit) + settings["activation_beta"]
    elif activation in ("gelu", "geglu"):
        x = gelu_by_tanh(x)
    elif activation == "silu":
        x = x * logistic(x)
    elif activation != "identity":
        x = np.maximum(x, 0) ** (2 if activation == "relu2" else 1)
    return x if linear is None else x * linear


def _mixture(node: Node, x: Array, router: Array, *rest: Array | None, **attributes: Any) -> Array:
    experts = checked_experts([x, router, *rest], attributes, node.op_type == "QMoE")
    settings, rows = experts.settings, x.reshape(len(router), x.shape[-1])
    chosen = np.argsort(-router, 1, kind="stable")[:, : settings["k"]]
    shares = experts.mixing
    if shares is None:
        shares = np.exp(router - router.max(1, keepdims=True))
        shares /= shares.sum(1, keepdims=True)
    shares = np.take_along_axis(shares, chosen, 1)
    if settings["normalize_routing_weights"]:
        shares = shares / shares.sum(1, keepdims=True)
    y = np.zeros(rows.shape)
    for expert in np.unique(chosen):
        tokens, places = np.nonzero(chosen == expert)
        linear = _linear(rows[tokens], experts.linear, expert) if experts.linear else None
        inner = _activated(_linear(rows[tokens], experts.up, expert), linear, settings)
        y[tokens] += shares[tokens, places, None] * _linear(inner, experts.down, expert)
    return y.reshape(x.shape)


CORRECTIONS = contrib(
    GatherBlockQuantized=InFloat64(_gather_block_quantized, like=2),
    MoE=InFloat64(_mixture, tables=(2, 4, 6)),
)
# Given weights as inputs, onnxruntime dequantizes them whole. For some QMoE it rounds the activations to 8 bits.
OVERRIDES = contrib(
    MatMulNBits=InFloat64(_matmul_nbits, tables=(2, 3), widens=False),
    QMoE=InFloat64(_mixture, tables=(3, 6, 9), mixes_types=True),
)
