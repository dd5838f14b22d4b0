"""Changes to the inputs that keep their shapes: constant or fed, dtype, and leaving one out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import defs

from gpuonnx.analysis.minimize import minimize
from gpuonnx.analysis.variation.trials import Trials
from gpuonnx.analysis.variation.variant import RunningVariant, Variant
from gpuonnx.graph.values import FLOATS, Array, DType, saturated
from gpuonnx.text import listing

_MAX_NARROWING_TRIALS = 6


def constant_or_fed(trials: Trials, base: Variant) -> RunningVariant | None:
    """All inputs fed, then all constant. If that runs, the fewest that need to change."""

    def flipped(positions: Sequence[int]) -> Variant:
        return replace(base, constants=base.constants.symmetric_difference(positions))

    def suffices(kind: str, positions: Sequence[int]) -> bool:
        return trials.runs(flipped(positions), kind)

    weights, fed = sorted(base.constants), sorted(base.given.keys() - base.constants)
    for positions, new, old in ((weights, "fed", "constant"), (fed, "constant", "fed")):
        if positions and suffices(kind := f"{new} inputs", positions):
            needed, _ = minimize(positions, partial(suffices, kind), _MAX_NARROWING_TRIALS)
            return RunningVariant(flipped(needed), f"with {_names(base, needed)} {new} instead of {old}")
    return None


def common_dtype(trials: Trials, base: Variant) -> RunningVariant | None:
    """The types that providers support best."""
    return _retyped(trials, base, lambda dtype: ["int32", "float32"] if dtype.kind in "iub" else ["float32"])


def other_dtype(trials: Trials, base: Variant) -> RunningVariant | None:
    return _retyped(trials, base, lambda dtype: {"float32": ["float16"], "int32": ["int64"]}.get(dtype.name, []))


def _retyped(trials: Trials, base: Variant, targets: Callable[[DType], Sequence[str]]) -> RunningVariant | None:
    """Inputs of one dtype change together, since most operators need them to match."""
    for old in dict.fromkeys(value.dtype for value in base.data.values()):
        chosen = {at: value for at, value in base.data.items() if value.dtype == old}
        for new in map(np.dtype, targets(old) if old in FLOATS or old.kind in "iub" else ()):
            if new != old and all(_fits(value, new) for value in chosen.values()):
                variant = base.with_inputs({at: saturated(value, new) for at, value in chosen.items()})
                if trials.runs(variant, new.name):
                    return RunningVariant(variant, f"with {_names(base, chosen)} as {new.name} instead of {old.name}")
    return None


def _fits(value: Array, dtype: DType) -> bool:
    return dtype.kind != "i" or bool((value.astype(dtype) == value).all())


def without_optional_input(trials: Trials, base: Variant) -> RunningVariant | None:
    for at in base.given:
        if base.formal(at).option == defs.OpSchema.FormalParameterOption.Optional:
            variant = base.with_inputs({at: None})
            if trials.runs(variant, "no optional input"):
                return RunningVariant(variant, f"without its optional input {_names(base, [at])}")
    return None


def _names(base: Variant, positions: Iterable[int]) -> str:
    return listing(list(dict.fromkeys(base.node.inputs[at] for at in positions)), most=4)
