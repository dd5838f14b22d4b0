"""Changes of rank. They keep the number of elements where they can, so that a limit on size is not blamed on rank."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuonnx.analysis.variation.trials import TrialOutcome, Trials
from gpuonnx.analysis.variation.variant import RunningVariant, Variant
from gpuonnx.graph.values import Array

# Attributes with an entry for each spatial axis, and the entry for an axis of length 1. `pads` has two.
_SPATIAL = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_shape": 1, "output_padding": 0, "pads": 0}
_MAX_FAILING_RANKS = 6


def _has_window(base: Variant) -> bool:
    """Whether it is a convolution or a pooling."""
    return {"auto_pad", "kernel_shape"}.issubset(base.schema.attributes)


def merged_axes(trials: Trials, base: Variant) -> RunningVariant | None:
    return None if _has_window(base) else _lower_rank(trials, base, _merged)


def fewer_spatial_axes(trials: Trials, base: Variant) -> RunningVariant | None:
    return _lower_rank(trials, base, _without_last_axis) if _has_window(base) else None


def added_axis(trials: Trials, base: Variant) -> RunningVariant | None:
    """Some kernels exist only for images, or not for scalars."""
    if base.data and base.rank < 4 and trials.runs(variant := _with_last_axis(base), "a higher rank"):
        return RunningVariant(variant, f"at rank {variant.rank}, with a last axis of length 1 added")
    return None


def _lower_rank(
    trials: Trials, base: Variant, lowered: Callable[[Variant], Iterator[Variant]]
) -> RunningVariant | None:
    """Find the highest rank that runs, and go on below it, so that each rank in the message has been run."""
    running: list[Variant] = []
    variant: Variant | None = base
    # A scalar has lost its size too, so it is never the first that runs.
    while variant and (variant.rank if running else variant.rank > max(1, base.rank - _MAX_FAILING_RANKS)):
        if variant := trials.first_valid(lowered(variant)):
            if trials.run(variant, "lower ranks") is TrialOutcome.RUNS:
                running.append(variant)
            elif running:
                break
    if not running:
        return None
    highest, lowest = running[0].rank, running[-1].rank
    if highest == lowest:
        return RunningVariant(running[0], f"at rank {highest}")
    is_all = lowest == 0 or (lowest == 1 and variant is None)  # few operators take scalars
    return RunningVariant(running[0], f"at rank {highest} and below" if is_all else f"at ranks {lowest} to {highest}")


def _merged(base: Variant) -> Iterator[Variant]:
    """Ways to make one axis of the first two. Inputs are aligned at their last axis, as in broadcasting."""
    rank = base.rank
    if rank == 1:
        if all(value.size for value in base.data.values()):
            yield base.with_inputs({at: value.flat[:1].reshape(()) for at, value in base.data.items()})
        return
    tall = {at: x.reshape((1,) * (rank - x.ndim) + x.shape) for at, x in base.data.items() if x.ndim >= rank - 1}
    shifted = _without_first_axis(base)
    highest = {at: _flattened(value, value.shape[:2]) for at, value in base.data.items() if value.ndim == rank}
    try:
        joint = np.broadcast_shapes(*(value.shape[:2] for value in tall.values()))
        broadcast = [{at: _flattened(x, (1, 1) if x.shape[:2] == (1, 1) else joint) for at, x in tall.items()}]
    except ValueError:
        broadcast = []
    for inputs in (*broadcast, highest):
        yield shifted.with_inputs(inputs)
        yield base.with_inputs(inputs)


def _flattened(value: Array, leading: Sequence[int]) -> Array:
    rest = value.shape[2:]
    return np.ascontiguousarray(np.broadcast_to(value, (*leading, *rest)).reshape(leading[0] * leading[1], *rest))


def _without_first_axis(base: Variant) -> Variant:
    """Renumber the attributes and parameters that name axes, and shorten those with an entry for each axis."""
    rank = base.rank

    def adjusted(name: str, value: Any) -> Any:
        if name in ("axis", "axes"):
            moved = np.where(np.less(value, 0), np.maximum(value, 1 - rank), np.maximum(np.subtract(value, 1), 0))
            return list(dict.fromkeys(moved.tolist())) if moved.ndim else moved.item()
        if name == "perm":
            return [axis - 1 for axis in value if axis]
        if np.shape(value) in ((rank,), (2 * rank,)):
            return [entry for at, entry in enumerate(value) if at % rank]
        return value

    named = {name: x for name, x in base.node.attributes.items() if name in ("axis", "axes", "perm", "pads") and x}
    parameters = {at: value for at, value in base.given.items() if at not in base.data and value.ndim <= 1}
    return base.with_attributes({name: adjusted(name, value) for name, value in named.items()}).with_inputs(
        {at: np.array(adjusted(base.formal(at).name, value), value.dtype) for at, value in parameters.items()}
    )


def _without_last_axis(base: Variant) -> Iterator[Variant]:
    tall = {at: value for at, value in base.data.items() if value.ndim == base.rank}
    if base.rank > 3 and all(value.size for value in tall.values()):
        shorter = _with_spatial(base, lambda entries, neutral: entries[:-1])
        yield shorter.with_inputs({at: value[..., 0].copy() for at, value in tall.items()})


def _with_last_axis(base: Variant) -> Variant:
    longer = _with_spatial(base, lambda entries, neutral: [*entries, neutral])
    return longer.with_inputs({at: value[..., None] for at, value in base.data.items() if value.ndim == base.rank})


def _with_spatial(base: Variant, edit: Callable[[list[int], int], list[int]]) -> Variant:
    changed = {}
    for name in _SPATIAL.keys() & base.node.attributes.keys():
        entries = base.node.attributes[name]
        parts = (entries[: len(entries) // 2], entries[len(entries) // 2 :]) if name == "pads" else (entries,)
        changed[name] = [entry for part in parts for entry in edit(part, _SPATIAL[name])] or None
    return base.with_attributes(changed)
