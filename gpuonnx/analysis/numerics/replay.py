"""Replays a recorded run on the CPU: with some tensors edited, or in a wider type to find its right outputs."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gpuonnx.analysis.numerics.metrics import widened
from gpuonnx.analysis.numerics.operators.table import facts_of
from gpuonnx.analysis.numerics.unspecified import with_providers_choices
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import Value, is_float, is_half, same
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord

Compute = Callable[[Node, Sequence[Value]], Sequence[Value]]
Edits = Mapping[str, Callable[[Value], Value]]


def by_output(node: Node, results: Sequence[Value]) -> dict[str, Value]:
    return {name: value for name, value in zip(node.outputs, results, strict=True) if name}


def downstream(steps: Sequence[NodeRecord], nodes: Iterable[Node]) -> set[str]:
    """The outputs of these nodes, and all tensors that the steps compute from them."""
    reached = {name for node in nodes for name in node.outputs if name}
    for step in steps if reached else ():
        if not reached.isdisjoint(step.node.reads):
            reached.update(filter(None, step.node.outputs))
    return reached


def replay(record: RunRecord, compute: Compute, edits: Edits) -> MutableMapping[str, Value]:
    """All the `changes`, within the record's memory budget."""
    changed = record.new_store("replay")
    changed.update(changes(record, compute, edits))
    return changed


def changes(record: RunRecord, compute: Compute, edits: Edits) -> Iterator[tuple[str, Value]]:
    """The tensors that differ from the record's when each edit is applied to its tensor.

    Only nodes with a changed input are computed. One that is random, or fails, keeps its recorded result.
    """
    live: dict[str, Value] = {}
    last_readers = {name: step for step in record.steps for name in step.node.reads} if edits else {}
    for step in record.steps if edits else ():
        node = step.node
        touched = any(name in live for name in node.reads)
        is_due = touched or any(name in edits for name in node.outputs)
        if is_due and all(map(record.has, node.reads + node.outputs)):
            seen, inputs = record.with_values(step.originals), record.inputs_of(step, live)
            results: Sequence[Value] = [seen.value(name) for name in node.outputs]
            if touched and not is_random(node, inputs):
                with suppress(InvalidNode, Unsupported):
                    results = compute(node, inputs)
            for name, result in zip(node.outputs, results, strict=True):
                value = edits[name](result) if name in edits else result
                if name and not same(value, seen.value(name)):
                    if name in last_readers:
                        live[name] = value
                    if name not in step.originals:
                        yield name, value
        for name in node.reads if touched else ():
            if last_readers[name] is step:
                live.pop(name, None)


class Float32Run:
    """A half-precision model's run in float32, a step behind the provider's. It keeps only live tensors."""

    def __init__(self, record: RunRecord, reference: Reference) -> None:
        self._record, self._reference = record, reference
        self.tensors: dict[str, Value] = {}  # only those that the wider type changes

    def advance(self, step: NodeRecord, last_uses: Sequence[str]) -> None:
        node = step.node
        is_touched = any(name in self.tensors for name in node.reads)
        if is_touched or (node.reads and any(is_half(self._record.tensors.get(name)) for name in node.outputs)):
            _compute(step, self._record, self.tensors, self._reference.execute_fp32)
        for name in last_uses:
            self.tensors.pop(name, None)


def float64_run(record: RunRecord, execute_fp64: Compute, fixed: Collection[str] = ()) -> RunRecord:
    """Rerun the record in float64. Random draws, `fixed` tensors and unsupported nodes keep their recorded values."""
    tensors = record.new_store("float64")
    for step in record.steps:
        if step.reached and not step.cpu_failure:
            _compute(step, record, tensors, execute_fp64)
        for name in set(step.node.outputs).intersection(fixed):
            tensors.pop(name, None)
    return replace(record, tensors=ChainMap(tensors, record.tensors))


def is_quantizer(node: Node) -> bool:
    return facts_of(node, any_domain=True).dithered_input is not None


def dithered(reference: Reference, seed: int) -> Compute:
    """The float64 reference, but each quantizer's values move by up to half an int8 step before they are rounded."""
    random = np.random.default_rng(seed)

    def compute(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        given, at = list(inputs), facts_of(node, any_domain=True).dithered_input
        if at is not None and is_float(value := given[at]):
            given[at] = np.asarray(widened(value) * (1 + random.uniform(-1, 1, value.shape) / 256))
        return reference.execute_fp64(node, given)

    return compute


def _compute(step: NodeRecord, record: RunRecord, tensors: MutableMapping[str, Value], compute: Compute) -> None:
    node = step.node
    if all(name in tensors or record.has(name) for name in node.reads):
        inputs = record.inputs_of(step, tensors)
        with suppress(InvalidNode, Unsupported):
            if not is_random(node, inputs):
                results = by_output(node, [_as_cast(node, value) for value in compute(node, inputs)])
                tensors.update(with_providers_choices(node, results, record))


def _as_cast(node: Node, value: Value) -> Value:
    """The rounding of a Cast is what the model asks for, and the same on every provider. Its overflow is not."""
    if not (cast_type := facts_of(node).cast_type) or not is_float(value):
        return value
    rounded = value.astype(cast_type(node)).astype(value.dtype)
    return np.where(np.isfinite(rounded), rounded, value)
