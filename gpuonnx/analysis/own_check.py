"""One node against the reference on the inputs that it really received. No check depends on another."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuonnx.analysis.compare import Comparison, Tolerance, compare, in_providers_order
from gpuonnx.analysis.overflow import Overflow, find_overflows
from gpuonnx.analysis.reference import Reference
from gpuonnx.analysis.wording import mismatch_message
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.roles import is_random
from gpuonnx.graph.values import Value


@dataclass(frozen=True)
class OwnCheck:
    expected: Sequence[Value] | None = None  # the reference's result
    comparison: Comparison | None = None
    message: str = ""  # for its mismatches
    overflows: Sequence[Overflow] = ()
    is_random: bool = False
    lack: str | None = None  # why the reference cannot compute it
    rejection: str | None = None


def check_node(
    node: Node, inputs: Sequence[Value], got: Sequence[Value], reference: Reference, tolerance: Tolerance, is_cpus: bool
) -> OwnCheck:
    """A result that `is_cpus` is the reference's own, and can only have overflowed."""
    if is_random(node, inputs):
        return OwnCheck(is_random=True)
    expected, comparison = got, None
    if not is_cpus:
        try:
            expected = list(in_providers_order(node, got, reference.execute(node, inputs)))
        except Unsupported as lack:
            return OwnCheck(lack=str(lack))
        except InvalidNode as rejection:
            return OwnCheck(rejection=str(rejection))
        comparison = compare(node, inputs, got, expected, reference, tolerance)
        if comparison.mismatches:
            return OwnCheck(expected, comparison, mismatch_message(node, inputs, comparison.mismatches))
    overflows = find_overflows(node, inputs, got, reference) if node.reads and not node.exit else []
    return OwnCheck(expected, comparison, overflows=overflows)
