"""Sequence operators, in which onnx.reference misplaces some positions."""

import itertools

from gpuonnx.graph.attributes.sequences import checked_position, split_sizes
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array


def _insert(node: Node, items: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    at = checked_position(position, len(items), len(items))
    return [*items[:at], x, *items[at:]]


def _erase(node: Node, items: list[Array], position: Array | None = None) -> list[Array]:
    at = checked_position(position, len(items), len(items) - 1)
    return [*items[:at], *items[at + 1 :]]


def _split(node: Node, x: Array, split: Array | None = None, *, axis: int, keepdims: int) -> list[Array]:
    ends = itertools.pairwise(itertools.accumulate(split_sizes(split, x.shape[axis]), initial=0))
    parts = [x.take(range(start, end), axis) for start, end in ends]
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


CORRECTIONS = {
    "SequenceAt": lambda node, items, position: items[checked_position(position, len(items), len(items) - 1)],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SplitToSequence": _split,
}
