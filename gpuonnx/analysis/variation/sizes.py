"""Changes of size: filling empty axes, cutting long ones, expanding broadcasts, and fewer inputs."""

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import defs

from gpuonnx.analysis.variation.trials import TrialOutcome, Trials
from gpuonnx.analysis.variation.variant import RunningVariant, Variant
from gpuonnx.graph.op_traits import BROADCASTING
from gpuonnx.graph.values import Array
from gpuonnx.text import shape_text

_MAX_LENGTHS, _MAX_NAMED = 2, 3
_SHORT = 16


def filled_axes(trials: Trials, base: Variant) -> RunningVariant | None:
    if not any(value.size == 0 for value in base.data.values()):
        return None
    for length in (1, 2):
        variant = _resized(base, 0, length)
        if (outcome := trials.run(variant, "no empty axes")) is TrialOutcome.RUNS:
            return RunningVariant(variant, f"with a length of {length} instead of 0 for {_axes(base, 0)}")
        if outcome is not TrialOutcome.INVALID:
            break
    return None


def without_broadcasting(trials: Trials, base: Variant) -> RunningVariant | None:
    shapes = {value.shape for value in base.data.values()}
    if len(shapes) < 2 or base.node.operator not in BROADCASTING or base.node.opset < 7:
        return None
    shape = np.broadcast_shapes(*shapes)
    variant = base.with_inputs({at: np.broadcast_to(value, shape).copy() for at, value in base.data.items()})
    if trials.runs(variant, "no broadcasting"):
        return RunningVariant(variant, f"without broadcasting, with each input expanded to {shape_text(shape)}")
    return None


def long_axes(trials: Trials, base: Variant) -> RunningVariant | None:
    return _cut_axes(trials, base, lambda length: length > _SHORT)


def short_axes(trials: Trials, base: Variant) -> RunningVariant | None:
    return _cut_axes(trials, base, lambda length: 1 < length <= _SHORT)


def _cut_axes(trials: Trials, base: Variant, is_chosen: Callable[[int], bool]) -> RunningVariant | None:
    """The longest first. Axes of one length are likely to be tied, and are cut together."""
    lengths = {length for value in base.data.values() for length in value.shape if is_chosen(length)}
    for length in sorted(lengths, reverse=True)[:_MAX_LENGTHS]:
        resized = partial(_resized, base, length)
        if found := _boundary(trials, resized, length, "shorter axes"):
            runs, fails = found
            words = f"with a length of {runs:,} instead of {length:,} for {_axes(base, length)}"
            return RunningVariant(resized(runs), words + (f", and fails with {fails:,}" if fails < length else ""))
    return None


def fewer_inputs(trials: Trials, base: Variant) -> RunningVariant | None:
    total = len(base.inputs)
    if total < 3 or base.formal(0).option != defs.OpSchema.FormalParameterOption.Variadic:
        return None

    def first(kept: int) -> Variant:
        return base.with_inputs(dict.fromkeys(range(kept, total)))

    if not (found := _boundary(trials, first, total, "fewer inputs")):
        return None
    runs, fails = found
    words = f"with the first {runs:,} of its {total:,} inputs"
    return RunningVariant(first(runs), words + (f", and fails with {fails:,}" if fails < total else ""))


def _boundary(trials: Trials, of_size: Callable[[int], Variant], size: int, kind: str) -> tuple[int, int] | None:
    """Bisect for a size that runs and a larger one that fails. They are neighbours unless the trials run out."""
    powers = [1 << shift for shift in range((size - 1).bit_length())]
    # The nearest power of two suits a rule of alignment, and the smallest valid size suits any limit.
    outcome, runs = trials.run(of_size(powers[-1]), kind), powers[-1]
    fails = upper = size
    if outcome is not TrialOutcome.RUNS:
        fails, upper = runs if outcome is TrialOutcome.FAILS else size, runs
        runs = next((small for small in powers[:-1] if trials.is_valid(of_size(small))), 0)
        if not (runs and trials.runs(of_size(runs), kind)):
            return None
    while upper - runs > 1:
        middle = _middle(runs, upper)
        if (outcome := trials.run(of_size(middle), kind)) is TrialOutcome.UNKNOWN:
            break
        if outcome is TrialOutcome.RUNS:
            runs = middle
        else:
            fails, upper = middle if outcome is TrialOutcome.FAILS else fails, middle
    return runs, fails


def _middle(low: int, high: int) -> int:
    """Most limits are at a power of two or just below it, so those and their neighbours come first."""
    powers = [1 << shift for shift in range(high.bit_length() + 1)]
    for likely in (powers, [power + step for power in powers for step in (-1, 1)]):
        if between := [size for size in likely if low < size < high]:
            return between[len(between) // 2]
    return (low + high) // 2


def _resized(base: Variant, old: int, new: int) -> Variant:
    def resized(value: Array) -> Array:
        shape = [new if length == old else length for length in value.shape]
        return value[tuple(map(slice, shape))].copy() if old else np.ones(shape, value.dtype)

    return base.with_inputs({at: resized(value) for at, value in base.data.items() if old in value.shape})


def _axes(base: Variant, length: int) -> str:
    places = (
        (at, axis) for at, value in base.data.items() for axis in range(value.ndim) if value.shape[axis] == length
    )
    named = list(dict.fromkeys(f"axis {axis} of {base.node.inputs[at]!r}" for at, axis in places))
    return " and ".join(named) if len(named) <= _MAX_NAMED else f"{named[0]} and {len(named) - 1:,} more axes"
