"""Finds where legal rounding grows until an output is far from a float64 run, though every node is within its bound."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpuonnx.analysis.numerics.bounds import Bounds, unit
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.messages import number
from gpuonnx.analysis.numerics.metrics import distance, furthest, is_numeric, widened
from gpuonnx.analysis.numerics.operators.table import copies_values, facts_of
from gpuonnx.analysis.numerics.output_error import FAR, OutputError, distance_text, error_of
from gpuonnx.analysis.numerics.precision.formats import STORED_IN
from gpuonnx.analysis.numerics.precision.probing import allowed
from gpuonnx.analysis.numerics.recompute import compare_node
from gpuonnx.analysis.numerics.replay import changes, dithered, downstream, float64_run, is_quantizer
from gpuonnx.analysis.numerics.unspecified import open_elements
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, describe, is_float, same
from gpuonnx.runtime.messages import node_details, node_title
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.text import shape_text

_INFINITE_ERROR = 10  # stands in for an infinite error, so that gains can be compared
_NOISE_MARGIN = 2
_NEAREST = 24  # rounding nodes before the magnifier, whose roundings are tried one by one


@dataclass(frozen=True)
class Instability:
    magnifier: Node
    tensor: str  # its output that shows it
    source: str  # its input whose error it magnifies; empty if the error is its own
    rounder: Node  # the node whose rounding alone does the most harm
    is_main_source: bool  # whether that is at least half of the harm
    path: Sequence[Node]  # from the rounder to the magnifier


class InstabilityFinder:
    def __init__(
        self, record: RunRecord, reference: Reference, tolerance: Tolerance, fixed: Collection[str] = ()
    ) -> None:
        """Makes the record's float64 run, which takes its `fixed` tensors as they are. Turn numpy's warnings off."""
        self.record, self._fixed = record, fixed
        self.truth = float64_run(record, reference.execute_fp64, fixed)
        self._noises: dict[str, float] = {}
        self._reference, self._tolerance = reference, tolerance
        self._producers = {name: step for step in record.steps for name in step.node.outputs if name}
        self._errors: dict[str, float] = {}

    def error(self, name: str) -> float:
        if name not in self._errors:
            is_known = name in self._producers and self.record.has(name) and self.truth.has(name)
            self._errors[name] = error_of(self.record.value(name), self.truth.value(name)) if is_known else 0.0
        return self._errors[name]

    def is_far(self, name: str, got: Value) -> bool:
        """Whether this value of the tensor is far from the float64 run, with no excuse."""
        return error_of(got, self.truth.value(name)) > FAR and not self.excuse(name, got)

    def excuse(self, name: str, got: Value) -> str:
        """Why a value that is far from the float64 run is as right as any can be, as a clause. Empty if it is not."""
        truth = self.truth.value(name)
        if self._is_within_bound(name, got):
            return "it is within its last node's rounding of that run"
        if _is_nearly_same_selection(got, truth):
            return "rounding changed how many values were selected, by less than a tenth"
        if self._prints_floats(name) and not any(self.error(read) > FAR for read in self._producers[name].node.reads):
            return "it is the text of floats that differ in their last digits"
        error = error_of(got, truth)
        if error < math.inf and error <= _NOISE_MARGIN * (noise := self._quantization_noise(name)):
            return f"the model's own quantization makes it uncertain by about {noise:.2g}, on the CPU too"
        return ""

    def _prints_floats(self, name: str) -> bool:
        step = self._producers.get(name)
        return bool(step and facts_of(step.node).cast_type) and not is_numeric(self.truth.value(name))

    def _quantization_noise(self, name: str) -> float:
        """How far the tensor moves when the model's quantizers round their near ties the other way.

        Any rounding flips some ties, and those flip more. The CPU's own result is one draw of this noise.
        """
        steps = self.record.leading_to([name])
        if name not in self._noises and any(is_quantizer(step.node) for step in steps):
            part = replace(self.record, steps=steps)
            runs = (float64_run(part, dithered(self._reference, seed), self._fixed) for seed in range(2))
            errors = [error_of(run.value(name), self.truth.value(name)) for run in runs]
            self._noises[name] = max(filter(math.isfinite, errors), default=0.0)
        return self._noises.get(name, 0.0)

    def _is_within_bound(self, name: str, got: Value) -> bool:
        """Whether the value differs from the float64 run by no more than its last node's rounding."""
        truth, step = self.truth.value(name), self._producers.get(name)
        if step is None or not (is_numeric(got) and is_numeric(truth) and got.shape == truth.shape):
            return False
        node = step.node
        if self._tolerance and is_float(got):
            return bool((distance(got, truth) <= self._tolerance.bound(truth)).all())
        if not all(map(self.truth.has, node.reads)):
            return False
        if is_float(got) and (node.exit or copies_values(node)) and self._are_inputs_within_bounds(name, got):
            return True
        at = node.outputs.index(name)
        # It only passes on its body's result, and its own bound would perturb every weight that the body reads.
        if node.exit and same(self.truth.value(node.inputs[at]), truth):
            return self._is_within_bound(node.inputs[at], got)
        inputs = [self.truth_in_own_type(read) for read in node.reads]
        try:
            if all(map(_are_equal, inputs, map(self.truth.value, node.reads))):
                return self._passes(node, inputs, at, got)
            bounds = Bounds(node, inputs, self._reference)
            basic = bounds.basic(truth, got.dtype)
            bound = basic + bounds.conditioning_term(at, truth, got.dtype)
        except (InvalidNode, Unsupported):
            return False
        # Near a pole, a rounding of the input moves the result further than is ordinary.
        return bool((distance(got, truth) <= (np.fmin(bound, 4 * basic) if is_float(got) else bound)).all())

    def _passes(self, node: Node, inputs: Sequence[Value], at: int, got: Value) -> bool:
        """The node's own check. Storing a float32 node in a narrower type can lose everything, so is no excuse."""
        lowerings = allowed(node, inputs, self.record.probed) - STORED_IN.keys()
        expected = self._reference.execute(node, inputs)
        results = [self._recorded(name, want) for name, want in zip(node.outputs, expected, strict=True)]
        results[at] = got
        found = compare_node(node, inputs, results, self._reference, Tolerance(), lowerings, expected)
        return all(wrong.tensor != node.outputs[at] for wrong in found.mismatches)

    def _are_inputs_within_bounds(self, name: str, got: Value) -> bool:
        erring = {read: self.record.value(read) for read in self._erring_inputs(self._producers[name].node)}
        if not (erring and self.record.has(name) and error_of(got, self.record.value(name)) == 0):
            return False
        return all(is_float(value) and self._is_within_bound(read, value) for read, value in erring.items())

    def _recorded(self, name: str, default: Value = None) -> Value:
        return self.record.value(name) if self.record.has(name) else default

    def truth_in_own_type(self, name: str) -> Value:
        truth, own = self.truth.value(name), self._recorded(name)
        return truth.astype(own.dtype) if is_float(truth) and is_float(own) else truth

    def _erring_inputs(self, node: Node) -> list[str]:
        reads = node.inputs if node.exit else node.reads
        return [name for name in dict.fromkeys(reads) if self.error(name)]

    def find(self, output: str) -> Instability:
        """Follow the error back from the output. The magnifier is the node on that path at which it grows most."""
        gains: dict[tuple[str, str], float] = {}
        name = output
        while True:
            source = self._main_input(name)
            if gains and not source and self.error(name) <= FAR:
                break
            is_rounding = not source or self._is_within_bound(source, self.record.value(source))
            before = self._rounding_unit(source or name) if is_rounding else self._size_of_error(source)
            gains[name, source] = self._size_of_error(name) / before
            if is_rounding:
                break
            name = source
        tensor, source = max(gains, key=gains.__getitem__)
        return self._with_rounder(tensor, source)

    def _size_of_error(self, name: str) -> float:
        """Integers narrower than indices are quantized values, which count by their norm as floats do."""
        got, truth = self._recorded(name), self.truth.value(name)
        is_quantized = is_numeric(got) and got.dtype.kind in "iu" and got.dtype.itemsize < 8 and is_numeric(truth)
        return min(error_of(widened(got), widened(truth)) if is_quantized else self.error(name), _INFINITE_ERROR)

    def _rounding_unit(self, name: str) -> float:
        value = self._recorded(name)
        return min(self.error(name) or 1, unit(value.dtype if is_float(value) else np.dtype(np.float32)))

    def _main_input(self, name: str) -> str:
        """The input whose error does the most to the tensor; empty if the node's own rounding does more than all."""
        node = self._producers[name].node
        erring = self._erring_inputs(node)
        if not erring or self._effect(name, erring) < min(self.error(name), 1) / 2:
            return ""
        if len(erring) == 1:
            return erring[0]
        return max(erring, key=lambda read: (self._effect(name, [read]), self.error(read)))

    def _effect(self, name: str, erring: Collection[str]) -> float:
        """The tensor's error from these inputs' errors alone."""
        return error_of(self._exact(self._producers[name].node, erring).get(name), self.truth.value(name))

    def _exact(self, node: Node, recorded: Collection[str]) -> dict[str, Value]:
        """The node in float64, on the float64 run's inputs but for the `recorded` ones."""
        runs = [self.record if read in recorded and self.record.has(read) else self.truth for read in node.reads]
        try:
            inputs = [run.value(read) for run, read in zip(runs, node.reads, strict=True)]
            return dict(zip(node.outputs, self._reference.execute_fp64(node, inputs), strict=True))
        except (InvalidNode, Unsupported, KeyError):
            return {}

    def _with_rounder(self, tensor: str, source: str) -> Instability:
        magnifier = self._producers[tensor].node
        steps = self.record.leading_to([tensor])
        rounding = [step for step in steps if self._rounds(step.node)][-_NEAREST:] if source else []
        harms = {step.node: self._harm(step.node, steps, tensor) for step in reversed(rounding)}
        rounder = max(harms, key=harms.__getitem__, default=magnifier)
        reached = downstream(steps, [rounder])
        path = [rounder, *(step.node for step in steps if not reached.isdisjoint(step.node.reads))]
        is_main = not harms or harms[rounder] >= min(self.error(tensor), 1) / 2
        return Instability(magnifier, tensor, source, rounder, is_main, path)

    def _rounds(self, node: Node) -> bool:
        made = [name for name in node.outputs if self.error(name) and is_float(self.record.value(name))]
        return bool(made) and not node.exit and all(map(self.record.has, node.reads))

    def _harm(self, node: Node, steps: Sequence[NodeRecord], tensor: str) -> float:
        """The tensor's error in a float64 run in which this node alone rounds as it did."""
        exact = self._exact(node, node.reads)
        erring = filter(self.error, exact)
        edits = {name: partial(_rounded_alike, self.record.value(name), exact[name]) for name in erring}
        replayed = changes(replace(self.truth, steps=list(steps)), self._reference.execute_fp64, edits)
        changed = next((value for name, value in replayed if name == tensor), None)
        return 0.0 if changed is None else error_of(changed, self.truth.value(tensor))


