"""Conversions between element types."""

import onnx_ir as ir

from gpuonnx.graph.values import DType, dtype_of
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.ops.narrow import converted
from gpuonnx.providers.wgpu.primitives.checks import require
from gpuonnx.runtime.provider.kernel import kernel


@kernel("", "Cast", since=6)
def cast(ctx: Context, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(ctx, x, dtype_of(to), bool(saturate))


@kernel("", "CastLike", since=15)
def cast_like(ctx: Context, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(ctx, x, like.dtype, bool(saturate))


def _width(dtype: DType) -> int:
    return int(ir.DataType.from_numpy(dtype).bitwidth)


@kernel("", "BitCast", since=26)
def bit_cast(ctx: Context, x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    message = f"to is {dtype.name}, but must have the {_width(x.dtype)} bits of the input's {x.dtype.name}"
    require(_width(dtype) == _width(x.dtype), message)
    return ctx.view(x, x.shape, dtype)
