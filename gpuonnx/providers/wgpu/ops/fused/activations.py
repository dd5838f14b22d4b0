"""The Gelu family, with a bias before it."""

from gpuonnx.graph.attributes.shapes import CONTRIB, require_one_of, share
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, elementwise, kernel


def biased(ctx: Context, function: str, x: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    prim.require_floats(like, bias)
    require_one_of("bias", bias, x.shape[-1:])
    if bias:
        return elementwise(ctx, f"{function}(x + bias)", like.dtype, x=x, bias=bias)
    return elementwise(ctx, f"{function}(x)", like.dtype, x=x)


GELUS = [
    kernel(CONTRIB, "Gelu")(lambda ctx, x: biased(ctx, "gelu_by_erf", x, None, x)),
    kernel(CONTRIB, "BiasGelu")(lambda ctx, x, bias: biased(ctx, "gelu_by_erf", x, bias, x)),
    kernel(CONTRIB, "FastGelu")(lambda ctx, x, bias=None: biased(ctx, "gelu_by_tanh", x, bias, x)),
]


@kernel(CONTRIB, "QuickGelu")
def quick_gelu(ctx: Context, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    prim.require_floats(x)
    return elementwise(ctx, "x * logistic(params.alpha * x)", x.dtype, {"alpha": float(alpha)}, x=x)


@kernel(CONTRIB, "BiasSplitGelu")
def bias_split_gelu(ctx: Context, x: Tensor, bias: Tensor) -> Tensor:
    prim.require_floats(x, bias)
    require_one_of("bias", bias, x.shape[-1:])
    half = share("a row of X", bias.size, "the number of halves", 2)
    rows, vector = prim.dense_strides(x.shape), prim.broadcast_strides(bias.shape, x.shape)
    sources = {"a": Strided(x, rows), "a_bias": Strided(bias, vector)}
    sources |= {"b": Strided(x, rows, half), "b_bias": Strided(bias, vector, half)}
    return prim.evaluate(ctx, "(a + a_bias) * gelu_by_erf(b + b_bias)", x.dtype, (*x.shape[:-1], half), sources)


@kernel(CONTRIB, "BiasAdd")
def bias_add(ctx: Context, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    prim.require_floats(x, bias, skip)
    require_one_of("bias", bias, x.shape[-1:])
    require_one_of("skip", skip, x.shape)
    return elementwise(ctx, "x + bias + skip", x.dtype, x=x, bias=bias, skip=skip)
