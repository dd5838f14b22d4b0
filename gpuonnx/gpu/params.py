"""Run-time numbers for a shader, so that a new shape needs no new pipeline."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpuonnx.errors import KernelError


def pack_params(params: Mapping[str, Any]) -> tuple[str, bytes]:
    """The WGSL that declares `params`, and its content. A list `shape` becomes `shape_0`, `shape_1`, ..."""
    fields, content = [], []
    for name, value in _flattened(params):
        if isinstance(value, float | np.floating):
            with np.errstate(over="ignore"):
                kind, packed = "f32", np.float32(value).tobytes()
        elif isinstance(value, np.unsignedinteger) and value < 2**32:
            kind, packed = "u32", struct.pack("I", value)
        elif isinstance(value, int | np.integer | np.bool_) and -(2**31) <= int(value) < 2**31:
            kind, packed = "i32", struct.pack("i", int(value))
        else:
            raise KernelError(f"the parameter {name!r} is {value!r}, but must be a float or fit 32 bits")
        fields.append(f"{name}: {kind}")
        content.append(packed)
    if not fields:
        return "", b""
    # It goes after the shader, whose line numbers then stay as its author sees them.
    declaration = f"\nstruct Params {{ {', '.join(fields)} }}\n@group(1) @binding(0) var<uniform> params: Params;\n"
    return declaration, b"".join(content).ljust(-(-len(content) // 4) * 16, b"\0")


def _flattened(params: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in params.items():
        if isinstance(value, list | tuple):
            yield from ((f"{name}_{at}", item) for at, item in enumerate(value))
        else:
            yield name, value
