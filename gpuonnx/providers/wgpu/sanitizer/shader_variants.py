"""Equivalent shader rewrites that expose races and stray writes. Each is None if the source cannot be parsed."""

import re
from functools import lru_cache

from gpuonnx.providers.wgpu.device.shaders import Binding, without_comments

_NESTED = r"(?:[^()]|\((?:[^()]|\([^()]*\))*\))*"  # text in which parentheses are balanced
_MAIN = re.compile(rf"((?:@\w+\s*(?:\({_NESTED}\)\s*)?)+)fn\s+main\s*\(({_NESTED})\)\s*\{{")
_BUILTIN = re.compile(r"@builtin\s*\(\s*(\w+)[\s,]*\)\s*(\w+)\s*:\s*[\w<>\s]+,?")
_LENGTH = re.compile(rf"\barrayLength\s*\(({_NESTED})\)")
_POINTER = re.compile(r"\blet\s+(\w+)\s*(?::[^=;]*)?=\s*(&[^;]*);")
_SHARED = re.compile(r"\bvar\s*<\s*workgroup\s*>\s*(\w+)\s*:([^;]+)")
_ARRAY = re.compile(r"array\s*<(.+?),((?:[^,()>]|>>\s*\d|\([^()]*\))+),?\s*>", re.DOTALL)
_BARRIER = re.compile(r"\b(?:workgroup|storage)Barrier\s*\(\s*\)\s*;")
_ROOT = re.compile(r"\w+")

# Each step needs the last one's result, so the compiler can neither drop the steps nor overlap them.
_WAIT = """
var<private> gpuonnx_turn: u32;
var<workgroup> gpuonnx_clock: atomic<u32>;
fn gpuonnx_wait() {
    for (var tick = 0u; tick < gpuonnx_turn * 16u; tick += 1u + atomicAnd(&gpuonnx_clock, 0u) % 2u) {}
}
"""
_LAST_IDS = {
    "global_invocation_id": "{groups} * {size} - 1u",
    "workgroup_id": "{groups} - 1u",
    "local_invocation_id": "{size} - 1u",
    "local_invocation_index": "{size}.x * {size}.y * {size}.z - 1u",
}


@lru_cache(maxsize=1024)
def mirrored(wgsl: str) -> str | None:
    """Each invocation takes the ids of the one opposite, so a device that runs them in order runs them in reverse."""
    source = without_comments(wgsl)
    main = _MAIN.search(source)
    if not main or not (size := _workgroup_size(main)) or _BUILTIN.sub("", main[2]).strip():
        return None
    given = dict(_BUILTIN.findall(main[2]))
    if not given.keys() <= {*_LAST_IDS, "num_workgroups"}:
        return None
    parameters = ["@builtin(num_workgroups) gpuonnx_groups: vec3u"]
    lets = [f"let {given.pop('num_workgroups', 'gpuonnx_unused')} = gpuonnx_groups;"]
    for builtin, name in given.items():
        parameters.append(f"@builtin({builtin}) gpuonnx_{name}: {'u32' if builtin.endswith('index') else 'vec3u'}")
        lets.append(f"let {name} = {_LAST_IDS[builtin].format(groups='gpuonnx_groups', size=size)} - gpuonnx_{name};")
    head = f"{main[1]}fn main({', '.join(parameters)}) {{ {' '.join(lets)}"
    return source[: main.start()] + head + source[main.end() :]


@lru_cache(maxsize=1024)
def with_cleared_workgroups(wgsl: str) -> str | None:
    """Workgroup variables start as zeros. WGSL promises that, but wgpu leaves what the last dispatch put there.

    A shader with a missing barrier would read the right values from its own earlier run.
    """
    source = without_comments(wgsl)
    # An atomic has no constructor, and that of a long array takes Mesa minutes to compile.
    awkward = ["atomic", *re.findall(r"\b(?:struct|alias)\s+(\w+)[^;}]*\b(?:atomic|array)\b", source)]
    shared = [(name, kind) for name, kind in _SHARED.findall(source) if set(_ROOT.findall(kind)).isdisjoint(awkward)]
    if not shared:
        return wgsl
    if not (main := _MAIN.search(source)) or not (size := _workgroup_size(main)):
        return None
    parameters, index = _with_index(main)
    clearing = " ".join(_clearing(name, kind, index, f"{size}.x * {size}.y * {size}.z") for name, kind in shared)
    head = f"{main[1]}fn main({parameters}) {{ {clearing} workgroupBarrier();"
    return source[: main.start()] + head + source[main.end() :]


