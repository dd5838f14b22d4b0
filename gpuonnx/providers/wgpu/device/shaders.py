"""Renders and compiles WGSL, and reports errors with the offending line."""

import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jinja2
import wgpu

from gpuonnx.errors import KernelError
from gpuonnx.providers.wgpu.device.shader_limits import require_shallow, require_small_variables

_COMMENT_MARK = re.compile(r"(//|/\*|\*/|\n)")
_RESOURCE = re.compile(
    r"((?:@\w+\s*\([^)]*\)\s*)+)var\s*<\s*(storage|uniform)\s*(?:,\s*(\w+)\s*,?\s*)?>\s*(\w+)\s*:([^;]*)"
)
_FILLER = re.compile(r"Validation Error|Caused by:|In wgpu\w+.*")
_template = lru_cache(maxsize=256)(jinja2.Environment(undefined=jinja2.StrictUndefined).from_string)


@dataclass(frozen=True)
class Binding:
    name: str
    type: str  # a wgpu.BufferBindingType
    holds: str  # its WGSL type

    @property
    def writable(self) -> bool:
        return self.type == "storage"


@dataclass(frozen=True)
class Pipeline:
    native: Any
    layout: Any
    bindings: tuple[Binding, ...]


def compile_pipeline(device: Any, source: str, params_layout: Any | None) -> Pipeline:
    """The layout is explicit, because an automatic one drops bindings that a shader leaves unused."""
    code = without_comments(source)
    if not re.search(r"\bfn\s+main\b", code) or "@compute" not in code:
        raise KernelError("the shader needs an entry point `@compute @workgroup_size(...) fn main(...)`")
    require_shallow(code)
    try:
        module = device.create_shader_module(code=source)
        require_small_variables(device, code)
        bindings = _bindings(code)
        storage = sum(binding.type != "uniform" for binding in bindings)
        if storage > (most := device.limits["max-storage-buffers-per-shader-stage"]):
            raise KernelError(
                f"the shader binds {storage} storage buffers, but the device's limit "
                f"max-storage-buffers-per-shader-stage is {most}"
            )
        layout = binding_layout(device, [binding.type for binding in bindings])
        groups = [layout] if params_layout is None else [layout, params_layout]
        native = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=groups),
            compute={"module": module, "entry_point": "main"},
        )
    except wgpu.GPUError as error:
        raise KernelError(f"the shader does not compile: {_explained(error, source)}") from error
    return Pipeline(native, layout, bindings)


def binding_layout(device: Any, types: list[str]) -> Any:
    stage = wgpu.ShaderStage.COMPUTE
    entries = [{"binding": at, "visibility": stage, "buffer": {"type": kind}} for at, kind in enumerate(types)]
    return device.create_bind_group_layout(entries=entries)


def without_comments(source: str) -> str:
    """WGSL's block comments nest."""
    kept, depth, in_line = [], 0, False
    for part in _COMMENT_MARK.split(source):
        if in_line:
            in_line = part != "\n"
        elif part == "/*" or (part == "*/" and depth):
            depth += 1 if part == "/*" else -1
        elif not depth and part == "//":
            in_line = True
        elif not depth:
            kept.append(part)
            continue
        kept.append("\n" if part == "\n" else " ")
    return "".join(kept)


def _bindings(code: str) -> tuple[Binding, ...]:
    found = {}
    for attributes, space, access, name, holds in _RESOURCE.findall(code):
        numbers = {key: int(number) for key, number in re.findall(r"@(\w+)\s*\(\s*(\d+)", attributes)}
        if numbers.get("group") == 0:
            kind = "uniform" if space == "uniform" else "storage" if access == "read_write" else "read-only-storage"
            found[numbers.get("binding", -1)] = Binding(name, kind, holds.strip())
    if sorted(found) != list(range(len(found))):
        raise KernelError(f"the shader's bindings in @group(0) are {sorted(found)}, but must count up from 0")
    return tuple(found[at] for at in range(len(found)))


def cause_of(error: Exception) -> str:
    """wgpu's message on one line, without its headings."""
    lines = (line.strip() for line in str(getattr(error, "message", error)).splitlines())
    return " ".join(line for line in lines if line and not _FILLER.fullmatch(line))


def _explained(error: Exception, source: str) -> str:
    message = str(getattr(error, "message", error))
    places = re.findall(r"┌─ [^\n]*?:(\d+):(\d+)", message)
    if not places:
        return cause_of(error)
    # A validation error marks the enclosing function first and the faulty expression last.
    marked = re.findall(r"^\s*(\d+) │", message, re.MULTILINE)
    line = int(marked[-1] if marked else places[0][0])
    headline = re.search(r"error: ?(.*)", message.split("┌─")[0])
    notes = re.findall(r"^\s*= (.*)", message, re.MULTILINE) + re.findall(r"\^+ (?!naga::)(\w.*)", message)
    lines = source.splitlines()
    excerpt = [
        f"{'>' if number == line else ' '} {number:4} | {lines[number - 1]}"
        for number in range(max(1, line - 1), min(len(lines), line + 1) + 1)
    ]
    cause = "; ".join(dict.fromkeys(filter(None, [headline[1].strip() if headline else "", *notes])))
    return "\n".join([f"{cause} (WGSL line {line})", *excerpt])


def rendered(wgsl: str, constants: Mapping[str, Any]) -> str:
    """Render a user's shader as a Jinja template."""
    try:
        return _template(wgsl).render(constants)
    except jinja2.TemplateError as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == "<template>"]
        line = lines[-1] if lines else getattr(error, "lineno", "?")
        raise KernelError(
            f"the shader's template fails at line {line}: {error.message} (the constants are {sorted(constants)})"
        ) from error
