"""Normalization layers."""

from gpuonnx.errors import Unsupported
from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import kernel
from gpuonnx.kernels.toolkit.checks import require_rank, require_shape
from gpuonnx.kernels.toolkit.strided import elementwise


def _per_channel(ctx: Context, x: Tensor, **vectors: Tensor) -> dict[str, Tensor]:
    """The vectors, shaped to broadcast along axis 1 of `x`."""
    channels = x.shape[1:2] or (1,)
    for name, vector in vectors.items():
        require_shape(name, vector, channels)
    return {name: ctx.view(vector, channels + (1,) * (x.ndim - 2)) for name, vector in vectors.items()}


@kernel("", "BatchNormalization", since=7)
def batch_normalization(
    ctx: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or ctx.output_count > 1 or not spatial:
        raise Unsupported("the kernel does not compute training mode or spatial=0")
    require_rank("X", x, 1)
    vectors = _per_channel(ctx, x, scale=scale, bias=bias, mean=mean, variance=variance)
    formula = "(x - mean) / square_root(variance + params.epsilon) * scale + bias"
    return elementwise(ctx, formula, x.dtype, {"epsilon": float(epsilon)}, x=x, **vectors)
