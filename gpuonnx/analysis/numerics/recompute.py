"""Recompute nodes on the CPU from recorded tensors, and judge a provider's results by that.

`compare_node` and `check_node` judge one node on the inputs that it really received. `recompute` runs several nodes,
and `SubgraphCheck` judges the tensors at their end.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuonnx.analysis.numerics.compare import NodeComparison, Tolerance, compare, in_providers_order
from gpuonnx.analysis.numerics.messages import mismatch_message
from gpuonnx.analysis.numerics.overflow import Overflow, find_overflows
from gpuonnx.analysis.numerics.perturbation import PerturbedRuns, allowed_errors
from gpuonnx.analysis.numerics.precision.formats import Lowering
from gpuonnx.analysis.numerics.replay import Compute, by_output
from gpuonnx.errors import Failure, InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import Array, Value, describe, is_float
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord


@dataclass
class Recomputation:
    random: Node | None = None  # a node that draws random numbers
    failed: tuple[Node, Failure] | None = None  # the node at which the CPU stopped, and why


def recompute(
    nodes: Iterable[Node], record: RunRecord, compute: Compute, kept: Collection[str] = (), stop_at_random: bool = False
) -> Recomputation:
    """Run the nodes in order on the record's tensors, and store their results in it, except for the `kept` ones."""
    found = Recomputation()
    for node in nodes:
        inputs = [record.value(name) for name in node.reads]
        if is_random(node, inputs):
            found.random = node
            if stop_at_random:
                break
        try:
            results = by_output(node, compute(node, inputs))
        except (InvalidNode, Unsupported) as error:
            found.failed = node, error.failure
            break
        record.tensors.update({name: value for name, value in results.items() if name not in kept})
    return found


@dataclass(eq=False)
class SubgraphCheck:
    """Judges tensors at the end of several nodes: by the user's tolerance, or else by perturbed runs."""

    record: RunRecord  # the steps of those nodes, with the right values
    names: Sequence[str]  # the tensors that may be judged
    reference: Reference
    tolerance: Tolerance

    def bound_ratio(self, name: str, got: Value, all_runs: bool = False) -> float:
        """The largest error over its bound. `all_runs` is as in `PerturbedRuns.excess`."""
        want = self.record.value(name)
        if self.tolerance and is_float(want) and describe(got) == describe(want):
            return self.tolerance.ratio(got, want)
        return self._runs.excess(name, got, want, all_runs)

    def bound(self, name: str) -> Array:
        """The largest right error of each element of a float tensor."""
        want = self.record.value(name)
        if self.tolerance:
            return self.tolerance.bound(want)
        return allowed_errors(want, [each for each in self._runs.results(name) if describe(each) == describe(want)])

    @cached_property
    def _runs(self) -> PerturbedRuns:
        return PerturbedRuns(self.record, self.reference, self.names)


def compare_node(
    node: Node,
    inputs: Sequence[Value],
    got: Sequence[Value],
    reference: Reference,
    tolerance: Tolerance,
    allowed: Collection[Lowering] = (),
    expected: Sequence[Value] | None = None,
) -> NodeComparison:
    """Compare a node's results with the CPU's, which are computed unless `expected` holds them."""
    expected = in_providers_order(node, got, reference.execute(node, inputs) if expected is None else expected)
    return compare(node, inputs, got, expected, reference, tolerance, allowed)


@dataclass(frozen=True)
class LocalCheck:
    expected: Sequence[Value] | None = None  # the reference's result
    comparison: NodeComparison | None = None
    message: str = ""  # describes its mismatches
    overflows: Sequence[Overflow] = ()
    is_random: bool = False
    is_vacuous: bool = False  # whether its results are all empty or all NaN, only because an input is or has one
    cpu_failure: Failure | None = None  # why the CPU rejects it, or cannot compute it


def check_node(
    node: Node,
    inputs: Sequence[Value],
    got: Sequence[Value],
    reference: Reference,
    tolerance: Tolerance,
    is_cpus: bool,
    allowed: Collection[Lowering],
) -> LocalCheck:
    """Recompute one node and compare. With `is_cpus`, the CPU made `got` itself, so only overflow is checked."""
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
    is_empty = isinstance(value, np.ndarray) and not value.size
    return is_empty or (is_float(value) and bool(np.isnan(value.flat[0]) and np.isnan(value).all()))


def _has_nan(value: Value) -> bool:
    return is_float(value) and bool(np.isnan(value).any())
