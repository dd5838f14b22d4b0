"""Runs groups of a model's nodes together, optimized, and finds the smallest that goes wrong."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from gpuonnx.analysis import operator_classes as classes
from gpuonnx.analysis.bounds import unit
from gpuonnx.analysis.measures import mask_values, relative_error, typical_size, widened
from gpuonnx.analysis.reference import Reference
from gpuonnx.analysis.replay import replay
from gpuonnx.errors import ProviderError
from gpuonnx.graph.extract import sub_model
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, is_float
from gpuonnx.runtime.record import Record, Step

_NOISE_SEEDS = 2
_MARGIN = 4


class Runner(Protocol):
    """A provider that runs whole models. Its methods raise ProviderError where a model fails."""

    @property
    def optimization(self) -> str: ...

    def run_untouched(self, feeds: Mapping[str, Value], optimization: str | None = None) -> list[Value]: ...

    def run_model(self, model: bytes, feeds: Mapping[str, Value], optimization: str) -> list[Value]: ...

    def optimized_operators(self, model: bytes) -> list[str] | None: ...


@dataclass(frozen=True, eq=False)
class Symptom:
    """A failure to run, or else a wrong tensor."""

    failure: str = ""
    tensor: str = ""
    got: Value = None
    error: float = 0.0
    allowed: float = 0.0


class Group:
    """Nodes of the main graph. What they read from outside is taken from the node-by-node run."""

    def __init__(self, nodes: Sequence[Node], record: Record, reference: Reference) -> None:
        self.nodes = nodes
        self._record = record
        self._reference = reference
        graph, members = record.graph, set(nodes)
        made = [name for node in nodes for name in node.outputs if name]
        self.outputs = [
            name for name in made if name in graph.outputs or not members.issuperset(graph.consumers.get(name, ()))
        ]
        self._given = dict.fromkeys(name for node in nodes for name in node.reads if name).keys() - set(made)

    def subgroup(self, nodes: Sequence[Node]) -> "Group":
        return Group(nodes, self._record, self._reference)

    @cached_property
    def feeds(self) -> dict[str, Value]:
        return {name: self._record.value(name) for name in sorted(self._given) if not self._record.is_constant(name)}

    @cached_property
    def model(self) -> bytes:
        given = {name: self._record.value(name) for name in sorted(self._given)}
        constants, declared = given.keys() - self.feeds.keys(), self._record.graph.declared
        return sub_model(self.nodes, given, constants, self.outputs, declared).SerializeToString()

    def symptom(self, runner: Runner, optimization: str | None = None) -> Symptom | None:
        if not self.outputs:
            return None
        try:
            results = runner.run_model(self.model, self.feeds, optimization or runner.optimization)
        except ProviderError as error:
            return Symptom(failure=str(error))
        return self.wrong(dict(zip(self.outputs, results, strict=True)))

    def wrong(self, results: Mapping[str, Value]) -> Symptom | None:
        """The first result that is further from the recorded one than rounding can explain."""
        for name, got in results.items():
            want = self._record.value(name)
            error = relative_error(got, want)
            floor = unit(want.dtype) if is_float(want) else 0.0
            if error > floor and error > (allowed := floor + _MARGIN * self._noise.get(name, 0.0)):
                return Symptom(tensor=name, got=got, error=error, allowed=allowed)
        return None

    @cached_property
    def _noise(self) -> dict[str, float]:
        """How far each output moves on the CPU when every node rounds differently.

        A healthy model may amplify that a great deal, as when it tips a quantizer. Each draw is also run
        negated, so that a value near a tie is tipped in one of the two.
        """
        steps = list(self._steps())
        part = replace(self._record, steps=steps)
        rounding = [step.node for step in steps if step.placement != "host" and not classes.is_exact(step.node)]
        moved = dict.fromkeys(self.outputs, 0.0)
        for seed in range(_NOISE_SEEDS):
            for sign in (1, -1):
                random = np.random.default_rng(seed)
                edits = {name: partial(_jittered, node, random, sign) for node in rounding for name in node.outputs}
                changed = replay(part, self._reference.execute, edits)
                for name in moved.keys() & changed.keys():
                    error = relative_error(changed[name], part.value(name))
                    moved[name] = max(moved[name], error if np.isfinite(error) else 0.0)
        return moved

    def _steps(self) -> Iterator[Step]:
        names = {node.name for node in self.nodes}
        return (step for owner, step in owned_steps(self._record) if owner.name in names)


def owned_steps(record: Record) -> Iterator[tuple[Node, Step]]:
    """Each step, with the node of the main graph that it is, or runs within."""
    inner: list[Step] = []
    for step in record.steps:
        inner.append(step)
        if owner := record.graph.nodes_by_name.get(step.node.name):  # a node's own step follows its body's
            yield from ((owner, each) for each in inner)
            inner = []


def _jittered(node: Node, random: np.random.Generator, sign: int, value: Value) -> Value:
    if not is_float(value):
        return value
    exact = widened(value)
    is_pointwise = node.operator in classes.ROUNDED or node.operator in classes.SMOOTH or node.operator == "Softmax"
    size = np.abs(exact) + (0 if is_pointwise else typical_size(exact))
    moved = (exact + sign * random.uniform(-0.5, 0.5, exact.shape) * unit(value.dtype) * size).astype(value.dtype)
    return np.where(np.isfinite(moved) & ~mask_values(exact), moved, value)


def smallest(group: Group, symptom: Symptom, runner: Runner) -> tuple[Group, Symptom]:
    """Drop ever smaller runs of nodes, for as long as the same kind of symptom stays."""
    length = len(group.nodes)
    while length > 1:
        length = (min(length, len(group.nodes)) + 1) // 2
        # From the end, where dropping a run leaves the earlier positions as they are.
        for start in reversed(range(0, len(group.nodes), length)):
            trial = group.subgroup([*group.nodes[:start], *group.nodes[start + length :]])
            found = trial.symptom(runner)
            if found and bool(found.failure) == bool(symptom.failure):
                group, symptom = trial, found
    return group, symptom