@lru_cache(maxsize=1024)
def staggered(wgsl: str) -> str | None:
    """A workgroup's invocations leave its start and each barrier in order, as they do on a software adapter.

    On hardware they keep so nearly in step that a missing barrier seldom shows.
    """
    source = without_comments(wgsl)
    if not _SHARED.search(source) and not _BARRIER.search(source):
        return wgsl
    if not (main := _MAIN.search(source)):
        return None
    parameters, index = _with_index(main)
    head = f"{main[1]}fn main({parameters}) {{ gpuonnx_turn = {index} / 8u; gpuonnx_wait();"
    return _BARRIER.sub(r"\g<0> gpuonnx_wait();", source[: main.start()] + head + source[main.end() :]) + _WAIT


def _with_index(main: re.Match[str]) -> tuple[str, str]:
    """The parameters of `main`, and the name of the local invocation index among them."""
    if index := dict(_BUILTIN.findall(main[2])).get("local_invocation_index"):
        return main[2], index
    return f"@builtin(local_invocation_index) gpuonnx_index: u32, {main[2]}", "gpuonnx_index"


def _clearing(place: str, kind: str, first: str = "0u", step: str = "1u") -> str:
    if not (array := _ARRAY.fullmatch(kind.strip())):
        return f"if {first} == 0u {{ {place} = {kind}(); }}"
    at = f"gpuonnx_at{place.count('[')}"
    inner = _clearing(f"{place}[{at}]", array[1])
    return f"for (var {at} = {first}; {at} < u32({array[2]}); {at} += {step}) {{ {inner} }}"


def _workgroup_size(main: re.Match[str]) -> str | None:
    if not (sizes := re.search(rf"@workgroup_size\s*\(({_NESTED})\)", main[1])):
        return None
    axes = [f"u32({size})" for size in re.split(r",(?![^(]*\))", sizes[1]) if size.strip()]
    return f"vec3u({', '.join([*axes, '1u', '1u'][:3])})"


@lru_cache(maxsize=1024)
def with_own_lengths(wgsl: str, bindings: tuple[Binding, ...]) -> tuple[str, tuple[int, ...]] | None:
    """A shader whose writable bindings can be lengthened without `arrayLength` showing it.

    `arrayLength` reads a shadow binding instead. The shadows follow the shader's own bindings, and the result
    lists the binding that each one copies.
    """
    source = without_comments(wgsl)
    measured = {_root(argument) for argument in _LENGTH.findall(source)}
    if len(_LENGTH.findall(source)) != len(re.findall(r"\barrayLength\b", source)):
        return None
    writable = {binding.name for binding in bindings if binding.writable}
    pointers = {name for name, _ in _POINTER.findall(source)}
    if not measured <= {*pointers, *(binding.name for binding in bindings)}:
        return None
    if measured.isdisjoint(writable | pointers):
        return wgsl, ()

    def shadowed(expression: str) -> str:
        root = _root(expression)
        return _ROOT.sub(f"gpuonnx_{root}", expression, count=1) if root in writable | pointers else expression

    source = _LENGTH.sub(lambda call: f"arrayLength({shadowed(call[1])})", source)
    if measured & pointers:
        source = _POINTER.sub(lambda let: f"{let[0]} let gpuonnx_{let[1]} = {shadowed(let[2])};", source)
    shadows = [at for at, binding in enumerate(bindings) if re.search(rf"\bgpuonnx_{binding.name}\b", source)]
    for number, at in enumerate(shadows, len(bindings)):
        name, kind = bindings[at].name, bindings[at].holds
        source += f"\n@group(0) @binding({number}) var<storage, read_write> gpuonnx_{name}: {kind};"
    return source, tuple(shadows)


def _root(expression: str) -> str:
    found = _ROOT.search(expression)
    return found[0] if found else ""
