"""Recompute a tensor of a finished run on the CPU, from that run's earlier tensors, and compare."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gpuonnx.analysis.numerics.bounds import unit
from gpuonnx.analysis.numerics.compare import Mismatch, Tolerance
from gpuonnx.analysis.numerics.messages import mismatch_message, number
from gpuonnx.analysis.numerics.metrics import distance, furthest, is_numeric, relative_error
from gpuonnx.analysis.numerics.precision.probing import allowed
from gpuonnx.analysis.numerics.recompute import SubgraphCheck, compare_node, recompute
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, describe, is_float, is_half
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.runtime.tensor_store.store import SpillConfig
from gpuonnx.text import count, listing, shape_text

# How far from the exact result a run may be that computed float16 nodes in a wider type.
_ROUNDINGS = 8


@dataclass(frozen=True)
class Subgraph:
    """The part of a run that leads from some known tensors to one more."""

    steps: Sequence[NodeRecord]  # in running order, the tensor's own last
    sources: Sequence[str]  # the tensors that it starts from
    suspects: Sequence[Node]  # those that compute on the data, and not only shapes and constants

    @property
    def nodes(self) -> list[Node]:
        return [step.node for step in self.steps]


@dataclass(frozen=True, eq=False)
class TensorCheck:
    # "wider": right only because the run used a wider type than the model's, unlike the CPU
    state: Literal["right", "wider", "wrong", "overflow", "random", "unknown"]
    text: str = ""  # what is wrong, or why it is not known
    nodes: Sequence[Node] = ()
    sources: Sequence[str] = ()
    error: float = float("nan")
    bound_ratio: float = float("nan")
    mismatches: Sequence[Mismatch] = ()


def check_tensor(
    record: RunRecord, subgraph: Subgraph, name: str, is_alone: bool, reference: Reference, tolerance: Tolerance
) -> TensorCheck:
    """Recompute the subgraph from the run's own tensors. With `is_alone`, its last node is the only suspect."""
    if missing := [source for source in subgraph.sources if not record.has(source)]:
        return TensorCheck("unknown", f"the run lacks the tensor {missing[0]!r}")
    budget = SpillConfig(None, None).budget(is_diff=True)
    cpu = RunRecord(record.graph, "cpu", "", steps=list(subgraph.steps), probed=record.probed, budget=budget)
    cpu.tensors = {} if is_alone else cpu.new_store()
    cpu.tensors.update({source: record.tensors[source] for source in subgraph.sources if source in record.tensors})
    # Where the run holds one output of a node and not another, later nodes read the run's own.
    run = recompute(subgraph.nodes, cpu, reference.execute, kept=subgraph.sources, stop_at_random=True)
    if run.random:
        return TensorCheck("random" if is_alone else "unknown", f"the node {run.random.name!r} is random")
    if run.failed:
        return TensorCheck("unknown", f"the CPU cannot compute the node {run.failed[0].name!r}: {run.failed[1]}")
    if not is_alone:
        return _check_several(cpu, subgraph, name, record.value(name), reference, tolerance)
    node = subgraph.nodes[-1]
    inputs, expected = ([cpu.value(each) for each in names] for names in (node.reads, node.outputs))
    got = [record.value(made) for made in node.outputs]
    found = compare_node(node, inputs, got, reference, tolerance, allowed(node, inputs, record.probed), expected)
    text = mismatch_message(node, inputs, found.mismatches) if found.mismatches else ""
    return TensorCheck("wrong" if text else "right", text, (), (), found.error, found.bound_ratio, found.mismatches)


def _check_several(
    cpu: RunRecord, subgraph: Subgraph, name: str, got: Value, reference: Reference, tolerance: Tolerance
) -> TensorCheck:
    want = cpu.value(name)
    error = relative_error(got, want)
    ratio = SubgraphCheck(cpu, [name], reference, tolerance).bound_ratio(name, got, all_runs=True)
    if ratio <= 1:
        return TensorCheck("right", error=error, bound_ratio=ratio)
    if wider := _in_wider_type(cpu, subgraph, name, got, reference):
        return wider
    sources = [source for source in subgraph.sources if not cpu.is_constant(source)]
    names = [node.name for node in subgraph.suspects]
    lines = [
        f"{name!r}, {describe(got)}, is not what the CPU makes of {listing(sources) if sources else 'the constants'}: "
        f"{gap_text(got, want, 'the CPU')}",
        f"The fault lies among {count(len(names), 'node')}: {listing(names)}.",
    ]
    if len(names) > 1 and (middle := next(filter(None, subgraph.suspects[(len(names) - 1) // 2].outputs), "")):
        lines.append(f"To narrow it down, capture the tensors between them, such as {middle!r}.")
    return TensorCheck("wrong", "\n".join(lines), error=error, bound_ratio=ratio)


def _in_wider_type(
    cpu: RunRecord, subgraph: Subgraph, name: str, got: Value, reference: Reference
) -> TensorCheck | None:
    """A fused kernel, and onnxruntime's CPU provider, may carry float32 where the model says float16."""
    narrow = [(node, output) for node in subgraph.nodes for output in node.outputs if is_half(cpu.value(output))]
    want = cpu.value(name)
    if not (narrow and is_float(want) and describe(got) == describe(want)):
        return None
    wide = replace(cpu, tensors=ChainMap(cpu.new_store(), cpu.tensors))
    if recompute(subgraph.nodes, wide, reference.execute_fp64, kept=subgraph.sources).failed:
        return None
    error, cpus = (relative_error(value, wide.value(name)) for value in (got, want))
    if not error < cpus / _ROUNDINGS:
        return None
    dtype = cpu.value(narrow[0][1]).dtype
    # A mask that reaches -Inf does no harm.
    first = next((node for node, output in narrow if (cpu.value(output) == np.inf).any()), None)
    cause = f"overflows at the node {first.name!r}" if first else "loses it"
    text = f"{name!r} needs more than {dtype.name}, which {cause}"
    if error > _ROUNDINGS * unit(dtype):
        return TensorCheck("unknown", text)
    return TensorCheck("wider", text, [first] if first else (), error=error)


def gap_text(got: Value, want: Value, other: str) -> str:
    """How two values differ, in a sentence. `other` names the source of `want`."""
    if not (is_numeric(got) and is_numeric(want) and got.shape == want.shape and got.size):
        return f"{other} has {'other values' if describe(got) == describe(want) else describe(want)}."
    if not distance(got, want).any():
        return f"{other} has the same values as {describe(want)}."
    at = furthest(got, want)
    place = f" at {shape_text(at)}" if at else ""
    error = relative_error(got, want)
    return f"it is off by up to {error:.2g}. Worst{place}: {number(got[at])}, where {other} has {number(want[at])}."
