"""What would have changed in a recorded run, had some tensors been different."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import Value, same
from gpuonnx.runtime.record import RunRecord

Compute = Callable[[Node, Sequence[Value]], Sequence[Value]]
Edits = Mapping[str, Callable[[Value], Value]]


def by_output(node: Node, results: Sequence[Value]) -> dict[str, Value]:
    return {name: value for name, value in zip(node.outputs, results, strict=True) if name}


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
