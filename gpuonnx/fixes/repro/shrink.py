"""Cuts a case's tensors down while its fault stays."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gpuonnx.fixes.repro.case import ReproCase
from gpuonnx.graph.values import Array, Value

Axes = frozenset[tuple[str, int]]  # of equal length, and cut together
_SHORT = 8


def shrunk(case: ReproCase, persists: Callable[[ReproCase], bool]) -> ReproCase:
    """`persists` also rejects cuts that make the case invalid, so no operator needs a rule of its own."""
    refused: set[tuple[Axes, int, int, int]] = set()
    while True:
        for axes, length, start, kept in (cut for cut in _cuts(case) if cut not in refused):
            if persists(smaller := _cut(case, axes, length, start, kept)):
                case = smaller
                break
            refused.add((axes, length, start, kept))
        else:
            return case


def _cuts(case: ReproCase) -> Iterator[tuple[Axes, int, int, int]]:
    """The longest axes first. Those of one length are likely to be tied: all of them, in pairs, then each alone."""
    by_length: dict[int, list[tuple[str, int]]] = {}
    for name, value in case.given.items():
        for axis, length in enumerate(() if name in case.parameters else getattr(value, "shape", ())):
            by_length.setdefault(length, []).append((name, axis))
    for length in sorted(filter(lambda length: length > 1, by_length), reverse=True):
        axes = by_length[length]
        pairs = [frozenset({a, b}) for a in axes for b in axes] if len(axes) <= _SHORT else []
        for tied in dict.fromkeys([frozenset(axes), *pairs]):
            yield from ((tied, length, start, kept) for start, kept in dict.fromkeys(_windows(length)))


def _windows(length: int) -> Iterator[tuple[int, int]]:
    """Starts and lengths. Kernels often fail on what is left over from groups of four, so a half also keeps that."""
    half = (length + 1) // 2
    yield from [(0, 1), (0, half), (length - half, half)]
    if (ragged := half + (length - half) % 4) < length:
        yield from [(0, ragged), (length - ragged, ragged)]
    if length <= _SHORT:
        yield 0, length - 1


def _cut(case: ReproCase, axes: Axes, length: int, start: int, kept: int) -> ReproCase:
    def part(name: str, value: Value) -> Value:
        if not isinstance(value, np.ndarray):
            return value
        if name in case.parameters:
            return _resized(value, length, kept)
        window = tuple(slice(start, start + kept) if (name, at) in axes else slice(None) for at in range(value.ndim))
        return np.array(value[window], value.dtype, order="C")

    return replace(case, given={name: part(name, value) for name, value in case.given.items()}, declared={})


def _resized(parameter: Array, length: int, kept: int) -> Array:
    """Replace the old length in a target shape. A small number is left, since it may be an axis."""
    is_shape = parameter.dtype.kind == "i" and length > _SHORT
    return np.where(parameter == length, kept, parameter).astype(parameter.dtype) if is_shape else parameter
