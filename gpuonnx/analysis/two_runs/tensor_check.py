"""Whether a tensor of a finished run follows from the tensors before it, by the CPU's word."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpuonnx.analysis.numerics.bounds import unit
from gpuonnx.analysis.numerics.compare import Mismatch, Tolerance, compare, in_providers_order
from gpuonnx.analysis.numerics.messages import mismatch_message, number
from gpuonnx.analysis.numerics.metrics import distance, is_numeric, relative_error
from gpuonnx.analysis.numerics.perturbation import PerturbedRuns, excess
from gpuonnx.analysis.numerics.precision.allowed import allowed
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import Value, describe, is_float, is_half
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.runtime.tensor_store.config import SpillConfig
from gpuonnx.text import count, listing, shape_text

# How far from the exact result a run may be that computed float16 nodes in a wider type.
_ROUNDINGS = 8


@dataclass(frozen=True)
class Subgraph:
    """The part of a run that leads from some known tensors to one more."""

    steps: Sequence[NodeRecord]  # in running order, the tensor's own last
    sources: Sequence[str]  # the tensors that it starts from
    suspects: Sequence[Node]  # those that compute on the data, and not only shapes and constants


@dataclass(frozen=True, eq=False)
class TensorCheck:
    # "wider": right, where a run that keeps to the model's narrow type, as the CPU does, is not
    state: Literal["right", "wider", "wrong", "overflow", "random", "unknown"]
    text: str = ""  # what is wrong, or why it is not known
    nodes: Sequence[Node] = ()
    sources: Sequence[str] = ()
    error: float = float("nan")
    bound_ratio: float = float("nan")
    mismatches: Sequence[Mismatch] = ()


def check_tensor(
    record: RunRecord, stretch: Subgraph, name: str, is_alone: bool, reference: Reference, tolerance: Tolerance
) -> TensorCheck:
    """Runs the stretch on the CPU, from the run's own tensors."""
    if lacking := [source for source in stretch.sources if not record.has(source)]:
        return TensorCheck("unknown", f"the run lacks the tensor {lacking[0]!r}")
    held = {source: record.tensors[source] for source in stretch.sources if source in record.tensors}
    cpu = RunRecord(
        record.graph, "cpu", "", steps=list(stretch.steps), budget=SpillConfig(None, None).budget(is_diff=True)
    )
    cpu.probed = record.probed
    cpu.tensors = held.copy() if is_alone else cpu.new_store()
    cpu.tensors.update(held)
    for step in stretch.steps:
        node = step.node
        inputs = [cpu.value(read) for read in node.reads]
        if is_random(node, inputs):
            return TensorCheck("random" if is_alone else "unknown", f"the node {node.name!r} is random")
        try:
            results = reference.execute(node, inputs)
        except (InvalidNode, Unsupported) as error:
            return TensorCheck("unknown", f"the CPU cannot compute the node {node.name!r}: {error}")
        # Where the run holds one output of a node and not another, later nodes read the run's own.
        cpu.tensors.update({made: value for made, value in zip(node.outputs, results, strict=True) if made not in held})
    if is_alone:
        got = [record.value(made) for made in node.outputs]
        expected = in_providers_order(node, got, results)
        found = compare(node, inputs, got, expected, reference, tolerance, allowed(node, inputs, record.probed))
        text = mismatch_message(node, inputs, found.mismatches) if found.mismatches else ""
        return TensorCheck("wrong" if text else "right", text, (), (), found.error, found.bound_ratio, found.mismatches)
    return _of_many(cpu, stretch, name, record.value(name), reference, tolerance)


def _of_many(
    cpu: RunRecord, stretch: Subgraph, name: str, got: Value, reference: Reference, tolerance: Tolerance
) -> TensorCheck:
    want = cpu.value(name)
    error = relative_error(got, want)
    if tolerance and is_float(want) and describe(got) == describe(want):
        ratio = over_tolerance(got, want, tolerance)
    elif (ratio := excess(got, want, [])) > 1:  # the common case is spared the jittered runs
        # All of them, since the ratio of a pass tells how large a fault could hide.
        jitter = PerturbedRuns(cpu, reference, [name])
        if (ratio := excess(got, want, jitter.results(name))) > 1:
            ratio = jitter.excess(name, got, want)
    if ratio <= 1:
        return TensorCheck("right", error=error, bound_ratio=ratio)
    if wider := _in_wider_type(cpu, stretch, name, got, reference):
        return wider
    sources = [source for source in stretch.sources if not cpu.is_constant(source)]
    names = [node.name for node in stretch.suspects]
    lines = [
        f"{name!r}, {describe(got)}, is not what the CPU makes of {listing(sources) if sources else 'the constants'}: "
        f"{gap_text(got, want, 'the CPU')}",
        f"The fault lies among {count(len(names), 'node')}: {listing(names)}.",
    ]
    if len(names) > 1 and (middle := next(filter(None, stretch.suspects[(len(names) - 1) // 2].outputs), "")):
        lines.append(f"To narrow it down, capture the tensors between them, such as {middle!r}.")
    return TensorCheck("wrong", "\n".join(lines), error=error, bound_ratio=ratio)


def _in_wider_type(
    cpu: RunRecord, stretch: Subgraph, name: str, got: Value, reference: Reference
) -> TensorCheck | None:
    """A fused kernel, and onnxruntime's CPU provider, may carry float32 where the model says float16."""
    made = [(step.node, output) for step in stretch.steps for output in step.node.outputs if output]
    narrow = [(node, output) for node, output in made if is_half(cpu.value(output))]
    want = cpu.value(name)
    if not (narrow and is_float(want) and describe(got) == describe(want)):
        return None
    wide = cpu.new_store()
    try:
        for node in (step.node for step in stretch.steps):
            inputs = [wide[read] if read in wide else cpu.value(read) for read in node.reads]
            results = zip(node.outputs, reference.execute_fp64(node, inputs), strict=True)
            wide.update({output: value for output, value in results if output and output not in stretch.sources})
    except (InvalidNode, Unsupported):
        return None
    error, cpus = (relative_error(value, wide[name]) for value in (got, want))
    if not error < cpus / _ROUNDINGS:
        return None
    dtype = cpu.value(narrow[0][1]).dtype
    # A mask that reaches -Inf does no harm.
    overflows = (node for node, output in narrow if (cpu.value(output) == np.inf).any())
    first = next(overflows, None)
    cause = f"overflows at the node {first.name!r}" if first else "loses it"
    text = f"{name!r} needs more than {dtype.name}, which {cause}"
    if error > _ROUNDINGS * unit(dtype):
        return TensorCheck("unknown", text)
    return TensorCheck("wider", text, [first] if first else (), error=error)


def over_tolerance(got: Value, want: Value, tolerance: Tolerance) -> float:
    gap = distance(got, want)
    return float(np.max(np.where(gap == 0, 0, gap / tolerance.bound(want)), initial=0))


def gap_text(got: Value, want: Value, other: str) -> str:
    """How two values differ, in a sentence. `other` names the source of `want`."""
    if not (is_numeric(got) and is_numeric(want) and got.shape == want.shape and got.size):
        return f"{other} has {'other values' if describe(got) == describe(want) else describe(want)}."
    gap = distance(got, want)
    if not gap.any():
        return f"{other} has the same values as {describe(want)}."
    at = tuple(int(i) for i in np.unravel_index(gap.argmax(), got.shape))
    place = f" at {shape_text(at)}" if at else ""
    error = relative_error(got, want)
    return f"it is off by {error:.2g}. Worst{place}: {number(got[at])}, where {other} has {number(want[at])}."
