"""Faults that hide when they are observed: running node by node removes every fusion."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gpuonnx.analysis.diff.impact import FAIR_SHARE, outputs_reached
from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.fusion.bisect import Group, Symptom, can_cross, owned_steps, smallest
from gpuonnx.analysis.fusion.earlier_run import EarlierRun, find_setup
from gpuonnx.analysis.fusion.findings import report_earlier_run, report_group, report_intermittent
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.metrics import relative_error
from gpuonnx.analysis.numerics.output_error import FAR, error_of
from gpuonnx.analysis.numerics.perturbation import excess
from gpuonnx.errors import Cause, Failure, ProviderError
from gpuonnx.graph.graph import leading_to
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import oldest_equal_opset
from gpuonnx.graph.values import Value, same
from gpuonnx.runtime.provider.abilities import OPTIMIZATION_LEVELS, RunsWholeModels
from gpuonnx.runtime.provider.history import PastRun
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord

_MAX_GROUPS = 16
_MAX_PLAIN_ERROR, _MAX_PLAIN_LOWERED_ERROR = 1e-4, 1e-2

Results = dict[str, Value] | Symptom  # the outputs by name, or the failure


class WholeModelCheck:
    """Holds the provider's run of the whole model against a finished node-by-node run."""

    def __init__(
        self,
        record: RunRecord,
        judge: Judge,
        reference: Reference,
        tolerance: Tolerance,
        runner: RunsWholeModels,
        is_altered: bool,
        probe: Callable[[], None],
    ) -> None:
        """`is_altered` if the user patched or replaced a tensor. `probe` completes `record.probed`."""
        self._judge, self._probe = judge, probe
        self._feeds = record.feeds
        self._record = record
        self._runner = runner
        self._is_altered = is_altered
        self._judgements = {judgement.step.node.name: judgement for judgement in judge.judgements}
        self._culprits = [judgement for judgement in judge.judgements if judgement.verdict in CULPRITS]
        self._is_explained = False  # whether the whole model has its finding, though a new session is clean
        self._by_node = Group(record.graph.nodes, record, reference, tolerance)
        self._on_cpu = replace(self._by_node, record=judge.cpu_run)
        self._is_comparable = not is_altered and all(j.step.reached and not j.is_adopted for j in judge.judgements)

    def run(self) -> Mapping[str, Value]:
        """Adds findings and notes. Returns the whole model's outputs, if they stand for this run's."""
        record, graph = self._record, self._record.graph
        rest = replace(self._by_node, nodes=self._repeatable_nodes())
        if not can_cross(record, [*(given.name for given in graph.inputs), *graph.outputs]):
            record.notes.append("The whole model was not run: onnxruntime's Python API cannot pass its types.")
            self._report_groups(rest)
            return {}
        history, incidents = list(self._runner.history.runs), len(self._runner.incidents)
        results, again = self._run_whole(), self._run_whole()  # twice, since a race may lose only sometimes
        self._note_disagreement(results, again)
        if not (kept := self._deviation(results)) and (kept := self._deviation(again)):
            results = again
        shipped, has_failed = results, len(self._runner.incidents) > incidents
        if (kept or has_failed) and self._report_kept_session(kept, again, history):
            results, self._is_explained = self._run_whole(self._runner.optimization), True
        # A culprit may well be why the whole model is off.
        whole = None if self._is_explained or (self._culprits and not isinstance(results, Symptom)) else kept
        self._explain(whole, results, rest)
        is_pinned = any(step.is_pinned for step in record.steps)
        return {} if isinstance(shipped, Symptom) or is_pinned or not self._is_comparable else shipped

    def _report_kept_session(self, kept: Symptom | None, again: Results, history: Sequence[PastRun]) -> bool:
        """Report a fault that a new session lacks. `kept` is None for a failure that a new process did not repeat."""
        if kept and self._deviation(self._run_whole(self._runner.optimization)):
            return False

        def symptom_after(earlier: Sequence[Mapping[str, Value]]) -> Symptom | None:
            return self._deviation(self._results(lambda: self._runner.run_after(earlier, self._feeds)))

        found = find_setup(history, self._feeds, symptom_after)
        if kept and not found and history and self._deviation(again):
            found = EarlierRun(kept, ())
        if found:
            report_earlier_run(self._leading_to(found.symptom.tensor), found, self._judgements)
        elif kept and not self._culprits:
            report_intermittent(self._leading_to(kept.tensor), kept, self._judgements)
        return bool(found or (kept and not self._culprits))

    def _explain(self, whole: Symptom | None, results: Results, rest: Group) -> None:
        record, graph = self._record, self._record.graph
        is_refused = bool(whole and whole.failure and self._runner.cpu_rejection())
        if is_refused:  # an opset that is too new must not make every group fail
            opsets = [oldest_equal_opset(node) for node in graph.all_nodes() if not node.domain]
            rest = replace(rest, opsets={"": max(opsets)} if opsets else {})
        is_partial = len(rest.nodes) < sum(node.operator != "Constant" for node in graph.nodes)
        found_any = bool(whole or is_partial or self._is_altered) and self._report_groups(rest)
        self._judge.add_impacts()

        for judgement in self._culprits:
            if not judgement.cpu_rejects and not self._is_altered:
                judgement.message += f"\n{self._whether_shown(judgement, results)}"
        is_unloadable = bool(whole and whole.failure and is_refused and whole.failure.while_loading)
        if whole and whole.failure and is_unloadable:  # that is the file's fault, or onnxruntime's age, and no node's
            record.notes.append(
                "onnxruntime cannot load the whole model, even on the CPU, so fusions were checked on a copy "
                f"that was rebuilt from its nodes: {whole.failure.detail}"
            )
        if found_any or self._culprits or is_unloadable or self._is_explained:
            return
        if not whole:
            record.notes += [] if self._is_altered else [self._agreement(results)]
        elif any(judgement.step.is_pinned for judgement in self._judgements.values()):
            what = f"fails: {whole.failure}" if whole.failure else f"is off by {whole.error:.2g}."
            record.notes.append(f"The whole model, where on_cpu has no effect, {what}")
        else:
            group = self._leading_to(whole.tensor)
            clean = next((level for level in self._lower_levels() if not self._deviation(self._run_whole(level))), None)
            report_group(group, whole, self._judgements, clean, cpu_rejects=is_refused, operators=None, is_whole=True)

    def _repeatable_nodes(self) -> list[Node]:
        """The others' results cannot be had again, so groups get them from the record."""
        grouped = {name for done in self._culprits for name in done.group}
        apart = {
            owner
            for owner, step in owned_steps(self._record)
            if step.patched
            or step.originals
            or owner.name in grouped
            or not self._judgements[step.node.name].is_repeatable
        }
        return [node for node in self._record.graph.nodes if node not in apart and node.operator != "Constant"]

    def _run_whole(self, optimization: str | None = None) -> Results:
        return self._results(lambda: self._runner.run_original(self._feeds, optimization))

    def _results(self, run: Callable[[], Sequence[Value]]) -> Results:
        try:
            return dict(zip(self._record.graph.outputs, run(), strict=True))
        except ProviderError as error:
            return Symptom(failure=error.failure)

    def _deviation(self, results: Results) -> Symptom | None:
        if isinstance(results, Symptom):
            return results
        if not self._is_comparable:
            return None
        doubtful = {name: got for name, got in results.items() if not self._is_plain(name, got)}
        if doubtful:
            self._probe()
        # Fused, nodes may keep a precision that they lose alone. To agree with the CPU is no fault.
        symptoms = (self._by_node.wrong({name: got}) for name, got in doubtful.items())
        return next((found for found in symptoms if found and self._on_cpu.wrong({found.tensor: found.got})), None)

    def _is_plain(self, name: str, got: Value) -> bool:
        """Whether it is as close as the reference run is, so that no perturbed runs are needed."""
        want, cpu_run = self._record.value(name), self._on_cpu.record.value(name)
        if same(got, want):
            return True
        if self._by_node.tolerance or getattr(want, "dtype", None) != np.float32:
            return False
        is_lowered = any(done.lowerings for done in self._judgements.values())
        return (
            relative_error(got, want) <= (_MAX_PLAIN_LOWERED_ERROR if is_lowered else _MAX_PLAIN_ERROR)
            and excess(got, want, [cpu_run]) <= 1
        )

    def _note_disagreement(self, first: Results, second: Results) -> None:
        if isinstance(first, Symptom) or isinstance(second, Symptom):
            how = "one fails" if type(first) is not type(second) else ""
        else:
            gap = max(relative_error(second[name], first[name]) for name in first) if self._is_comparable else 0
            how = f"they differ by up to {gap:.2g}" if gap else ""
        if how:
            self._record.notes.append(f"Two runs of the whole model on the same inputs disagree: {how}.")

    def _agreement(self, results: Results) -> str:
        subject = f"The whole model, at optimization {self._runner.optimization!r},"
        if isinstance(results, Symptom) or not self._is_comparable:
            return f"{subject} runs, but its outputs cannot be compared."
        gap = max(relative_error(value, self._record.value(name)) for name, value in results.items())
        if gap > FAR:
            return f"{subject} is off by {gap:.2g} from this run. Legal rounding can move this model that far."
        return f"{subject} agrees with this run{f' to {gap:.2g}, which is within its bound' if gap else ' exactly'}."

    def _whether_shown(self, judgement: NodeVerdict, results: Results) -> str:
        if isinstance(results, Symptom):
            if str(results.failure) == str(judgement.failure):
                return f"The whole model fails too: {results.failure}"
            if judgement.failure or judgement.cause == Cause.SHAPE:
                return f"The whole model fails with a different error: {results.failure}"
            return f"Whether the whole model shows this is unknown, since it fails: {results.failure}"
        if not self._is_comparable:
            return "The whole model runs, but its outputs cannot be compared."
        reached = outputs_reached(self._record, [judgement.step.node])
        if judgement.verdict == "overflow":  # the CPU reference run overflows as well
            wrong = self._on_cpu.wrong({name: results[name] for name in reached})
            return f"The whole model {'gives other outputs, and may not show' if wrong else 'shows'} this."
        changed = [name for name in reached if judgement.impacts.get(name, math.nan) != 0]
        wrong = self._on_cpu.wrong({name: results[name] for name in changed})
        if not wrong:
            state = (
                "the outputs that this node changes are right" if changed else "this node changes none of its outputs"
            )
            return f"The whole model does not show this: it runs, and {state}."
        if self._is_own_doing(judgement, wrong):
            return f"The whole model is wrong too: its output {wrong.tensor!r} is off by {wrong.error:.2g}."
        return f"Whether the whole model shows this is unknown: other faults do more to {wrong.tensor!r}."

    def _is_own_doing(self, judgement: NodeVerdict, wrong: Symptom) -> bool:
        """Whether this culprit accounts for a fair share of the error in that output of the whole model."""
        impact = judgement.impacts.get(wrong.tensor, 0.0)
        if not any(
            done.impacts.get(wrong.tensor, math.nan) != 0
            for done in self._judgements.values()
            if done.verdict in CULPRITS and done is not judgement
        ):
            return True
        return judgement.verdict != "error" and impact >= FAIR_SHARE * min(
            error_of(wrong.got, self._on_cpu.record.value(wrong.tensor)), 1
        )

    def _report_groups(self, rest: Group) -> bool:
        self._probe()
        for found in range(_MAX_GROUPS):
            if not (symptom := rest.symptom(self._runner)):
                return found > 0
            group, symptom = smallest(rest, symptom, self._runner)
            clean = next((level for level in self._lower_levels() if not group.symptom(self._runner, level)), None)
            is_refused = self._is_refused(group, symptom.failure)
            operators = self._runner.optimized_operators(group.model())
            report_group(group, symptom, self._judgements, clean, is_refused, operators, is_whole=False)
            rest = replace(rest, nodes=[node for node in rest.nodes if node not in group.nodes])
        self._record.notes.append(f"More groups may fail: the search ended after {_MAX_GROUPS}.")
        return True

    def _is_refused(self, group: Group, failure: Failure | None) -> bool:
        """Whether the CPU provider cannot load the group either, or stops at the same node."""
        if failure is None:
            return False
        if self._runner.cpu_rejection(group.model()):
            return True
        on_cpu = self._runner.cpu_rejection(group.model(), group.feeds) if failure.node else None
        return on_cpu is not None and on_cpu.node == failure.node

    def _lower_levels(self) -> Sequence[str]:
        return OPTIMIZATION_LEVELS[: OPTIMIZATION_LEVELS.index(self._runner.optimization)][::-1]

    def _leading_to(self, tensor: str) -> Group:
        """The nodes that the tensor depends on; all of them for a failure, which has no tensor."""
        nodes = self._record.graph.nodes
        return replace(self._by_node, nodes=leading_to(nodes, [tensor] if tensor else []) or nodes)