def _rounded_alike(got: Value, exact: Value, truth: Value) -> Value:
    if not (is_float(got) and is_float(exact) and is_float(truth) and got.shape == exact.shape == truth.shape):
        return truth
    is_lost = (got != exact) & ((got == 0) | ~np.isfinite(got))
    return np.where(is_lost, widened(got), truth + np.nan_to_num(got - exact, posinf=0, neginf=0))


def _is_nearly_same_selection(got: Value, truth: Value) -> bool:
    """Whether they differ in the length of one axis, as after a threshold, and hardly in that or in their values."""
    if not (is_numeric(got) and is_numeric(truth) and got.ndim == truth.ndim and got.size and truth.size):
        return False
    axes = [axis for axis in range(got.ndim) if got.shape[axis] != truth.shape[axis]]
    if len(axes) != 1 or abs(got.size - truth.size) > FAR * truth.size:
        return False
    levels = np.linspace(0, 1, 101)  # the slices cannot be paired, but their distributions can
    return error_of(*(np.quantile(widened(values), levels, axes[0]) for values in (got, truth))) <= FAR


def _are_equal(own: Value, truth: Value) -> bool:
    return same(own.astype(truth.dtype) if is_float(own) and is_float(truth) else own, truth)


def unstable_message(found: Instability, row: OutputError, record: RunRecord, truth: RunRecord) -> str:
    node, rounder = found.magnifier, found.rounder
    remedy = "Compute this part in a wider type, or reformulate it."
    padding = open_elements(node, record, truth.tensors).get(found.tensor)
    if padding is not None and not found.source and (padding & ~np.isfinite(record.value(found.tensor))).any():
        headline = f"{node_title(node)} gives NaN or Inf for padding, as its specification allows"
        remedy = "Replace the results for padding before they are used."
    elif rounder is node:
        headline = f"{node_title(node)} rounds away its own result"
    else:
        others = "" if found.is_main_source else " and of other nodes before it"
        headline = f"{node_title(node)} magnifies the rounding of the {rounder.operator} node {rounder.name!r}{others}"
    lines = [f"{headline}, and so the output {row.output!r} {distance_text(row, 'a float64 run')}."]
    if facts_of(node, any_domain=True).ranks_values:
        lines.append("Near ties were reordered: rounding changed which of some nearly equal values ranks first.")
    names = [name for name in (found.source, found.tensor) if name]
    errors = [f"{name!r} is off by {error_of(record.value(name), truth.value(name)):.2g}" for name in names]
    lines.append(f"{', and then '.join(errors)}.{_worst(found.tensor, record, truth)}")
    lines += node_details(node, [describe(record.value(name)) if record.has(name) else "" for name in node.inputs])
    return "\n".join([*lines, f"Each node is within its bound, so the model is at fault, not a kernel. {remedy}"])


def _worst(name: str, record: RunRecord, truth: RunRecord) -> str:
    got, want = record.value(name), truth.value(name)
    if not (is_float(got) and is_numeric(want) and got.shape == want.shape and got.size):
        return ""
    at = furthest(got, want)
    return f" Worst{f' at {shape_text(at)}' if at else ''}: {number(got[at])}, where float64 gives {want[at]:.7g}."
