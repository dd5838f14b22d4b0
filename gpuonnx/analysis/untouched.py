"""Faults that hide when they are observed: running node by node removes every fusion."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from gpuonnx.analysis.groups import Group, Runner, Symptom, owned_steps, smallest
from gpuonnx.analysis.judge import CULPRITS, Judge, Judgement
from gpuonnx.analysis.measures import distance, is_numeric, relative_error
from gpuonnx.analysis.reference import Reference
from gpuonnx.analysis.wording import number
from gpuonnx.errors import ProviderError
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, describe
from gpuonnx.runtime.record import Record
from gpuonnx.text import count, listing, shape_text

LEVELS = ("none", "basic", "extended", "all")
_MOST_GROUPS = 16

Results = dict[str, Value] | Symptom  # the outputs by name, or the failure


class UntouchedCheck:
    """Holds the provider's run of the whole model against a finished node-by-node run."""

    def __init__(self, record: Record, judge: Judge, reference: Reference, runner: Runner) -> None:
        self._record = record
        self._on_cpu = Group(record.graph.nodes, judge.pure, reference)
        self._reference = reference
        self._runner = runner
        self._judgements = {judgement.step.node.name: judgement for judgement in judge.judgements}
        self._culprits = [judgement for judgement in judge.judgements if judgement.verdict in CULPRITS]
        self._is_comparable = all(done.step.reached and not done.is_adopted for done in judge.judgements)

    def run(self, altered: Collection[str]) -> None:
        """Adds findings and notes. `altered` names the tensors that the user patched or replaced."""
        record = self._record
        # Their results cannot be had again, so the groups get them from the record.
        apart = {
            owner
            for owner, step in owned_steps(record)
            if not self._judgements[step.node.name].is_repeatable or any(name in altered for name in step.node.outputs)
        }
        nodes = [node for node in record.graph.nodes if node not in apart and node.operator != "Constant"]
        group = Group(nodes, record, self._reference)
        self._is_comparable &= not altered
        # Twice, since a race may lose only sometimes.
        results = [self._run_whole(), self._run_whole()]
        self._note_disagreement(*results)
        whole = self._symptom(results[0]) or self._symptom(results[1])
        symptom = group.symptom(self._runner) if whole or apart or altered else None
        found_any = self._report_groups(group, symptom)
        for judgement in self._culprits:
            if not judgement.cpu_rejects and not altered:
                judgement.message += f"\n{self._whether_shown(judgement, whole)}"
        if whole and not (found_any or self._culprits):
            self._report(Group(record.graph.nodes, record, self._reference), whole, is_whole=True)
        elif not whole and not self._culprits:
            agrees = "agrees with this run" if self._is_comparable else "runs, but its outputs cannot be compared"
            record.notes.append(f"The untouched model, at optimization {self._runner.optimization!r}, {agrees}.")

    def _run_whole(self, optimization: str | None = None) -> Results:
        record, graph = self._record, self._record.graph
        feeds = {given.name: record.tensors[given.name] for given in graph.inputs if given.name in record.tensors}
        try:
            return dict(zip(graph.outputs, self._runner.run_untouched(feeds, optimization), strict=True))
        except ProviderError as error:
            return Symptom(failure=str(error))

    def _symptom(self, results: Results) -> Symptom | None:
        """How a run of the untouched model differs from the pure CPU run."""
        if isinstance(results, Symptom):
            return results
        return self._on_cpu.wrong(results) if self._is_comparable else None

    def _note_disagreement(self, first: Results, second: Results) -> None:
        if isinstance(first, Symptom) or isinstance(second, Symptom):
            how = "one fails" if type(first) is not type(second) else ""
        else:
            gap = max(relative_error(second[name], first[name]) for name in first) if self._is_comparable else 0
            how = f"they differ by up to {gap:.2g}" if gap else ""
        if how:
            self._record.notes.append(f"Two runs of the untouched model on the same inputs disagree: {how}.")

    def _whether_shown(self, judgement: Judgement, whole: Symptom | None) -> str:
        if whole and whole.failure:
            return f"The untouched model fails too: {whole.failure}"
        if not self._is_comparable:
            return "The untouched model runs, but its outputs cannot be compared."
        if judgement.verdict == "overflow":  # the pure CPU run overflows as well
            return f"The untouched model {'gives other outputs, and may not show' if whole else 'shows'} this."
        if whole:
            return f"The untouched model is wrong too: its output {whole.tensor!r} is off by {whole.error:.2g}."
        return "The untouched model does not show this: it runs, and its outputs are right."

    def _report_groups(self, group: Group, symptom: Symptom | None) -> bool:
        found = 0
        while symptom and found < _MOST_GROUPS:
            faulty, symptom = smallest(group, symptom, self._runner)
            self._report(faulty, symptom, is_whole=False)
            found += 1
            group = group.subgroup([node for node in group.nodes if node not in faulty.nodes])
            symptom = group.symptom(self._runner)
        if symptom:
            self._record.notes.append(f"More groups fail: the search ended after {_MOST_GROUPS}.")
        return found > 0

    def _report(self, group: Group, symptom: Symptom, is_whole: bool) -> None:
        data = [node for node in group.nodes if self._is_data(node)] or list(group.nodes)
        names = [node.name for node in data]
        judgement = self._judgements[names[-1]]
        what = f"fails: {symptom.failure}" if symptom.failure else f"is wrong: {self._difference(symptom)}"
        if is_whole:
            lines = [f"The untouched model {what}", "No node is at fault alone, and no smaller group shows it."]
        else:
            subject = f"The group of {count(len(names), 'node')} {listing(names, most=12)}"
            lines = [f"{subject} is right node by node, but run as one model it {what}"]
        lines += [*([] if is_whole else self._fusion(group)), self._clean_level(group, is_whole)]
        judgement.verdict = "error" if symptom.failure else "mismatch"
        judgement.message, judgement.group = "\n".join(lines), tuple(names)
        if not symptom.failure:
            judgement.together = {symptom.tensor: symptom.got}
            judgement.own_error, judgement.bound_ratio = symptom.error, symptom.error / (symptom.allowed or math.nan)
        for name in names[:-1]:
            self._judgements[name].reason = f"right alone, but in the group that fails at {names[-1]!r}"

    def _is_data(self, node: Node) -> bool:
        return bool(node.bodies) or self._judgements[node.name].step.placement != "host"

    def _difference(self, symptom: Symptom) -> str:
        got: Value = symptom.got
        want = self._record.value(symptom.tensor)
        if not is_numeric(got) or describe(got) != describe(want):
            return f"{symptom.tensor!r} is {describe(got)}, where node by node it is {describe(want)}."
        at = tuple(int(i) for i in np.unravel_index(distance(got, want).argmax(), got.shape))
        return (
            f"{symptom.tensor!r}, {describe(got)}, is off by {symptom.error:.2g}, and rounding explains "
            f"{symptom.allowed:.2g}.\nWorst at {shape_text(at)}: {number(got[at])}, not {number(want[at])}."
        )

    def _fusion(self, group: Group) -> Sequence[str]:
        operators = self._runner.optimized_operators(group.model)
        if operators is None:
            return ["What onnxruntime makes of these nodes cannot be read."]
        made = ", ".join(name if n == 1 else f"{n} × {name}" for name, n in Counter(operators).items())
        return [f"onnxruntime makes them into: {made or 'a constant'}."]

    def _clean_level(self, group: Group, is_whole: bool) -> str:
        for level in reversed(LEVELS[: LEVELS.index(self._runner.optimization)]):
            if not (self._symptom(self._run_whole(level)) if is_whole else group.symptom(self._runner, level)):
                return f"The highest optimization level that is clean is {level!r}."
        return "No optimization level is clean."
