"""Searches a model for groups that fail: in its main graph, and in the branches, loop bodies and functions that ran."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.fusion.bisect import Group, Symptom, owned_steps, smallest
from gpuonnx.analysis.fusion.bodies import flattened, visits
from gpuonnx.errors import Failure
from gpuonnx.graph.graph import in_first_iteration
from gpuonnx.graph.node import Node
from gpuonnx.runtime.provider.abilities import RunsWholeModels
from gpuonnx.runtime.record import NodeRecord, RunRecord

_MAX_VISITS = 32  # of one body, since each costs a session

Found = Iterator[tuple[Group, Symptom]]


def is_repeatable(step: NodeRecord, judgements: Mapping[str, NodeVerdict]) -> bool:
    """Whether the step should give its recorded results again."""
    return not (step.patched or step.originals) and judgements[step.node.name].is_repeatable


@dataclass
class GroupSearch:
    rest: Group  # the repeatable nodes of the main graph
    runner: RunsWholeModels
    judgements: Mapping[str, NodeVerdict]
    is_refused: Callable[[Group, Failure | None], bool]  # whether the CPU provider fails on it too

    def __iter__(self) -> Found:
        """Each smallest failing group. Report one before asking for the next, which then leaves its nodes out."""
        rest = self.rest
        while symptom := rest.symptom(self.runner):
            group, symptom = smallest(rest, symptom, self.runner)
            yield from self._innermost(group, symptom)
            rest = replace(rest, nodes=[node for node in rest.nodes if node not in group.nodes])
        for node in self.rest.record.graph.nodes:
            if node in self._bodies and node not in self.rest.nodes and self._may_hide_group(node):
                yield from self._within([node])

    def _innermost(self, group: Group, symptom: Symptom) -> Found:
        """The groups in its bodies; and the group itself, unless one of those fails in the same way."""
        if self._bodies.keys().isdisjoint(group.nodes) or self.is_refused(group, symptom.failure):
            yield group, symptom
            return
        bodies, is_explained = self._visits(group.nodes), False
        for inner, shown in self._within(group.nodes):
            is_explained |= (shown.failure and shown.failure.cause) == (symptom.failure and symptom.failure.cause)
            yield inner, shown
        if not is_explained:
            remark = "No group inside it was found that shows this without the control flow around it."
            if any(len(body) > _MAX_VISITS for body in bodies):
                remark += f" Only {_MAX_VISITS} iterations of a loop were tried."
            yield replace(group, remark=remark), symptom

    def _may_hide_group(self, node: Node) -> bool:
        """Whether a node that was left out for a step in its body differs from the run, when run as one model."""
        steps, record = self._bodies[node], self.rest.record
        if any(step.failed or not step.reached for step in steps):
            return True
        return all(map(record.has, node.outputs)) and bool(replace(self.rest, nodes=[node]).symptom(self.runner))

    def _within(self, nodes: Collection[Node]) -> Found:
        for body in self._visits(nodes):
            tried = [body[round(at)] for at in np.linspace(0, len(body) - 1, min(len(body), _MAX_VISITS))]
            for at, steps in enumerate(tried):
                while symptom := (visit := self._unreported(steps)).symptom(self.runner):
                    group, symptom = smallest(visit, symptom, self.runner)
                    if self.is_refused(group, symptom.failure):  # cutting the nodes out made them invalid
                        break
                    if len(body) > 1 and not symptom.failure:  # a failure ends the run
                        group = self._with_repeats(group, tried[at + 1 :], len(tried), len(body))
                    yield group, symptom
                    self._reported.update(in_first_iteration(node.name) for node in group.nodes)

    def _with_repeats(self, group: Group, later: Sequence[Sequence[Node]], tried: int, total: int) -> Group:
        """Run the same nodes in later iterations, so that one finding has the impact of them all."""
        names = {in_first_iteration(node.name) for node in group.nodes}
        same = ([node for node in steps if in_first_iteration(node.name) in names] for steps in later)
        symptoms = (replace(group, nodes=nodes).symptom(self.runner) for nodes in same if len(nodes) == len(names))
        repeats = [symptom for symptom in symptoms if symptom and not symptom.failure]
        scope = "" if tried == total else f" that were tried, of {total:,}. Its impact counts only those"
        remark = f"It is wrong in {len(repeats) + 1} of the {tried} iterations{scope}."
        return replace(group, remark=remark, repeats=repeats)

    def _unreported(self, nodes: Sequence[Node]) -> Group:
        left = [node for node in nodes if in_first_iteration(node.name) not in self._reported]
        return replace(self.rest, nodes=left, record=self._flat)

    def _visits(self, nodes: Collection[Node]) -> list[list[list[Node]]]:
        """The repeatable steps of these nodes. Those of the main graph count only beside a function's."""
        record = self.rest.record
        steps = (step for owner, step in owned_steps(record) if owner in nodes)
        names = {step.node.name for step in steps if is_repeatable(step, self.judgements)}
        inner = [node for node in self._flat.graph.nodes if node.name in names and node.operator != "Constant"]
        main = record.graph.nodes_by_name
        return [body for body in visits(record, inner) if any(node.name not in main for node in body[0])]

    @cached_property
    def _bodies(self) -> dict[Node, list[NodeRecord]]:
        """The steps that ran within each node of the main graph whose body was entered."""
        found: dict[Node, list[NodeRecord]] = {}
        for owner, step in owned_steps(self.rest.record):
            if step.node.name != owner.name:
                found.setdefault(owner, []).append(step)
        return found

    @cached_property
    def _flat(self) -> RunRecord:
        return flattened(self.rest.record)

    @cached_property
    def _reported(self) -> set[str]:
        return {in_first_iteration(name) for done in self.judgements.values() for name in done.group}
