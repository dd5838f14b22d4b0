"""Compares the provider's cache with the CPU's."""

import math
from collections.abc import Mapping

import numpy as np

from gpuonnx.analysis.numerics.output_error import error_of
from gpuonnx.graph.values import Array, Value, describe

Update = tuple[Mapping[str, Value], Mapping[str, Value]]  # a run's cache before and after a step


def start_of(value: Array, shape: tuple[int, ...]) -> Array:
    return np.asarray(value[tuple(map(slice, shape))])


def extends(old: Value, new: Value) -> bool:
    """Whether the new tensor starts with the very bits of the old one."""
    if not (_fits(old, new) and old.dtype == new.dtype and old.itemsize <= 8 and not old.dtype.hasobject):
        return False
    bits = f"u{old.itemsize}"
    return old is new or np.array_equal(old.view(bits), start_of(new, old.shape).view(bits))


def misshapen(cache: Mapping[str, Value], reference: Mapping[str, Value]) -> str | None:
    return next((name for name in cache if describe(cache[name]) != describe(reference[name])), None)


def written_error(provider: Update, cpu: Update) -> float:
    """The largest error of any tensor, over the elements that either run has changed. The rest would dilute it."""
    errors = []
    for name, got in provider[1].items():
        before, cpu_before, want = provider[0][name], cpu[0][name], cpu[1][name]
        if got is before and want is cpu_before:
            continue
        if describe(got) == describe(want) and _fits(before, got) and describe(before) == describe(cpu_before):
            is_written = np.ones(got.shape, bool)
            if extends(before, got) and extends(cpu_before, want):
                start_of(is_written, before.shape)[...] = False
            else:
                changed = (start_of(got, before.shape) != before) | (start_of(want, before.shape) != cpu_before)
                start_of(is_written, before.shape)[...] = changed
            got, want = got[is_written], want[is_written]
        errors.append(error_of(got, want))
    return max(errors, default=math.nan)


def _fits(old: Value, new: Value) -> bool:
    are_alike = isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.ndim == new.ndim
    return are_alike and all(a <= b for a, b in zip(old.shape, new.shape, strict=True))
