"""Mixtures of experts. Each token goes through only the experts that it chooses, and the choice stays on the GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuonnx.graph.attributes.experts import Layer, checked_experts
from gpuonnx.graph.attributes.shapes import CONTRIB
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.block_weights.matmul import PackedMatrices, times_packed
from gpuonnx.providers.wgpu.ops.indexing.gather import take
from gpuonnx.providers.wgpu.ops.linalg.matmul import times_chosen
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, elementwise, kernel

_GATE = "min_f32(x, params.early_limit)"
_ACTIVATIONS = {
    "identity": "x",
    "relu": "max_f32(x, 0.0)",
    "relu2": "squared(max_f32(x, 0.0))",
    "gelu": "gelu_by_tanh(x)",
    "geglu": "gelu_by_tanh(x)",
    "silu": "x * logistic(x)",
    "swiglu": f"min_f32({_GATE} * logistic(params.alpha * {_GATE}), params.late_limit)",
}


def _linear(ctx: Context, x: Tensor, layer: Layer[Tensor], chosen: Tensor) -> Tensor:
    """`x` has a row for each token, or for each choice. The result has one for each choice."""
    columns = layer.weights.shape[1]
    if layer.packing and layer.scales:
        zero_lines = columns if layer.zeros and layer.zeros.ndim == 2 else 1
        y = times_packed(
            ctx, x, PackedMatrices(layer.packing, layer.weights, layer.scales, layer.zeros, zero_lines), chosen
        )
    else:
        choices = chosen if x.shape[0] == chosen.shape[0] else ctx.view(chosen, (chosen.size, 1))
        y = times_chosen(ctx, x, layer.weights, choices, is_transposed=True)
    y = ctx.view(y, (chosen.size, columns))
    if not layer.bias:
        return y
    return elementwise(ctx, "y + bias", np.float32, y=y, bias=take(ctx, layer.bias, ctx.view(chosen, [chosen.size]), 0))


def _activated(ctx: Context, x: Tensor, linear: Tensor | None, settings: Mapping[str, Any]) -> Tensor:
    activation, (rows, width) = settings["activation_type"], x.shape
    sources = {"x": Strided(x, (width, 1))} | ({"other": Strided(linear, (width, 1))} if linear else {})
    if activation in ("swiglu", "geglu") and not linear:
        step, offset = (2, 1) if settings["swiglu_fusion"] == 1 else (1, width // 2)
        sources, width = {"x": Strided(x, (width, step)), "other": Strided(x, (width, step), offset)}, width // 2
    formula = _ACTIVATIONS[activation]
    if activation == "swiglu":
        formula += " * (max_f32(min_f32(other, params.limit), -params.limit) + params.beta)"
    elif "other" in sources:
        formula += " * other"
    limit, is_late = float(settings["swiglu_limit"]), settings["swiglu_limit_after_activation"]
    params = {"alpha": float(settings["activation_alpha"]), "beta": float(settings["activation_beta"]), "limit": limit}
    params |= {"early_limit": np.inf if is_late else limit, "late_limit": limit if is_late else np.inf}
    return prim.evaluate(ctx, formula, np.float32, (rows, width), sources, params)


def _routed(ctx: Context, router: Tensor, mixing: Tensor | None, settings: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their shares of its result."""
    (tokens, count), k = router.shape, settings["k"]
    chosen = prim.convert(ctx, ctx.op("TopK", router, [k], outputs=2)[1], np.int32)
    shares = (
        prim.convert(ctx, mixing, np.float32) if mixing else ctx.op("Softmax", prim.convert(ctx, router, np.float32))
    )
    places = elementwise(ctx, "i / params.k * params.count + chosen", np.int32, {"k": k, "count": count}, chosen=chosen)
    shares = take(ctx, ctx.view(shares, [tokens * count]), places, 0)
    if settings["normalize_routing_weights"]:
        shares = elementwise(ctx, "x / total", np.float32, x=shares, total=prim.fold(ctx, shares, [1], "add"))
    return chosen, shares


def _mixture(ctx: Context, inputs: Sequence[Any], attributes: Mapping[str, Any], is_quantized: bool) -> Tensor:
    experts, (x, router) = checked_experts(inputs, attributes, is_quantized), inputs[:2]
    for layer in filter(None, [experts.up, experts.down, experts.linear]):
        prim.require_floats(x, router, experts.mixing, layer.bias, None if is_quantized else layer.weights)
        prim.require_floats(layer.scales or x)
        prim.require_dtype("a zero point", layer.zeros, np.uint8)
    chosen, shares = _routed(ctx, router, experts.mixing, experts.settings)
    rows = ctx.view(x, (router.shape[0], x.shape[-1]))
    linear = _linear(ctx, rows, experts.linear, chosen) if experts.linear else None
    inner = _activated(ctx, _linear(ctx, rows, experts.up, chosen), linear, experts.settings)
    y = ctx.view(_linear(ctx, inner, experts.down, chosen), (*chosen.shape, x.shape[-1]))
    y = elementwise(ctx, "y * share", np.float32, y=y, share=ctx.view(shares, (*chosen.shape, 1)))
    return ctx.view(prim.convert(ctx, prim.fold(ctx, y, [1], "add"), x.dtype), x.shape)


MIXTURES = [
    kernel(CONTRIB, "MoE")(lambda ctx, *inputs, **attributes: _mixture(ctx, inputs, attributes, False)),
    kernel(CONTRIB, "QMoE")(lambda ctx, *inputs, **attributes: _mixture(ctx, inputs, attributes, True)),
]
