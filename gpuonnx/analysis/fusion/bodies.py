"""The nodes that ran in branches, loop bodies and functions, as a graph that groups can be cut from."""

import re
from dataclasses import replace

from gpuonnx.graph.graph import in_first_iteration, is_implicit
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Declared
from gpuonnx.runtime.record import RunRecord

_BODY = re.compile(r"/(then_branch|else_branch|iteration \d+)(?=/)")


def flattened(record: RunRecord) -> RunRecord:
    """The run as if its model had no control flow. Nodes and tensors keep their paths as names.

    Functions are inlined, as onnxruntime does. The nodes that carry values through an If, a Loop or a Scan are
    dropped, and what they read becomes an output.
    """
    steps, needed = [], list(record.graph.outputs)
    results: dict[str, str] = {}  # for each output of a function call, the tensor in the function
    for step in record.steps:
        node = step.node
        inputs = tuple(results.get(name, name) for name in node.inputs)
        if node.exit and node.function and not (step.patched or step.originals):
            results |= {name: result for name, result in zip(node.outputs, inputs, strict=False) if name}
        elif node.exit or node.captures or (is_implicit(node.name) and node.name not in record.graph.nodes_by_name):
            needed += node.reads
        else:
            steps.append(replace(step, node=replace(node, inputs=inputs)))
    outputs = [Declared(name, None, None) for name in dict.fromkeys(results.get(name, name) for name in needed)]
    graph = replace(record.graph, nodes=[step.node for step in steps], declared_outputs=outputs, model=None)
    # `capture` may have kept a result only under the caller's name for it.
    kept = {inner: record.value(name) for name, inner in results.items() if record.has(name) and not record.has(inner)}
    return replace(record, graph=graph, steps=steps).with_values(kept)


def visits(record: RunRecord, nodes: list[Node]) -> list[list[list[Node]]]:
    """Split flattened nodes by branch or loop body, and then by each time that it ran. No fusion spans two of those."""
    entered = {step.node.name for step in record.steps if step.node.exit}
    bodies: dict[str, dict[str, list[Node]]] = {}
    for node in nodes:
        ends = (found.end() for found in _BODY.finditer(node.name) if node.name[: found.start()] in entered)
        path = node.name[: max(ends, default=0)]
        bodies.setdefault(in_first_iteration(f"{path}/"), {}).setdefault(path, []).append(node)
    return [list(body.values()) for body in bodies.values()]
