"""Finds results too large for their dtype, and whether that changes a model output."""

import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpuonnx.analysis.numerics.bounds import unit
from gpuonnx.analysis.numerics.metrics import relative_error, widened
from gpuonnx.analysis.numerics.operators.table import is_exact
from gpuonnx.analysis.numerics.output_error import error_of
from gpuonnx.analysis.numerics.replay import replay
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value, is_float, limits
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord


@dataclass(frozen=True, eq=False)
class Overflow:
    node: Node
    tensor: str
    got: Array
    truth: Array  # in float64
    where: Array


def find_overflows(node: Node, inputs: Sequence[Value], got: Sequence[Value], reference: Reference) -> list[Overflow]:
    """A pole, or an infinity that was passed in, is no overflow: its true result is not finite."""
    if is_exact(node) or not any(is_float(value) and at_limit(value).any() for value in got):
        return []
    found = []
    with suppress(InvalidNode, Unsupported):
        for name, value, truth in zip(node.outputs, got, reference.execute_fp64(node, inputs), strict=True):
            if name and is_float(value) and is_float(truth) and value.shape == truth.shape:
                where = at_limit(value) & np.isfinite(truth) & np.isinf(truth.astype(value.dtype))
                if where.any():
                    found.append(Overflow(node, name, value, widened(truth), np.asarray(where)))
    return found


def at_limit(values: Array) -> Array:
    """Infinite, saturated, or the NaN of two infinities that met."""
    return np.asarray(~(np.abs(values) < limits(values.dtype)[2]))


@dataclass(frozen=True)
class Harm:
    overflow: Overflow
    outputs: Sequence[str]  # the model outputs that it changes
    broken: Sequence[Node]  # the nodes whose inputs it makes invalid
    changed: Collection[str]  # all tensors that it changes
    without: RunRecord  # the run with no overflow
    impacts: Mapping[str, float]  # each output's error from it alone

    def without_overflow(self, names: Sequence[str]) -> dict[str, Value]:
        """Those of these tensors that it changes, as they would be without it."""
        return {name: self.without.value(name) for name in names if name in self.changed}


def harmful(
    overflows: Sequence[Overflow], record: RunRecord, reference: Reference, rejected: Sequence[Node]
) -> Iterator[Harm]:
    """Each overflow that changes a model output, or makes the CPU reject one of the `rejected` nodes.

    The rest of the model is run in float64 without any overflow, and then with each one alone. So two
    overflows cannot hide each other, and one that only follows from another is not blamed.
    """
    if not overflows:
        return
    edits = {overflow.tensor: partial(_undone, overflow) for overflow in overflows}
    fixed = replace(record, tensors=ChainMap(replay(record, reference.execute_fp64, edits), record.tensors))
    curable = [node for node in rejected if _accepts(node, fixed, reference)]
    for overflow in overflows:
        changed = replay(fixed, reference.execute_fp64, {overflow.tensor: partial(_overflowed, overflow)})
        broken = [node for node in curable if not changed.keys().isdisjoint(node.reads)]
        moved = filter(changed.__contains__, record.graph.outputs)
        outputs = [name for name in moved if _is_changed(record.value(name), fixed.value(name), changed[name])]
        if not outputs and _escapes(changed, record, reference):
            outputs = [name for name in record.graph.outputs if _has_nonfinite(record.tensors.get(name))]
        if outputs or broken:
            # An output that the replay cannot reach counts as lost.
            impacts = dict.fromkeys(outputs or record.graph.outputs, math.inf)
            impacts |= {name: error_of(changed[name], fixed.value(name)) for name in outputs if name in changed}
            yield Harm(overflow, outputs, broken, set(changed), fixed, impacts)


def _accepts(node: Node, record: RunRecord, reference: Reference) -> bool:
    if node.bodies or not all(map(record.has, node.reads)):  # a loop that was refused may never end
        return False
    try:
        reference.execute_fp64(node, [record.value(name) for name in node.reads])
    except (InvalidNode, Unsupported):
        return False
    return True


def _is_changed(recorded: Value, fixed: Value, overflowed: Value) -> bool:
    if not (is_float(recorded) and is_float(fixed) and is_float(overflowed)):
        return relative_error(overflowed, fixed) > 0
    # A difference too small for the output's dtype is none, but one too large for it is.
    stored = [np.where(np.isinf(v.astype(recorded.dtype)), v, v.astype(recorded.dtype)) for v in (overflowed, fixed)]
    return relative_error(*stored) > unit(recorded.dtype)


def _escapes(changed: Mapping[str, Value], record: RunRecord, reference: Reference) -> bool:
    """Whether it passes through a node that the reference cannot compute, and so cannot be followed."""
    return any(
        not changed.keys().isdisjoint(step.node.reads)
        and any(_has_nonfinite(record.tensors.get(name)) for name in step.node.outputs)
        and not _accepts(step.node, record, reference)
        for step in record.steps
    )


def _has_nonfinite(value: Value) -> bool:
    return is_float(value) and not np.isfinite(value).all()


def _undone(overflow: Overflow, value: Array) -> Array:
    # The value is float64 if the replay computed it afresh, and then it has not overflowed.
    return overflow.truth if value.dtype == overflow.got.dtype else value


def _overflowed(overflow: Overflow, value: Array) -> Array:
    if value.shape != overflow.got.shape:
        return value
    return np.where(overflow.where & np.isinf(value.astype(overflow.got.dtype)), widened(overflow.got), value)
