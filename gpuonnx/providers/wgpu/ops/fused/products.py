"""Matrix products and convolutions with transposes before them, or a sum and an activation after them."""

from collections.abc import Sequence
from typing import Any

from gpuonnx.graph.attributes.fused_products import activation_parameters, batch_order
from gpuonnx.graph.attributes.shapes import CONTRIB, require_one_of, sizes
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.fused.activations import biased
from gpuonnx.providers.wgpu.ops.linalg.matmul import multiply
from gpuonnx.providers.wgpu.ops.windows.conv import convolve
from gpuonnx.providers.wgpu.primitives import Context, Tensor, Unsupported, elementwise, kernel


def channels_to_front(ctx: Context, x: Tensor) -> Tensor:
    prim.require_rank("X", x, 3)
    return prim.permute(ctx, x, [0, x.ndim - 1, *range(1, x.ndim - 1)])


def channels_to_back(ctx: Context, x: Tensor) -> Tensor:
    return prim.permute(ctx, x, [0, *range(2, x.ndim), 1])


def _activated(ctx: Context, y: Tensor, activation: str, values: Sequence[float], like: Tensor) -> Tensor:
    parameters: dict[str, Any] = activation_parameters(activation, values)
    # At opset 6, each takes its parameters as attributes.
    return prim.convert(ctx, ctx.op(activation, y, opset=6, **parameters) if activation else y, like.dtype)


def _fused_matmul(
    ctx: Context,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    prim.require_floats(a, b)
    a, b = (
        prim.permute(ctx, x, batch_order(a, b)) if moves else x for x, moves in [(a, transBatchA), (b, transBatchB)]
    )
    y = multiply(ctx, a, b, bool(transA) and a.ndim > 1, bool(transB) and b.ndim > 1)
    if alpha == 1:
        return prim.convert(ctx, y, a.dtype)
    return elementwise(ctx, "params.alpha * y", a.dtype, {"alpha": float(alpha)}, y=y)


MATMULS = [kernel(CONTRIB, name)(_fused_matmul) for name in ("FusedMatMul", "TransposeMatMul")]


@kernel(CONTRIB, "GemmFastGelu")
def gemm_fast_gelu(ctx: Context, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    prim.require_floats(x, w)
    return biased(ctx, "gelu_by_tanh", multiply(ctx, x, w), bias, x)


@kernel(CONTRIB, "FusedGemm")
def fused_gemm(
    ctx: Context,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
) -> Tensor:
    if a.dtype.kind in "iu":
        raise Unsupported("the kernel multiplies floats")
    prim.require_floats(a, b, c)
    sizes("A", a, 2), sizes("B", b, 2)
    y = multiply(ctx, a, b, bool(transA), bool(transB))
    formula, operands = "params.alpha * y", {"y": y}
    if c and beta:
        prim.require_broadcasts_to("C", c, y)
        formula, operands["c"] = f"{formula} + params.beta * c", c
    y = elementwise(ctx, formula, y.dtype, {"alpha": float(alpha), "beta": float(beta)}, **operands)
    return _activated(ctx, y, activation, [x for x in (activation_alpha, activation_beta) if x is not None], a)


@kernel(CONTRIB, "FusedConv")
def fused_conv(
    ctx: Context,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    z: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    prim.require_floats(x, w, b, z)
    y = convolve(ctx, x, w, b, **geometry)
    if z:
        require_one_of("Z", z, y.shape)
        y = elementwise(ctx, "y + z", y.dtype, y=y, z=z)
    return _activated(ctx, y, activation, activation_params, x)


@kernel(CONTRIB, "NhwcConv")
def nhwc_conv(ctx: Context, x: Tensor, w: Tensor, b: Tensor | None = None, **geometry: Any) -> Tensor:
    return channels_to_back(ctx, fused_conv(ctx, channels_to_front(ctx, x), channels_to_front(ctx, w), b, **geometry))
