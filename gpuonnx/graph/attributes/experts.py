"""The layers of a mixture of experts, as MoE and QMoE give them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.attributes.matmul_nbits import Packing
from gpuonnx.graph.attributes.shapes import Shaped, require, require_one_of, sizes
from gpuonnx.text import shape_text

_T = TypeVar("_T", bound=Shaped)

_MAX_INPUTS = 21
_ACTIVATIONS = ("relu", "gelu", "silu", "identity", "relu2", "swiglu", "geglu")
_DEFAULTS = {
    **{"k": 1, "normalize_routing_weights": 0, "use_sparse_mixer": 0, "activation_type": "relu", "swiglu_fusion": 0},
    **{"activation_alpha": 1.0, "activation_beta": 0.0, "swiglu_limit": np.inf, "swiglu_limit_after_activation": 0},
    **{"expert_weight_bits": 4, "block_size": 0, "quant_type": "int", "weights_prepacked": -1, "accuracy_level": 0},
    **{f"fc{n}_expert_weight_bits": 0 for n in (1, 2, 3)},
}


@dataclass(frozen=True)
class Layer(Generic[_T]):
    """One linear layer of all the experts. The first axis of each tensor is the expert."""

    weights: _T
    bias: _T | None
    scales: _T | None = None
    zeros: _T | None = None
    packing: Packing | None = None


@dataclass(frozen=True)
class Experts(Generic[_T]):
    up: Layer[_T]
    down: Layer[_T]
    linear: Layer[_T] | None  # the third layer, whose result multiplies the activation
    mixing: _T | None  # weights to use in place of the router's probabilities
    settings: Mapping[str, Any]  # the attributes, with their defaults


def checked_experts(inputs: Sequence[_T | None], attributes: Mapping[str, Any], is_quantized: bool) -> Experts[_T]:
    settings = _checked_settings(attributes)
    padded: list[_T | None] = [*inputs, *[None] * _MAX_INPUTS]
    x, router, *rest = padded
    assert x is not None
    require(len(x.shape) in (2, 3), f"input has shape {shape_text(x.shape)}, but must have rank 2 or 3")
    tokens, hidden, count = int(np.prod(x.shape[:-1])), x.shape[-1], sizes("router_probs", router, 2)[1]
    require_one_of("router_probs", router, (tokens, count))
    require(0 < settings["k"] <= count, f"k is {settings['k']}, but must be from 1 to the {count} experts")
    step = 3 if is_quantized else 2
    is_gated = settings["activation_type"] in ("swiglu", "geglu")
    is_fused = is_gated and rest[2 * step] is None
    if is_fused != bool(is_gated and settings["swiglu_fusion"]):
        raise Unsupported("swiglu_fusion must be 0 with a third layer and 1 or 2 without, or providers differ")
    width = sizes("fc1_experts_weights", rest[0], 3)[1]
    inner = width // 2 if is_fused else width

    def layer(at: int, depth: int, columns: int) -> Layer[_T]:
        name, weights, bias = f"fc{at + 1}", rest[at * step], rest[at * step + step - 1]
        if weights is None:
            raise InvalidNode(f"{name}_experts_weights is omitted, but must be given")
        bits = settings[f"{name}_expert_weight_bits"] or settings["expert_weight_bits"]
        if is_quantized and bits not in (2, 4, 8):
            raise Unsupported(f"its weights have {bits} bits")
        pack = 8 // bits if is_quantized else 1
        if depth != columns and weights.shape == (count, depth, columns // pack):
            raise Unsupported("its weights have the transposed shape of older releases")
        require_one_of(f"{name}_experts_weights", weights, (count, columns, -(-depth // pack)))
        require_one_of(f"{name}_experts_bias", bias, (count, columns))
        if not is_quantized:
            return Layer(weights, bias)
        scales, zeros = rest[at * step + 1], rest[9 + at]
        packing = Packing(depth, columns, bits, settings["block_size"] or depth)
        return _checked_quantized(name, Layer(weights, bias, scales, zeros, packing), packing)

    up, down = layer(0, hidden, 2 * inner if is_fused else inner), layer(1, inner, hidden)
    mixing = rest[12] if is_quantized else None
    require_one_of("router_weights", mixing, (tokens, count))
    if is_quantized and mixing is None:  # as onnxruntime's CPU and WebGPU kernels read the specification
        settings["normalize_routing_weights"] = 1
    return Experts(up, down, None if rest[2 * step] is None else layer(2, hidden, inner), mixing, settings)


def _checked_settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    settings = _DEFAULTS | dict(attributes)
    for name in attributes:
        is_fixed = name in ("use_sparse_mixer", "quant_type") or (name, attributes[name]) == ("weights_prepacked", 1)
        if name not in _DEFAULTS or (is_fixed and attributes[name] != _DEFAULTS[name]):
            raise Unsupported(f"{name} is {attributes[name]!r}")
    activation, fusion = settings["activation_type"], settings["swiglu_fusion"]
    require(activation in _ACTIVATIONS, f"activation_type is {activation!r}, but must be one of {_ACTIVATIONS}")
    require(fusion in (0, 1, 2), f"swiglu_fusion is {fusion}, but must be 0, 1 or 2")
    return settings


def _checked_quantized(name: str, layer: Layer[_T], packing: Packing) -> Layer[_T]:
    count, (depth, columns, bits, block), blocks = layer.weights.shape[0], packing, packing.blocks
    require(layer.weights.dtype == np.uint8, f"{name}_experts_weights is {layer.weights.dtype.name}, not uint8")
    require(layer.scales is not None, f"{name}_scales is omitted, but must be given")
    require(
        block > 0 and depth % block == 0 and block * bits % 8 == 0,
        f"{name} has blocks of {block} values, which must fill whole bytes and divide its {depth} inputs",
    )
    is_whole = blocks == 1
    require_one_of(f"{name}_scales", layer.scales, (count, columns, blocks), *[(count, columns)] * is_whole)
    by_block, by_column = (count, columns, packing.bytes_for(blocks)), (count, packing.bytes_for(columns))
    require_one_of(f"{name}_zero_points", layer.zeros, by_block, *[by_column] * is_whole)
    return layer
