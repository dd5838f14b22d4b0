"""Compares each float32 tensor of a run with float16's range."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gpuonnx.graph.values import Array
from gpuonnx.runtime.record import RunRecord

LARGEST = 65504.0
SMALLEST = 2.0**-24  # the least subnormal
# Below this, rounding to float16 may cost a tensor's largest value more than 5%.
_UNDERFLOW = 10 * SMALLEST

Kind = Literal["input", "constant", "activation"]
Status = Literal["fits", "overflows", "underflows"]


@dataclass(frozen=True)
class Range:
    tensor: str
    kind: Kind
    node: str  # its producer; for an input or a weight, its first reader
    op_type: str
    largest: float  # of the finite magnitudes
    smallest: float  # of those that are not zero
    headroom: float  # how many times larger it could be
    too_large: int  # elements
    flushed: float  # the share of its nonzero elements that would round to zero
    status: Status


def ranges(record: RunRecord) -> list[Range]:
    """The range of each float32 tensor, in order of first use. One in a loop has an entry for each iteration."""
    path = record.graph.model_path
    found: dict[str, Range | None] = {}
    for step in record.steps:
        node = step.node
        for name in () if node.exit else (*node.inputs, *node.outputs):
            if name and name not in found and record.has(name):
                value = record.value(name)
                kind: Kind = "activation" if name in node.outputs else "input"
                if record.is_constant(name) or (name in node.outputs and not node.reads):
                    kind = "constant"
                is_float32 = isinstance(value, np.ndarray) and value.dtype == np.float32
                found[name] = _range(path(name), kind, path(node.name), node.op_type, value) if is_float32 else None
        found.update({name: None for name in node.outputs if name not in found})
    return [each for each in found.values() if each]


def merged(measured: Iterable[Range]) -> list[Range]:
    """One entry for each tensor, with the extremes of all its samples and iterations."""
    found: dict[str, Range] = {}
    for each in measured:
        earlier = found.get(each.tensor, each)
        found[each.tensor] = replace(
            max(earlier, each, key=lambda one: one.largest),
            smallest=float(np.fmin(earlier.smallest, each.smallest)),
            too_large=max(earlier.too_large, each.too_large),
            flushed=max(earlier.flushed, each.flushed),
        )
    return list(found.values())


def _range(name: str, kind: Kind, node: str, op_type: str, value: Array) -> Range:
    sizes = np.abs(value[np.isfinite(value) & (value != 0)])
    if not sizes.size:
        return Range(name, kind, node, op_type, 0.0, math.nan, math.inf, 0, 0.0, "fits")
    largest, smallest = float(sizes.max()), float(sizes.min())
    too_large = int(np.count_nonzero(sizes >= 65520))  # the least value that rounds to infinity
    flushed = np.count_nonzero(sizes <= SMALLEST / 2) / sizes.size
    status: Status = "overflows" if too_large else "underflows" if largest < _UNDERFLOW else "fits"
    return Range(name, kind, node, op_type, largest, smallest, LARGEST / largest, too_large, float(flushed), status)
