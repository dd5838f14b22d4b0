"""Measures each culprit's impact on the outputs, by injecting its wrong elements into the reference run."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from gpuonnx.analysis.diff.threads import MIN_FOR_A_THREAD, Threads, start
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.numerics.messages import impact_line
from gpuonnx.analysis.numerics.output_error import error_of
from gpuonnx.analysis.numerics.replay import Edits, changes, downstream
from gpuonnx.errors import InvalidNode
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value, describe, is_float
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord

FAIR_SHARE = 0.1  # of an output's error: a culprit that causes this much may explain it all, once magnified
# Each culprit costs up to one run on the CPU. Past both limits, the rest are left unmeasured.
_MAX_REPLAYS, _MAX_REPLAYED_BYTES = 32, 64 << 30
# The same for models of very many nodes, so that their time stays linear.
_MIN_REPLAYS, _MAX_REPLAYED_NODES = 8, 160_000


def planted_faults(judgements: Iterable[NodeVerdict], record: RunRecord) -> Edits:
    edits: dict[str, Callable[[Value], Value]] = {}
    for done in judgements:
        for wrong in (*done.mismatches, *done.fallout):
            edits[wrong.tensor] = partial(_planted, wrong.got, wrong.expected, wrong.wrong)
        seen = record.with_values(done.evidence)
        edits |= {name: partial(_planted, got, seen.value(name), True) for name, got in done.together.items()}
    return edits


def _planted(got: Value, expected: Value, wrong: Array | bool | None, value: Value) -> Value:
    """Floats get only the node's own error, since `got` also holds what it inherited from other culprits."""
    if wrong is None or not (hasattr(value, "shape") and describe(value) == describe(got) == describe(expected)):
        return got
    if is_float(value):
        moved = (value.astype(np.float64) - expected + got).astype(value.dtype)
        got = np.where(np.isfinite(moved), moved, got)
    return np.where(wrong, got, value)


def replay_faults(cpu_run: RunRecord, reference: Reference, edits: Edits) -> tuple[set[str], dict[str, Value]]:
    """The tensors that the edits change, and the changed outputs. One that could no longer be computed is None."""
    broken: list[Node] = []

    def compute(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        try:
            return reference.execute(node, inputs)
        except InvalidNode:
            broken.append(node)
            raise

    changed, outputs = set(), {}
    for name, value in changes(cpu_run, compute, edits):
        changed.add(name)
        if name in cpu_run.graph.outputs:
            outputs[name] = value
    return changed, outputs | dict.fromkeys(outputs_reached(cpu_run, broken))


def impacts_of(outputs: Mapping[str, Value], cpu_run: RunRecord) -> dict[str, float]:
    """The error of every model output, given the values of those that changed."""
    changed = {name: error_of(value, cpu_run.value(name)) for name, value in outputs.items() if cpu_run.has(name)}
    return dict.fromkeys(cpu_run.graph.outputs, 0.0) | changed


def outputs_reached(record: RunRecord, nodes: Iterable[Node]) -> list[str]:
    reached = downstream(record.steps, nodes)
    return [name for name in record.graph.outputs if name in reached]


def measure_impacts(
    judgements: Sequence[NodeVerdict],
    record: RunRecord,
    cpu_run: RunRecord,
    reference: Reference,
    with_faults: Mapping[str, Value],
) -> None:
    """Measure each culprit not yet measured. `with_faults` holds the outputs that all wrong nodes together change."""
    due = [done for done in judgements if done.verdict in CULPRITS and not done.impacts]
    for done in due:
        if done.verdict == "error":  # the model gives no outputs
            done.impacts = impacts_of(dict.fromkeys(outputs_reached(record, [done.step.node])), cpu_run)
    due = _by_priority([done for done in due if done.verdict == "mismatch"])
    due = due[: max(_MIN_REPLAYS, _MAX_REPLAYED_NODES // max(len(cpu_run.steps), 1))]
    reads = (name for step in cpu_run.steps for name in step.node.reads if cpu_run.has(name))
    work = sum(getattr(cpu_run.value(name), "nbytes", 0) for name in reads) if len(due) > 1 else 0
    due = due[: max(_MAX_REPLAYS, _MAX_REPLAYED_BYTES // max(work, 1))]

    def alone(done: NodeVerdict) -> dict[str, float]:
        if done.seen_impacts:  # a wrong output of the whole model need not be what its other nodes read
            return dict(done.seen_impacts)
        if done.mismatches and sum(bool(other.mismatches) for other in judgements) == 1:
            return impacts_of(with_faults, cpu_run)
        return impacts_of(replay_faults(cpu_run, reference, planted_faults([done], record))[1], cpu_run)

    threads = Threads()
    try:
        pool = threads.unordered if reference.is_thread_safe and work > MIN_FOR_A_THREAD * len(cpu_run.steps) else None
        for done, impacts in [(done, start(pool, alone, done)) for done in due]:
            done.impacts = impacts.result()
            if done.mismatches or done.together:  # a sanitizer's finding may do harm on any other run
                done.message += f"\n{impact_line(done.impacts)}"
    finally:
        threads.close()


def _by_priority(culprits: Sequence[NodeVerdict]) -> list[NodeVerdict]:
    """The worst of each group of similar culprits first, then the second worst of each, and so on."""
    kinds: dict[Hashable, list[NodeVerdict]] = {}
    for done in sorted(culprits, key=lambda done: -math.inf if math.isnan(done.own_error) else -done.own_error):
        kinds.setdefault(done.likeness, []).append(done)
    return [done for turn in itertools.zip_longest(*kinds.values()) for done in turn if done]
