"""Run-time numbers for a shader, so that a new shape needs no new pipeline."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuonnx.errors import KernelError


class Params(NamedTuple):
    declaration: str  # the WGSL that declares `params`
    content: bytes


def pack_params(params: Mapping[str, Any]) -> Params:
    """A list `shape` becomes `shape_0`, `shape_1`, ..., and an array of two to four numbers a vector."""
    fields, content = [], b""
    for name, value in _flattened(params):
        if isinstance(value, np.ndarray) and value.shape in ((2,), (3,), (4,)):
            kinds, parts = zip(*(_scalar(name, item) for item in value), strict=True)
            kind = f"vec{value.size}<{kinds[0]}>"
            content += bytes(-len(content) % (8 if value.size == 2 else 16)) + b"".join(parts)
        else:
            kind, packed = _scalar(name, value)
            content += packed
        fields.append(f"{name}: {kind}")
    if not fields:
        return Params("", b"")
    # It goes after the shader, whose line numbers then stay as its author sees them.
    declaration = (
        f"\nstruct GpuonnxParams {{ {', '.join(fields)} }}\n@group(1) @binding(0) var<uniform> params: GpuonnxParams;\n"
    )
    return Params(declaration, content + bytes(-len(content) % 16))


def _scalar(name: str, value: Any) -> tuple[str, bytes]:
    if type(value) is int and -(2**31) <= value < 2**31:  # nearly all, so first
        return "i32", struct.pack("i", value)
    if isinstance(value, float | np.floating):
        with np.errstate(over="ignore"):
            return "f32", np.float32(value).tobytes()
    if isinstance(value, np.unsignedinteger) and value < 2**32:
        return "u32", struct.pack("I", value)
    if isinstance(value, int | np.integer | np.bool_) and -(2**31) <= int(value) < 2**31:
        return "i32", struct.pack("i", int(value))
    raise KernelError(f"the parameter {name!r} is {value!r}, but must be a float or fit 32 bits")


def _flattened(params: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in params.items():
        if isinstance(value, (list, tuple)):
            yield from ((f"{name}_{at}", item) for at, item in enumerate(value))
        else:
            yield name, value
