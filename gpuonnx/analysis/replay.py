"""What would have changed in a recorded run, had some tensors been different."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.roles import is_random
from gpuonnx.graph.values import Value, same
from gpuonnx.runtime.record import Record

Compute = Callable[[Node, Sequence[Value]], Sequence[Value]]


def replay(record: Record, compute: Compute, edits: Mapping[str, Callable[[Value], Value]]) -> dict[str, Value]:
    """The tensors that differ from the record's when each edit is applied to its tensor.

    Only nodes with a changed input are computed. One that is random, or fails, keeps its recorded result.
    """
    changed: dict[str, Value] = {}
    for step in record.steps:
        node = step.node
        touched = any(name in changed for name in node.reads)
        if not (touched or any(name in edits for name in node.outputs)):
            continue
        if not all(map(record.has, node.reads + node.outputs)):
            continue
        results: Sequence[Value] = [record.value(name) for name in node.outputs]
        inputs = [changed[name] if name in changed else record.value(name) for name in node.reads]
        if touched and not is_random(node, inputs):
            with suppress(InvalidNode, Unsupported):
                results = compute(node, inputs)
        for name, result in zip(node.outputs, results, strict=True):
            value = edits[name](result) if name in edits else result
            if name and not same(value, record.value(name)):
                changed[name] = value
    return changed
