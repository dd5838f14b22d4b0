"""Finds results too large for their dtype, and whether that changes a model output."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpuonnx.analysis.bounds import unit
from gpuonnx.analysis.measures import relative_error, widened
from gpuonnx.analysis.operator_classes import is_exact
from gpuonnx.analysis.reference import Reference
from gpuonnx.analysis.replay import replay
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value, is_float, limits
from gpuonnx.runtime.record import Record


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
        for name, value, truth in zip(node.outputs, got, reference.referee(node, inputs), strict=True):
            if name and is_float(value) and is_float(truth) and value.shape == truth.shape:
                where = at_limit(value) & np.isfinite(truth) & np.isinf(truth.astype(value.dtype))
                if where.any():
                    found.append(Overflow(node, name, value, widened(truth), np.asarray(where)))
    return found


def at_limit(values: Array) -> Array:
    return np.asarray(np.abs(values) >= limits(values.dtype)[2])


def harmful(
    overflows: Sequence[Overflow], record: Record, reference: Reference
) -> Iterator[tuple[Overflow, list[str]]]:
    """Each overflow that changes model outputs, with their names.

    The rest of the model is run in float64 without any overflow, and then with each one alone. So two
    overflows cannot hide each other, and one that only follows from another is not blamed.
    """
    if not overflows:
        return
    edits = {overflow.tensor: partial(_healed, overflow) for overflow in overflows}
    healed = replace(record, tensors=record.tensors | replay(record, reference.referee, edits))
    for overflow in overflows:
        changed = replay(healed, reference.referee, {overflow.tensor: partial(_overflowed, overflow)})
        outputs = [
            name
            for name in record.graph.outputs
            if name in changed and relative_error(changed[name], healed.value(name)) > _noise(record.value(name))
        ]
        if outputs:
            yield overflow, outputs


def _healed(overflow: Overflow, value: Array) -> Array:
    # The value is float64 if the replay computed it afresh, and then it has not overflowed.
    return overflow.truth if value.dtype == overflow.got.dtype else value


def _overflowed(overflow: Overflow, value: Array) -> Array:
    if value.shape != overflow.got.shape:
        return value
    return np.where(overflow.where & np.isinf(value.astype(overflow.got.dtype)), widened(overflow.got), value)


def _noise(output: Value) -> float:
    return unit(output.dtype) if is_float(output) else 0.0
