"""Refuses shaders that wgpu accepts, but whose size overruns the stack of its compiler or a device's memory."""

import re
from contextlib import suppress
from typing import Any

import wgpu

from gpuonnx.errors import KernelError

_MAX_DEPTH = 1024
_BRACKET_DEPTH = 8  # the parser goes through about that many calls for each
_MAX_PRIVATE_BYTES = 64 << 10  # WGSL promises 8 KiB

_MARK = re.compile(r"[-+*/%&|^!~<>.()\[\]{};,]")
_VARIABLE = re.compile(
    r"\bvar\b\s*(?:<\s*(workgroup|private|function)\s*>)?\s*\w+\s*(?::([^=;]+)|=\s*(array\s*<[^(;]+)\()"
)


def require_shallow(code: str) -> None:
    """The compiler recurses over an expression's tree, in which a long sum is as deep as it is long."""
    levels = [[0, 0, 0]]  # for each open bracket: its operators, its deepest part, its deepest finished item
    for mark in _MARK.finditer(code):
        level = levels[-1]
        if mark[0] in "([":
            levels.append([0, 0, 0])
        elif mark[0] in ")]" and len(levels) > 1:
            levels.pop()
            levels[-1][1] = max(levels[-1][1], max(level[0] + level[1], level[2]) + _BRACKET_DEPTH)
        elif mark[0] in ",;{}":
            level[:] = 0, 0, max(level[0] + level[1], level[2])
        else:
            level[0] += 1
        if levels[-1][0] + levels[-1][1] + _BRACKET_DEPTH * len(levels) > _MAX_DEPTH:
            line = code.count("\n", 0, mark.start()) + 1
            raise KernelError(f"an expression at WGSL line {line} is too long or deep to compile; split it with `let`")


def require_small_variables(device: Any, code: str) -> None:
    declared = [(space, given or built) for space, given, built in _VARIABLE.findall(code)]
    own_types = re.findall(r"\b(?:struct|alias(?![^;]*=\s*vec))\s+(\w+)", code)
    large = [(space, kind) for space, kind in declared if "array" in kind or kind.strip() in own_types]
    shared = [kind for space, kind in large if space == "workgroup"]
    if _exceeds(device, code, shared, most := device.limits["max-compute-workgroup-storage-size"]):
        raise KernelError(
            f"the shader's workgroup variables exceed the device's limit max-compute-workgroup-storage-size, "
            f"{most:,} bytes"
        )
    for kind in {kind.strip() for space, kind in large if space != "workgroup"}:
        if _exceeds(device, code, [kind], _MAX_PRIVATE_BYTES):
            raise KernelError(f"a variable {kind} exceeds {_MAX_PRIVATE_BYTES:,} bytes; keep it in a scratch tensor")


def _exceeds(device: Any, code: str, types: list[str], limit: int) -> bool:
    """Only the compiler can work out a type's size. It fails if min_binding_size is less than that size."""
    if not types:
        return False
    members = ", ".join(f"m{at}: {kind}" for at, kind in enumerate(types))
    members = re.sub(r"\bbool\b", "u32", members)  # which a buffer can hold
    probe = f"""{code}
    struct GpuonnxProbe {{ {members} }}
    @group(0) @binding(0) var<storage, read_write> gpuonnx_probe: GpuonnxProbe;
    @compute @workgroup_size(1) fn gpuonnx_measure() {{ _ = &gpuonnx_probe; }}"""
    buffer = {"type": "storage", "min_binding_size": limit}
    entry = {"binding": 0, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": buffer}
    layout = device.create_pipeline_layout(bind_group_layouts=[device.create_bind_group_layout(entries=[entry])])
    with suppress(wgpu.GPUError):  # a type that names a function's own constant cannot be measured
        module = device.create_shader_module(code=probe)
        try:
            device.create_compute_pipeline(layout=layout, compute={"module": module, "entry_point": "gpuonnx_measure"})
        except wgpu.GPUError as error:
            return "min_binding_size" in str(error)
    return False
