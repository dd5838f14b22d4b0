"""One node against the reference on the inputs that it really received. No check depends on another."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from gpuonnx.analysis.numerics.compare import NodeComparison, Tolerance, compare, in_providers_order
from gpuonnx.analysis.numerics.messages import mismatch_message
from gpuonnx.analysis.numerics.overflow import Overflow, find_overflows
from gpuonnx.analysis.numerics.precision.formats import Lowering
from gpuonnx.errors import Failure, InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import Value, is_float
from gpuonnx.runtime.provider.reference import Reference


@dataclass(frozen=True)
class LocalCheck:
    expected: Sequence[Value] | None = None  # the reference's result
    comparison: NodeComparison | None = None
    message: str = ""  # for its mismatches
    overflows: Sequence[Overflow] = ()
    is_random: bool = False
    is_vacuous: bool = False  # whether its results are all empty or all NaN, only because an input is or has one
    cpu_failure: Failure | None = None  # why the reference rejects it, or cannot compute it


def check_node(
    node: Node,
    inputs: Sequence[Value],
    got: Sequence[Value],
    reference: Reference,
    tolerance: Tolerance,
    is_cpus: bool,
    allowed: Collection[Lowering],
) -> LocalCheck:
    """A result that `is_cpus` is the reference's own, and can only have overflowed."""
    if is_random(node, inputs):
        return LocalCheck(is_random=True)
    expected, comparison = got, None
    if not is_cpus:
        try:
            expected = list(in_providers_order(node, got, reference.execute(node, inputs)))
        except (InvalidNode, Unsupported) as error:
            return LocalCheck(cpu_failure=error.failure)
        comparison = compare(node, inputs, got, expected, reference, tolerance, allowed)
        if comparison.mismatches:
            return LocalCheck(expected, comparison, mismatch_message(node, inputs, comparison.mismatches))
    overflows = find_overflows(node, inputs, got, reference) if node.reads and not node.exit else []
    made = [value for name, value in zip(node.outputs, got, strict=True) if name]
    is_vacuous = all(map(_is_void, made)) and any(_is_void(value) or _has_nan(value) for value in inputs)
    return LocalCheck(expected, comparison, overflows=overflows, is_vacuous=is_vacuous)


def _is_void(value: Value) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    return not value.size or (is_float(value) and bool(np.isnan(value.flat[0]) and np.isnan(value).all()))


def _has_nan(value: Value) -> bool:
    return is_float(value) and bool(np.isnan(value).any())
