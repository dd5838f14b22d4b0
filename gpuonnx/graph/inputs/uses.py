"""Finds the nodes that an input reaches, which say what it is for."""

from collections.abc import Iterator
from dataclasses import replace

from gpuonnx.graph.inputs import indices
from gpuonnx.graph.inputs.indices import Use
from gpuonnx.graph.node import BaseGraph, Node

KEEP_SHAPE = frozenset({"Cast", "Identity", "Mul", "Div", "Add", "Sub", "Relu"})
KEEP_VALUES = frozenset(
    {"Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"}
    | {"Gather", "Transpose", "Unsqueeze"}
)


def find_uses(graph: BaseGraph, name: str, through: frozenset[str]) -> Iterator[Use]:
    """Each node and input position that the tensor reaches, also by way of the `through` operators."""
    pending, seen = [name], {name}
    while pending:
        name = pending.pop()
        for node in graph.consumers.get(name, ()):
            for body in node.bodies.values():
                yield from _uses_in_body(node, body, name, through)
            yield from ((node, at) for at, read in enumerate(node.inputs) if read == name)
            if node.operator in through and (node.inputs[0] == name or node.operator == "Concat"):
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def _uses_in_body(node: Node, body: BaseGraph, name: str, through: frozenset[str]) -> Iterator[Use]:
    """The body's uses of an outer tensor, with each node's inputs renamed to those of the enclosing graph."""
    arguments = zip((declared.name for declared in body.inputs), node.inputs if node.function else (), strict=False)
    outer = {**dict(zip(node.capture_labels, node.captures, strict=True)), **dict(arguments), **body.hoisted}
    for label in (label for label in outer if outer[label] == name):
        for inner, at in find_uses(body, label, through):
            yield (
                replace(
                    inner, inputs=tuple(outer.get(indices.stored_source(body, read), read) for read in inner.inputs)
                ),
                at,
            )
