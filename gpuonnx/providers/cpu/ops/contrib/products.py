"""Matrix products and convolutions that are fused with transposes, a sum or an activation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuonnx.graph.attributes.fused_products import batch_order
from gpuonnx.graph.attributes.shapes import require_one_of, sizes
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array
from gpuonnx.providers.cpu.ops.contrib.activations import activated, gelu_by_tanh, with_bias
from gpuonnx.providers.cpu.ops.contrib.float64 import contrib
from gpuonnx.providers.cpu.ops.contrib.standard import standard


def _fused_matmul(
    node: Node,
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, transposes: int, transposes_batch: int) -> Array:
        x = x.transpose(batch_order(a, b)) if transposes_batch else x
        return x.swapaxes(-1, -2) if transposes and x.ndim > 1 else x

    return np.asarray(alpha * (arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB)))


def _fused_gemm(
    node: Node,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
) -> Array:
    sizes("A", a, 2), sizes("B", b, 2)
    y = _fused_matmul(node, a, b, alpha=alpha, transA=transA, transB=transB)
    if c is not None and beta:
        y += beta * c
    return activated(y, activation, [x for x in (activation_alpha, activation_beta) if x is not None])


def _fused_conv(
    node: Node,
    x: Array,
    w: Array,
    b: Array | None = None,
    z: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Array:
    y = standard("Conv", x, w, *[b] * (b is not None), **geometry)
    require_one_of("Z", z, y.shape)
    return activated(y if z is None else y + z, activation, activation_params)


def _nhwc_conv(node: Node, x: Array, w: Array, b: Array | None = None, **geometry: Any) -> Array:
    return np.moveaxis(_fused_conv(node, np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), b, **geometry), 1, -1)


CORRECTIONS = contrib(
    FusedConv=_fused_conv,
    FusedGemm=_fused_gemm,
    FusedMatMul=_fused_matmul,
    GemmFastGelu=lambda node, x, w, bias=None: gelu_by_tanh(with_bias(x @ w, bias)),
    NhwcConv=_nhwc_conv,
    TransposeMatMul=_fused_matmul,
)
