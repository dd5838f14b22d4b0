"""How each dtype is stored in a buffer, and which WGSL type it is computed in.

Nothing here needs an optional device feature: narrow types are packed into u32 words, and 64-bit ones are
pairs of words.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from gpuonnx.errors import Unsupported
from gpuonnx.graph.values import DType


@dataclass(frozen=True)
class Element:
    type: str  # what shaders compute in
    bits: int
    decode: str = ""  # for a packed type: the value of the u32 `bits`, and the bits of `value`
    encode: str = ""


_ELEMENTS: dict[DType, Element] = {
    np.dtype(np.float32): Element("f32", 32),
    np.dtype(np.float16): Element("f32", 16, "decode_half(bits)", "encode_half(value)"),
    np.dtype(ml_dtypes.bfloat16): Element("f32", 16, "from_bits(bits << 16u)", "encode_bfloat(value)"),
    np.dtype(np.int64): Element("int64", 64),
    np.dtype(np.int32): Element("i32", 32),
    np.dtype(np.int16): Element("i32", 16, "i32(bits << 16u) >> 16u", "u32(value)"),
    np.dtype(np.int8): Element("i32", 8, "i32(bits << 24u) >> 24u", "u32(value)"),
    np.dtype(np.uint64): Element("uint64", 64),
    np.dtype(np.uint32): Element("u32", 32),
    np.dtype(np.uint16): Element("u32", 16, "bits", "value"),
    np.dtype(np.uint8): Element("u32", 8, "bits", "value"),
    np.dtype(np.bool_): Element("bool", 8, "bits != 0u", "u32(value)"),
}
_WORKING = {"f32": np.float32, "i32": np.int32, "u32": np.uint32, "int64": np.int64, "uint64": np.uint64}


def element(dtype: DTypeLike) -> Element:
    found = _ELEMENTS.get(np.dtype(dtype))
    if found is None:
        raise Unsupported(f"no GPU arithmetic in {np.dtype(dtype).name}")
    return found


def wgsl_type(dtype: DTypeLike) -> str:
    """One of f32, i32, u32, bool, int64 and uint64. Library functions end in these names."""
    return element(dtype).type


def working_dtype(dtype: DTypeLike) -> DType:
    """The dtype that holds intermediate results without rounding them: float32 for float16."""
    return np.dtype(_WORKING.get(wgsl_type(dtype), np.bool_))


def bits_dtype(dtype: DTypeLike) -> DType:
    """The unsigned type of the same size, in which data of any type can be moved bit for bit."""
    size = np.dtype(dtype).itemsize
    if size > 8:
        raise Unsupported(f"{np.dtype(dtype).name} cannot be moved on the GPU")
    return np.dtype(f"u{size}")


def literal(value: float, dtype: DTypeLike) -> str:
    """A WGSL expression for the value. It becomes part of the shader: pass what varies as a parameter."""
    kind = wgsl_type(dtype)
    if kind == "bool":
        return "true" if value else "false"
    if kind == "f32":
        bits = np.float32(value).view(np.uint32)
        return f"f32({float(np.float32(value))!r})" if math.isfinite(value) else f"from_bits({bits:#x}u)"
    low, high = int(value) & 0xFFFFFFFF, int(value) >> 32 & 0xFFFFFFFF
    return f"{kind}({int(value)})" if kind in ("i32", "u32") else f"vec2u({low}u, {high}u)"


def extremes(dtype: DTypeLike) -> tuple[float, float]:
    """The least and the greatest value: the identities of a maximum and of a minimum."""
    kind = wgsl_type(dtype)
    if kind in ("f32", "bool"):
        return (-math.inf, math.inf) if kind == "f32" else (0, 1)
    info = np.iinfo(np.dtype(dtype).name)
    return info.min, info.max


def finite_extremes(dtype: DTypeLike) -> tuple[float, float]:
    """The same without the infinities."""
    if wgsl_type(dtype) != "f32":
        return extremes(dtype)
    largest = float(ml_dtypes.finfo(dtype).max)
    return -largest, largest
