"""Narrows down a fault of the whole model: to the smallest group of nodes, or to the earlier run that set it up."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from gpuonnx.analysis.minimize import minimize
from gpuonnx.analysis.numerics.bounds import unit
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.metrics import distance, is_numeric, relative_error
from gpuonnx.analysis.numerics.recompute import SubgraphCheck
from gpuonnx.analysis.numerics.unspecified import with_recorded_choices
from gpuonnx.errors import Failure, ProviderError
from gpuonnx.graph.extract import embeddable, external_weights, sub_model
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value, describe, is_beyond_numpy, is_float, type_key
from gpuonnx.runtime.provider.abilities import RunsWholeModels
from gpuonnx.runtime.provider.history import PastRun
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord


@dataclass(frozen=True, eq=False)
class Symptom:
    """A failure to run, or else a wrong tensor."""

    failure: Failure | None = None
    tensor: str = ""
    got: Value = None
    error: float = 0.0
    bound_ratio: float = 0.0
    wrong: Array | None = None  # the elements beyond their bound, where that is known
    output_errors: Mapping[str, float] = field(default_factory=dict)  # of the whole model; 0 where it is right


@dataclass(frozen=True, eq=False)
class Group:
    """Nodes of the record's graph. What they read from outside, and what they should give, is in the record."""

    nodes: Sequence[Node]
    record: RunRecord
    reference: Reference
    tolerance: Tolerance
    opsets: Mapping[str, int] = field(default_factory=dict)  # in place of the model's own
    remark: str = ""  # for its finding
    repeats: Sequence[Symptom] = ()  # of the same nodes in later iterations of their loop

    @cached_property
    def outputs(self) -> list[str]:
        graph, members = self.record.graph, set(self.nodes)
        made = (name for node in self.nodes for name in node.outputs if name)
        return [name for name in made if name in graph.outputs or not members.issuperset(graph.consumers.get(name, ()))]

    @cached_property
    def _given(self) -> dict[str, Value]:
        made = {"", *(name for node in self.nodes for name in node.outputs)}
        return {name: self.record.value(name) for node in self.nodes for name in node.reads if name not in made}

    @cached_property
    def feeds(self) -> dict[str, Value]:
        weights = embeddable({name: value for name, value in self._given.items() if self.record.is_constant(name)})
        return {name: value for name, value in self._given.items() if name not in weights}

    def model(self, external: Collection[str] = ()) -> bytes:
        constants, declared = self._given.keys() - self.feeds.keys(), self.record.graph.declared
        built = sub_model(self.nodes, self._given, constants, self.outputs, declared, self.opsets, external)
        return built.SerializeToString()

    def symptom(self, runner: RunsWholeModels, optimization: str | None = None) -> Symptom | None:
        if not self.outputs or not can_pass(self.record, [*self.feeds, *self.outputs]):
            return None
        external = external_weights({name: value for name, value in self._given.items() if name not in self.feeds})
        try:
            results = runner.run_model(self.model(external), self.feeds, optimization or runner.optimization, external)
        except ProviderError as error:
            return Symptom(failure=error.failure)
        return self.wrong(dict(zip(self.outputs, results, strict=True)))

    def wrong(self, results: Mapping[str, Value]) -> Symptom | None:
        """The first result that is further from the recorded one than rounding can explain."""
        for name, got in with_recorded_choices(results, self.record).items():
            want = self.record.value(name)
            error = relative_error(got, want)
            is_close = error <= (unit(want.dtype) if is_float(want) else 0)
            if is_close and not (self.tolerance and is_float(want) and describe(got) == describe(want)):
                continue  # the common case, which needs no perturbed runs
            if (ratio := self._check.bound_ratio(name, got)) > 1:
                return Symptom(None, name, got, error, ratio, self._beyond_bound(name, got))
        return None

    def _beyond_bound(self, name: str, got: Value) -> Array | None:
        want = self.record.value(name)
        if not is_numeric(want) or describe(got) != describe(want):
            return None
        if not is_float(want):
            return np.asarray(got != want)
        wrong = np.asarray(distance(got, want) > self._check.bound(name))
        return wrong if wrong.any() else None

    @cached_property
    def _check(self) -> SubgraphCheck:
        members = set(self.nodes)
        steps = [step for owner, step in owned_steps(self.record) if owner in members]
        return SubgraphCheck(replace(self.record, steps=steps), self.outputs, self.reference, self.tolerance)


def can_pass(record: RunRecord, names: Sequence[str]) -> bool:
    """Whether onnxruntime's Python API can take and give these tensors."""
    return not any(is_beyond_numpy(type_key(record.tensors.get(name))) for name in names)


def owned_steps(record: RunRecord) -> Iterator[tuple[Node, NodeRecord]]:
    """Each step, with the node of the main graph that it is, or runs within."""
    inner: list[NodeRecord] = []
    for step in record.steps:
        inner.append(step)
        if owner := record.graph.nodes_by_name.get(step.node.name):  # a node's own step follows its body's
            yield from ((owner, each) for each in inner)
            inner = []


def smallest(group: Group, symptom: Symptom, runner: RunsWholeModels) -> tuple[Group, Symptom]:
    """The fewest of the group's nodes that show the same kind of symptom."""
    found = [(group, symptom)]

    def still_fails(nodes: Sequence[Node]) -> bool:
        shown = (trial := replace(group, nodes=nodes)).symptom(runner)
        if shown and bool(shown.failure) == bool(symptom.failure):
            found.append((trial, shown))
        return found[-1][0] is trial

    minimize(group.nodes, still_fails)
    return found[-1]


@dataclass(frozen=True)
class EarlierRun:
    """A fault that an earlier run left in a reused session, and that a new session does not have."""

    symptom: Symptom
    setup: Sequence[PastRun]  # what a new session must run first to show it; empty if that was not found

    @property
    def explanation(self) -> str:
        if not self.setup:
            return "Which earlier run set it up is unknown: it does not show after those that were kept."
        if len(self.setup) > 1:
            return f"It shows after {len(self.setup)} earlier runs, from {self.setup[0].label}, but not after just one."
        return f"It was set up by {self.setup[0].label}: a new session that runs that first shows it too."


def find_setup(
    history: Sequence[PastRun],
    feeds: Mapping[str, Value],
    symptom_after: Callable[[Sequence[Mapping[str, Value]]], Symptom | None],
) -> EarlierRun | None:
    """Try each earlier run alone, the latest first; then the feeds that showed the fault; then all in order.

    `symptom_after` runs the given feeds in a new session, and then those that showed the fault.
    """
    others = [past for past in history if not past.has(feeds)]
    alone = [[past] for past in (*reversed(others), PastRun("a run on these same inputs", feeds))]
    for setup in [*alone, *([others] if len(others) > 1 else [])]:
        if symptom := symptom_after([past.feeds for past in setup]):
            return EarlierRun(symptom, setup)
    return None
