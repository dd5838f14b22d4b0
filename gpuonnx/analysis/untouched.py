"""Faults that hide when they are observed: running node by node removes every fusion."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from gpuonnx.analysis.compare import Tolerance
from gpuonnx.analysis.group_findings import LEVELS, report_group
from gpuonnx.analysis.groups import Group, Runner, Symptom, can_cross, owned_steps, smallest
from gpuonnx.analysis.judge import CULPRITS, Judge, Judgement
from gpuonnx.analysis.measures import relative_error
from gpuonnx.analysis.reference import Reference
from gpuonnx.analysis.rounding_noise import excess
from gpuonnx.errors import UNLOADABLE, ProviderError
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import oldest_equal_opset
from gpuonnx.graph.values import Value
from gpuonnx.runtime.record import Record

_MOST_GROUPS = 16
_MOST_PLAIN_ERROR = 1e-4

Results = dict[str, Value] | Symptom  # the outputs by name, or the failure


class UntouchedCheck:
    """Holds the provider's run of the whole model against a finished node-by-node run."""

    def __init__(
        self,
        record: Record,
        judge: Judge,
        reference: Reference,
        tolerance: Tolerance,
        runner: Runner,
        altered: Collection[str],
    ) -> None:
        """`altered` names the tensors that the user patched or replaced."""
        self._record = record
        self._runner = runner
        self._altered = altered
        self._judgements = {judgement.step.node.name: judgement for judgement in judge.judgements}
        self._culprits = [judgement for judgement in judge.judgements if judgement.verdict in CULPRITS]
        self._by_node = Group(record.graph.nodes, record, reference, tolerance)
        self._on_cpu = replace(self._by_node, record=judge.pure)
        self._is_comparable = not altered and all(j.step.reached and not j.is_adopted for j in judge.judgements)

    def run(self) -> None:
        """Adds findings and notes."""
        record, graph = self._record, self._record.graph
        rest = replace(self._by_node, nodes=self._repeatable_nodes())
        if not can_cross(record, [*(given.name for given in graph.inputs), *graph.outputs]):
            record.notes.append("The untouched model was not run: onnxruntime's Python API cannot pass its types.")
            self._report_groups(rest)
            return
        results, again = self._run_whole(), self._run_whole()  # twice, since a race may lose only sometimes
        self._note_disagreement(results, again)
        whole = self._symptom(results) or self._symptom(again)
        is_refused = bool(whole and whole.failure) and not self._runner.loads_on_cpu()
        if is_refused:  # an opset that is too new must not make every group fail
            opsets = [oldest_equal_opset(node) for node in graph.all_nodes() if not node.domain]
            rest = replace(rest, opsets={"": max(opsets)} if opsets else {})
        is_partial = len(rest.nodes) < sum(node.operator != "Constant" for node in graph.nodes)
        found_any = bool(whole or is_partial or self._altered) and self._report_groups(rest)

        for judgement in self._culprits:
            if not judgement.cpu_rejects and not self._altered:
                judgement.message += f"\n{self._whether_shown(judgement, results)}"
        is_unloadable = bool(whole and is_refused and whole.failure.startswith(UNLOADABLE))
        if whole and is_unloadable:  # that is the file's fault, or onnxruntime's age, and no node's
            record.notes.append(
                "onnxruntime cannot load the untouched model, even on the CPU, so fusions were checked on a copy "
                f"that was rebuilt from its nodes: {whole.failure.removeprefix(UNLOADABLE)}"
            )
        if found_any or self._culprits or is_unloadable:
            return
        if not whole:
            record.notes.append(self._agreement(results))
        elif any(judgement.step.is_pinned for judgement in self._judgements.values()):
            what = f"fails: {whole.failure}" if whole.failure else f"is off by {whole.error:.2g}."
            record.notes.append(f"The untouched model, where on_cpu has no effect, {what}")
        else:
            group = replace(self._by_node, nodes=self._leading_to(whole.tensor))
            clean = next((level for level in self._lower_levels() if not self._symptom(self._run_whole(level))), None)
            report_group(group, whole, self._judgements, clean, cpu_rejects=is_refused, operators=None, is_whole=True)

    def _repeatable_nodes(self) -> list[Node]:
        """The others' results cannot be had again, so groups get them from the record."""
        apart = {
            owner
            for owner, step in owned_steps(self._record)
            if not self._judgements[step.node.name].is_repeatable or any(n in self._altered for n in step.node.outputs)
        }
        return [node for node in self._record.graph.nodes if node not in apart and node.operator != "Constant"]

    def _run_whole(self, optimization: str | None = None) -> Results:
        record, graph = self._record, self._record.graph
        feeds = {given.name: record.tensors[given.name] for given in graph.inputs if given.name in record.tensors}
        try:
            return dict(zip(graph.outputs, self._runner.run_untouched(feeds, optimization), strict=True))
        except ProviderError as error:
            return Symptom(failure=str(error))

    def _symptom(self, results: Results) -> Symptom | None:
        if isinstance(results, Symptom):
            return results
        if not self._is_comparable or self._culprits:
            return None
        return self._by_node.wrong({name: got for name, got in results.items() if not self._is_plain(name, got)})

    def _is_plain(self, name: str, got: Value) -> bool:
        """Whether it is off by no more than the pure CPU run shows rounding to do, which spares the jittered runs."""
        want, pure = self._record.value(name), self._on_cpu.record.value(name)
        if self._by_node.tolerance or getattr(want, "dtype", None) != np.float32:
            return False
        return relative_error(got, want) <= _MOST_PLAIN_ERROR and excess(got, want, [pure]) <= 1

    def _note_disagreement(self, first: Results, second: Results) -> None:
        if isinstance(first, Symptom) or isinstance(second, Symptom):
            how = "one fails" if type(first) is not type(second) else ""
        else:
            gap = max(relative_error(second[name], first[name]) for name in first) if self._is_comparable else 0
            how = f"they differ by up to {gap:.2g}" if gap else ""
        if how:
            self._record.notes.append(f"Two runs of the untouched model on the same inputs disagree: {how}.")

    def _agreement(self, results: Results) -> str:
        subject = f"The untouched model, at optimization {self._runner.optimization!r},"
        if isinstance(results, Symptom) or not self._is_comparable:
            return f"{subject} runs, but its outputs cannot be compared."
        gap = max(relative_error(value, self._record.value(name)) for name, value in results.items())
        return f"{subject} agrees with this run{f' to {gap:.2g}, which is within its bound' if gap else ' exactly'}."

    def _whether_shown(self, judgement: Judgement, results: Results) -> str:
        if isinstance(results, Symptom):
            how = "fails too" if results.failure == judgement.step.failure else "fails, in other words"
            return f"The untouched model {how}: {results.failure}"
        if not self._is_comparable:
            return "The untouched model runs, but its outputs cannot be compared."
        reached = set(judgement.step.node.outputs)
        for step in self._record.steps:
            if not reached.isdisjoint(step.node.reads):
                reached.update(filter(None, step.node.outputs))
        wrong = self._on_cpu.wrong({name: value for name, value in results.items() if name in reached})
        if judgement.verdict == "overflow":  # the pure CPU run overflows as well
            return f"The untouched model {'gives other outputs, and may not show' if wrong else 'shows'} this."
        if wrong:
            return f"The untouched model is wrong too: its output {wrong.tensor!r} is off by {wrong.error:.2g}."
        return "The untouched model does not show this: it runs, and the outputs that this node reaches are right."

    def _report_groups(self, rest: Group) -> bool:
        for found in range(_MOST_GROUPS):
            if not (symptom := rest.symptom(self._runner)):
                return found > 0
            group, symptom = smallest(rest, symptom, self._runner)
            clean = next((level for level in self._lower_levels() if not group.symptom(self._runner, level)), None)
            is_refused = bool(symptom.failure) and not self._runner.loads_on_cpu(group.model())
            operators = self._runner.optimized_operators(group.model())
            report_group(group, symptom, self._judgements, clean, is_refused, operators, is_whole=False)
            rest = replace(rest, nodes=[node for node in rest.nodes if node not in group.nodes])
        self._record.notes.append(f"More groups may fail: the search ended after {_MOST_GROUPS}.")
        return True

    def _lower_levels(self) -> Sequence[str]:
        return LEVELS[: LEVELS.index(self._runner.optimization)][::-1]

    def _leading_to(self, tensor: str) -> Sequence[Node]:
        """The nodes that the tensor depends on; all of them for a failure, which has no tensor."""
        needed, nodes = {tensor}, []
        for node in reversed(self._record.graph.nodes):
            if tensor and not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(filter(None, node.reads))
        return nodes[::-1] or self._record.graph.nodes
