"""Conversions between element types.

Narrow types (integers below 8 bits, floats of 8 bits or fewer) are for storage only, and take a byte each.
"""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from gpuonnx.graph.values import DType, dtype_of
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Tensor, Unsupported, elementwise, kernel, require

_FORMAT = "vec4i(params.format_0, params.format_1, params.format_2, params.format_3)"


def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


def _is_narrow(dtype: DType) -> bool:
    return dtype.itemsize == 1 and dtype.name not in ("bool", "int8", "uint8")


def _float_codes(dtype: DType) -> dict[str, int | list[int]]:
    """The format, and the codes that the type gives to infinity and to NaN."""
    info = ml_dtypes.finfo(dtype)
    if not info.nmant:
        raise Unsupported(f"no GPU conversion of {dtype.name}, which is an exponent alone")
    largest, infinite, nan = np.array([info.max, np.inf, np.nan], np.float32).astype(dtype).view(np.uint8).tolist()
    return {"format": [info.bits, info.nmant, 1 - info.minexp, largest], "infinite": infinite, "nan": nan}


def widened(ctx: Context, x: Tensor) -> Tensor:
    """A narrow type as int32 or float32, and any other as it is."""
    if not _is_narrow(x.dtype):
        return x
    if is_integer(x.dtype):
        info = ml_dtypes.iinfo(x.dtype)
        formula = "((i32(code) - params.least) & params.mask) + params.least"
        params = {"least": info.min, "mask": 2**info.bits - 1}
        return elementwise(ctx, formula, np.int32, params, code=prim.as_bits(ctx, x))
    codes = _float_codes(x.dtype)
    kept = np.array([np.inf, np.nan], np.float32).astype(x.dtype).astype(np.float32)
    codes |= ({} if np.isinf(kept[0]) else {"infinite": -1}) | ({} if np.isnan(kept[1]) else {"nan": -1})
    formula = f"decode_narrow(code, {_FORMAT}, params.infinite, params.nan)"
    return elementwise(ctx, formula, np.float32, codes, code=prim.as_bits(ctx, x))


def converted(ctx: Context, x: Tensor, dtype: DType, saturate: bool = True) -> Tensor:
    """As Cast: `saturate` gives a narrow float its largest value for any larger one."""
    x = widened(ctx, x)
    if not _is_narrow(dtype):
        return prim.convert(ctx, x, dtype)
    if is_integer(dtype):
        # A float that does not fit is undefined. It wraps, as on onnxruntime's CPU provider.
        params = {"mask": np.uint32(2 ** ml_dtypes.iinfo(dtype).bits - 1)}
        codes = elementwise(ctx, "u32_from_$T(x) & params.mask", np.uint8, params, x=x)
    else:
        beyond = "params.format_3" if saturate else "params.infinite"
        formula = f"encode_narrow(f32_from_$T(x), {_FORMAT}, {beyond}, params.nan)"
        codes = elementwise(ctx, formula, np.uint8, _float_codes(dtype), x=x)
    return ctx.view(codes, x.shape, dtype)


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
