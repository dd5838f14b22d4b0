"""Finds the faults that a check of values can miss by luck, by running a node again under other conditions.

The node's own results come from its normal run, which nothing here disturbs.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import Array, describe
from gpuonnx.providers.wgpu.device.tensor import Held, named_tensors
from gpuonnx.providers.wgpu.dispatch import run_node
from gpuonnx.providers.wgpu.sanitizer.poisoned_run import Overrun, PoisonedRun
from gpuonnx.providers.wgpu.workspace import Workspace
from gpuonnx.runtime.provider.kernel import KernelRegistry
from gpuonnx.runtime.provider.kernel_log import KernelLog
from gpuonnx.text import count, shape_text

# Any one pattern may be a right value, but these two differ in every byte. As float32 the first is a
# signalling NaN, which even adding zero changes; the second is negative as a float and as an integer.
_POISONS = 0x7FA5A5A5, 0xCA5A5A5A
_RACE = "Look for a race, such as a missing barrier or one workgroup that uses what another writes, or for kept state."


@dataclass(frozen=True)
class _RunOutputs:
    workspace: Workspace
    outputs: dict[str, Array]
    failure: str = ""


def sanitize(normal: Workspace, outputs: Sequence[Held], custom: KernelRegistry) -> None:
    """Add faults and blind spots to the kernel log of a node that has just run."""
    trials = [PoisonedRun(normal, poison, "guarded") for poison in _POISONS]
    mirror = PoisonedRun(normal, _POISONS[0], "mirrored")
    base = _RunOutputs(normal, _downloaded(normal, outputs))
    first, second = (_run(trial, custom) for trial in trials)
    faults = normal.kernel_log.faults
    faults += _unwritten(first, second)
    overruns = trials[1].overruns | trials[0].overruns
    faults += [_overrun(overrun, normal.kernel_log) for overrun in overruns.values()]
    faults += _modified_inputs(normal)
    if not is_random(normal.node):
        faults += _races(first, second, _run(mirror, custom), custom) or _poison_reads(base, first, second, trials)
    normal.kernel_log.blind_spots += [*trials[0].blind_spots.values(), *mirror.blind_spots.values()]
    if normal.is_exposed:
        normal.kernel_log.blind_spots.append("Raw wgpu commands get no guard zones and no other order of invocations.")


def _run(workspace: Workspace, custom: KernelRegistry) -> _RunOutputs:
    try:
        return _RunOutputs(workspace, _downloaded(workspace, run_node(workspace, custom)))
    except Exception as error:  # poison that reaches the host may make a kernel raise anything
        return _RunOutputs(workspace, {}, f"{type(error).__name__}: {error}")


def _downloaded(workspace: Workspace, outputs: Sequence[Held]) -> dict[str, Array]:
    named = named_tensors(workspace.node.outputs, outputs)
    return {name: workspace.stream.download(tensor) for name, tensor in named if name}


def _unwritten(first: _RunOutputs, second: _RunOutputs) -> Iterator[str]:
    for name, values in first.outputs.items():
        if name in second.outputs and (marked := _still_poison(values, second.outputs[name])).any():
            yield f"output elements are never written: {_elements(marked, name, values)}."


def _overrun(overrun: Overrun, kernel_log: KernelLog) -> str:
    name = kernel_log.passes[overrun.at].writes.get(overrun.binding) if overrun.at < len(kernel_log.passes) else None
    first, last = overrun.first // overrun.dtype.itemsize, (overrun.last + 3) // overrun.dtype.itemsize
    place = f"flat index {first:,}" if first == last else f"flat indices {first:,} to {last:,}"
    return (
        f"pass {overrun.at + 1} writes past the end of `{overrun.binding}`, which is {f'{name!r}, ' if name else ''}"
        f"{describe(overrun)}: at {place}. "
        "One GPU drops such a write, and another lets it land inside the tensor."
    )


def _modified_inputs(normal: Workspace) -> Iterator[str]:
    for name, tensor in dict(named_tensors(normal.node.inputs, normal.inputs)).items():
        if (copy := normal.current(tensor)) is not tensor:
            before = normal.stream.download(tensor)
            if (marked := _differing(before, normal.stream.download(copy))).any():
                yield f"an input is modified: {_elements(marked, name, before)}. Other nodes may read it too."


def _races(first: _RunOutputs, second: _RunOutputs, mirrored: _RunOutputs, custom: KernelRegistry) -> list[str]:
    """Find results that differ between two runs with the same poison."""
    for earlier, poison in zip((first, second), _POISONS, strict=True):
        if where := _difference(earlier, _run(PoisonedRun(earlier.workspace, poison), custom)):
            return [f"results differ between repeats: {where}. {_RACE}"]
    if where := _difference(first, mirrored):
        return [f"results differ between repeats, once the invocations run in reverse order: {where}. {_RACE}"]
    return []


def _poison_reads(
    base: _RunOutputs, first: _RunOutputs, second: _RunOutputs, trials: Sequence[PoisonedRun]
) -> list[str]:
    """Find poison that was read and computed with. `_unwritten` finds poison that was only left in an output."""
    both = [name for name in first.outputs if name in second.outputs]
    left = {name: _still_poison(first.outputs[name], second.outputs[name]) for name in both}
    where = _difference(base, first, left) or _difference(base, second, left)
    if not where:
        return []
    sentences = [f"memory is read that was never written: with poison in each `ctx.empty`, {where}."]
    download = trials[0].stream.download
    for one, other in zip(trials[0].custom_tensors, trials[1].custom_tensors, strict=False):
        values, name = download(one), trials[0].logger.name_of(one.storage)
        if name not in left and (marked := _still_poison(values, download(other))).any():
            sentences.append(f"Never written: {_elements(marked, name, values)}.")
    return [" ".join([*sentences[:4], "A tensor that must start as zeros comes from `ctx.zeros`."])]


def _difference(one: _RunOutputs, other: _RunOutputs, excused: Mapping[str, Array] | None = None) -> str:
    if one.failure or other.failure:
        is_alike = bool(one.failure) == bool(other.failure)
        return "" if is_alike else f"the kernel raises {one.failure or other.failure}"
    for name, values in one.outputs.items():
        if describe(values) != describe(other.outputs[name]):
            return f"{name!r} changes from {describe(values)} to {describe(other.outputs[name])}"
        marked = _differing(values, other.outputs[name])
        if excused and name in excused and excused[name].shape == marked.shape:
            marked = marked & ~excused[name]
        if marked.any():
            return f"values change in {_elements(marked, name, values)}"
    return ""


def _differing(one: Array, other: Array) -> Array:
    """Compares bits, so that it works for any dtype and any NaN."""
    bits = f"V{one.itemsize}" if one.itemsize > 8 else f"u{one.itemsize}"
    return np.asarray(one.view(bits) != other.view(bits))


def _still_poison(first: Array, second: Array) -> Array:
    if describe(first) != describe(second):
        return np.zeros(first.shape, bool)
    changed = [
        _differing(values, _poisoned(values, word)) for values, word in zip((first, second), _POISONS, strict=True)
    ]
    return np.asarray(~(changed[0] | changed[1]))


def _poisoned(like: Array, word: int) -> Array:
    content = np.full(-(-like.nbytes // 4), word, np.uint32).view(np.uint8)
    return content[: like.nbytes].view(like.dtype).reshape(like.shape)


def _elements(marked: Array, name: str, values: Array) -> str:
    first = shape_text(map(int, np.unravel_index(marked.argmax(), marked.shape)))
    share = f"{int(marked.sum()):,} of {count(marked.size, 'element')} of {name!r}, {describe(values)}"
    return f"{share}, the first at {first}" if marked.ndim else share
