"""The branches of If nodes that a diff never ran, and inputs that would run them."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gpuonnx.analysis.numerics.metrics import is_numeric
from gpuonnx.analysis.numerics.replay import by_output
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import SHAPE_OPS
from gpuonnx.graph.values import Array, Value, is_float
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord

_MAX_SETTING = 16  # elements of an input that may be a switch, and of a constant that it may be compared with
_MAX_COMPUTED_NODES, _MIN_TRIALS = 2000, 4
_FACTORS = (-1, *(4.0**power for size in range(1, 6) for power in (size, -size)))  # the mildest first


@dataclass(frozen=True)
class Branch:
    node: str  # the If, without the iterations of the loops around it
    is_then: bool

    def __str__(self) -> str:
        return f"the {'then' if self.is_then else 'else'}_branch of {self.node!r}"


def _visits(record: RunRecord) -> Iterator[tuple[Node, Branch, Branch]]:
    """Each visit to an If, with the branch that it took and the other."""
    for node in (step.node for step in record.steps):
        if node.operator == "If" and node.exit and len(node.exit.decisions) == 1:
            name, is_true = re.sub(r"/iteration \d+/", "/", node.name), bool(np.all(node.exit.decisions[0]))
            yield node, Branch(name, is_true), Branch(name, not is_true)


def unvisited(records: Iterable[RunRecord]) -> list[Branch]:
    visits = [visit for record in records for visit in _visits(record)]
    taken = {branch for _, branch, _ in visits}
    return list(dict.fromkeys(other for _, _, other in visits if other not in taken))


def branch_input(record: RunRecord, branch: Branch, reference: Reference) -> tuple[str, Array] | None:
    """An input's name and a new value for it, with which the If takes this branch. None if none is found."""
    condition = next((node.inputs[-1] for node, _, other in _visits(record) if other == branch), None)
    if condition is None:
        return None
    nodes = [step.node for step in record.leading_to([condition])]
    trials = max(_MAX_COMPUTED_NODES // max(len(nodes), 1), _MIN_TRIALS)
    for name, value in itertools.islice(_candidates(record, nodes, condition, reference), trials):
        with suppress(InvalidNode, Unsupported):
            if bool(np.all(_computed(condition, nodes, {name: value}, record, reference))) == branch.is_then:
                return name, value
    return None


def _candidates(
    record: RunRecord, nodes: Sequence[Node], condition: str, reference: Reference
) -> Iterator[tuple[str, Array]]:
    """The constants that the condition is computed from, their neighbours, and a few plain values."""
    read = {condition: None}  # by value, and not only for its shape; the nearest to the condition first
    for node in reversed(nodes):
        if node.operator not in SHAPE_OPS and not read.keys().isdisjoint(node.outputs):
            read |= dict.fromkeys(filter(None, node.reads))
    weights = record.graph.weights
    constants = {node.outputs[0]: reference.execute(node, [])[0] for node in nodes if node.operator == "Constant"}
    small = (name for name in read if name in weights and math.prod(weights.shape(name)) <= _MAX_SETTING)
    constants |= {name: weights[name] for name in small}
    settings = (constants[name] for name in read if _is_setting(constants.get(name)))
    numbers = [x for value in settings for x in value.ravel().tolist() if math.isfinite(x)]
    numbers = list(dict.fromkeys([*(number + step for number in numbers for step in (0, 1, -1)), 0, 1, -1]))
    inputs = {given.name: record.value(given.name) for given in record.graph.required_inputs if given.name in read}
    for name, old in sorted(inputs.items(), key=lambda each: each[1].size):
        if is_numeric(old):
            # Try scaling the data before replacing it with a constant.
            varied = [old * factor for factor in _FACTORS] if is_float(old) and not _is_setting(old) else []
            values = itertools.chain(varied, (np.full(old.shape, number) for number in numbers))
            yield from ((name, np.asarray(value).astype(old.dtype)) for value in values)


def _is_setting(value: Value) -> bool:
    return is_numeric(value) and value.size <= _MAX_SETTING


def _computed(
    name: str, nodes: Sequence[Node], feeds: Mapping[str, Array], record: RunRecord, reference: Reference
) -> Value:
    """Recompute the tensor with these feeds in place of the recorded ones."""
    values: dict[str, Value] = dict(feeds)
    for node in nodes:
        if not (values.keys().isdisjoint(node.reads) and all(map(record.has, node.outputs))):
            if not all(read in values or record.has(read) for read in node.reads):
                raise Unsupported(f"{node.name!r} was never reached")
            inputs = [values[read] if read in values else record.value(read) for read in node.reads]
            values |= by_output(node, reference.execute(node, inputs))
    return values[name] if name in values else record.value(name)
