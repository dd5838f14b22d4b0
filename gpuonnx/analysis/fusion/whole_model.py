"""Finds faults that show only in the whole model, since running node by node removes every fusion."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpuonnx.analysis.diff.impact import FAIR_SHARE, outputs_reached
from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.fusion.bisect import EarlierRun, Group, Symptom, can_pass, find_setup, owned_steps
from gpuonnx.analysis.fusion.findings import (
    CleanSettings,
    report_earlier_run,
    report_group,
    report_intermittent,
    report_whole,
)
from gpuonnx.analysis.fusion.lone_nodes import excuse_lone_failures, repeat_in_new_session
from gpuonnx.analysis.fusion.search import GroupSearch, is_repeatable
from gpuonnx.analysis.numerics.metrics import relative_error
from gpuonnx.analysis.numerics.output_error import FAR, error_of
from gpuonnx.analysis.numerics.perturbation import excess
from gpuonnx.analysis.numerics.unspecified import with_recorded_choices
from gpuonnx.errors import Cause, Failure, ProviderError
from gpuonnx.graph.graph import leading_to
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import oldest_equal_opset
from gpuonnx.graph.values import Value, same
from gpuonnx.runtime.provider.abilities import OPTIMIZATION_LEVELS, RunsWholeModels, Switch
from gpuonnx.runtime.provider.history import PastRun
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, listing

_MAX_GROUPS = 16
WHOLE_RUNS = 2  # since a race may lose only sometimes
_MAX_PLAIN_ERROR, _MAX_PLAIN_LOWERED_ERROR = 1e-4, 1e-2

Results = dict[str, Value] | Symptom  # the outputs by name, or the failure


def start_whole_model(provider: RunsWholeModels, record: RunRecord) -> None:
    """Once the provider has run every node, let it run the whole model while the CPU still checks them."""
    if not any(step.failed for step in record.steps) and can_pass(record, [*record.feeds, *record.graph.outputs]):
        provider.start_original(record.feeds, WHOLE_RUNS)


def check_whole_model(
    provider: RunsWholeModels, judge: Judge, is_altered: bool, probe: Callable[[], None]
) -> Mapping[str, Value]:
    """Repeat the wrong nodes and run the whole model. Returns the outputs that are comparable with this run's."""
    record, own = judge.record, [done for done in judge.judgements if not done.step.patched]  # a patch is no fault
    whole_outputs: Mapping[str, Value] = {}
    with np.errstate(all="ignore"):
        for judgement in (done for done in own if done.mismatches and not done.step.stretch):
            repeat_in_new_session(provider, judgement, judge)
        if any(step.cause == Cause.LIMIT for step in record.steps):
            record.notes.append("The whole model was not run, since a node of it is beyond a limit.")
        elif any(done.cause == Cause.HOST_MEMORY for done in judge.judgements):
            record.notes.append("The whole model was not run, since this machine is out of memory.")
        else:
            excuse_lone_failures(provider, own, record.original_feeds)
            whole_outputs = _WholeModelCheck(judge, provider, is_altered, probe).run()
    explained = {failure for done in own for failure in (done.failure, done.step.failure)}
    unexplained = [cause for cause in provider.incidents if cause not in explained]
    record.notes += [f"onnxruntime failed once, but not again in a new process: {cause}" for cause in unexplained]
    provider.incidents.clear()
    return whole_outputs


def _comparable_part(judge: Judge) -> tuple[list[Node], list[str]]:
    """The nodes and outputs that depend on no node that is random, was not reached, or that the CPU cannot compute."""
    graph, by_name = judge.record.graph, judge.by_name
    steps = owned_steps(judge.record)
    unknown = {owner for owner, step in steps if not step.reached or by_name[step.node.name].is_adopted}
    nodes, excluded = [], set[str]()
    for node in graph.nodes:
        if node in unknown or not excluded.isdisjoint(node.reads):
            excluded.update(filter(None, node.outputs))
        else:
            nodes.append(node)
    return nodes, [name for name in graph.outputs if name not in excluded]


class _WholeModelCheck:
    """Compares the provider's run of the whole model with a finished node-by-node run."""

    def __init__(self, judge: Judge, runner: RunsWholeModels, is_altered: bool, probe: Callable[[], None]) -> None:
        """`is_altered` if the user patched or replaced a tensor. `probe` completes `record.probed`."""
        self._judge, self._runner, self._is_altered, self._probe = judge, runner, is_altered, probe
        self._record, self._feeds, self._judgements = judge.record, judge.record.feeds, judge.by_name
        self._culprits = judge.culprits  # those found node by node
        nodes, self._comparable = _comparable_part(judge) if not is_altered else ([], [])
        self._by_node = Group(nodes, judge.record, judge.reference, judge.tolerance)
        self._on_cpu = replace(self._by_node, record=judge.cpu_run)
        self._how = runner.describe_kept_run(self._feeds)

    def run(self) -> Mapping[str, Value]:
        """Adds findings and notes. Returns those outputs of the whole model that are comparable with this run's."""
        record, graph = self._record, self._record.graph
        rest = replace(self._by_node, nodes=self._repeatable_nodes())
        if not can_pass(record, [*(given.name for given in graph.inputs), *graph.outputs]):
            record.notes.append("The whole model was not run: onnxruntime's Python API cannot pass its types.")
            self._report_groups(rest)
            return {}
        history, incidents = list(self._runner.history.runs), len(self._runner.incidents)
        results, again = (self._run_whole() for _ in range(WHOLE_RUNS))
        self._note_disagreement(results, again)
        self._note_fallbacks()
        if not (symptom := self._deviation(results)) and (symptom := self._deviation(again)):
            results = again
        has_failed = len(self._runner.incidents) > incidents
        if (symptom or has_failed) and self._report_kept_session(symptom, again, history):
            self._explain(None, self._run_whole(self._runner.optimization), rest, has_finding=True)
        elif self._culprits and not isinstance(results, Symptom):  # a culprit may well be why the outputs are off
            self._explain(None, results, rest)
        else:
            self._explain(symptom, results, rest)
        is_pinned = any(step.is_pinned for step in record.steps)
        return {} if isinstance(results, Symptom) or is_pinned else {name: results[name] for name in self._comparable}

    def _report_kept_session(self, kept: Symptom | None, again: Results, history: Sequence[PastRun]) -> bool:
        """Report a fault that a new session lacks. `kept` is None for a failure that a new process did not repeat."""
        if kept and self._deviation(self._run_whole(self._runner.optimization)):
            return False

        def symptom_after(earlier: Sequence[Mapping[str, Value]]) -> Symptom | None:
            return self._deviation(self._results(lambda: self._runner.run_after(earlier, self._feeds)))

        found = find_setup(history, self._feeds, symptom_after)
        if kept and not found and history and self._deviation(again) and not self._runner.uses_engine_cache:
            found = EarlierRun(kept, ())
        if found:
            setup = [past.feeds for past in found.setup]
            switch = self._clean_switch(lambda: symptom_after(setup), is_sub_model=False) if setup else None
            report_earlier_run(self._leading_to(found.symptom.tensor), found, self._judgements, self._how, switch)
        elif kept and not self._culprits:
            report_intermittent(self._leading_to(kept.tensor), kept, self._judgements, self._runner.uses_engine_cache)
        return bool(found or (kept and not self._culprits))

    def _explain(self, whole: Symptom | None, results: Results, rest: Group, has_finding: bool = False) -> None:
        """Search for failing groups, and say of each culprit whether the whole model shows it."""
        failure = whole.failure if whole else None
        is_refused = bool(failure and self._runner.cpu_rejection())
        if is_refused:  # an opset that is too new must not make every group fail
            opsets = [oldest_equal_opset(node) for node in self._record.graph.all_nodes() if not node.domain]
            rest = replace(rest, opsets={"": max(opsets)} if opsets else {})
        is_partial = len(rest.nodes) < sum(node.operator != "Constant" for node in self._record.graph.nodes)
        if whole or is_partial or self._is_altered:
            has_finding |= self._report_groups(rest)
        self._judge.add_impacts()

        for judgement in self._culprits:
            if not judgement.cpu_rejects and not self._is_altered:
                judgement.message += f"\n{self._whether_shown(judgement, results)}"
        if failure and is_refused and failure.while_loading:  # the file is at fault, or onnxruntime is too old
            self._record.notes.append(
                "onnxruntime cannot load the whole model, even on the CPU, so fusions were checked on a copy "
                f"that was rebuilt from its nodes: {failure.detail}"
            )
        elif not (has_finding or self._culprits):
            self._report_without_culprit(whole, results, is_refused)

    def _report_without_culprit(self, whole: Symptom | None, results: Results, is_refused: bool) -> None:
        if not whole:
            self._record.notes += [] if self._is_altered else [self._agreement(results)]
        elif any(judgement.step.is_pinned for judgement in self._judgements.values()):
            what = f"fails: {whole.failure}" if whole.failure else f"is off by up to {whole.error:.2g}."
            self._record.notes.append(f"The whole model, where on_cpu has no effect, {what}")
        else:
            clean = self._clean_settings(lambda level: self._deviation(self._run_whole(level)), is_sub_model=False)
            report_whole(self._leading_to(whole.tensor), whole, self._judgements, clean, is_refused)

    def _repeatable_nodes(self) -> list[Node]:
        """The nodes that should give their recorded results again. Groups read the others' from the record."""
        grouped, excluded = {name for done in self._culprits for name in done.group}, set()
        for owner, step in owned_steps(self._record):
            if step.node.name in grouped or not is_repeatable(step, self._judgements):
                excluded.add(owner)
        return [node for node in self._record.graph.nodes if node not in excluded and node.operator != "Constant"]

    def _run_whole(self, optimization: str | None = None) -> Results:
        return self._results(lambda: self._runner.run_original(self._feeds, optimization))

    def _results(self, run: Callable[[], Sequence[Value]]) -> Results:
        try:
            return with_recorded_choices(dict(zip(self._record.graph.outputs, run(), strict=True)), self._record)
        except ProviderError as error:
            return Symptom(failure=error.failure)

    def _deviation(self, results: Results) -> Symptom | None:
        if isinstance(results, Symptom):
            return results
        doubtful = {name: results[name] for name in self._comparable if not self._is_clearly_right(name, results[name])}
        if doubtful:
            self._probe()
        # Fused, nodes may keep a precision that they lose alone. To agree with the CPU is no fault.
        symptoms = (self._by_node.wrong({name: got}) for name, got in doubtful.items())
        wrong = [found for found in symptoms if found and self._on_cpu.wrong({found.tensor: found.got})]
        errors = {found.tensor: error_of(found.got, self._record.value(found.tensor)) for found in wrong}
        return replace(wrong[0], output_errors=dict.fromkeys(self._comparable, 0.0) | errors) if wrong else None

    def _is_clearly_right(self, name: str, got: Value) -> bool:
        """Whether it is as close as the reference run is, so that no perturbed runs are needed."""
        want, cpu_run = self._record.value(name), self._on_cpu.record.value(name)
        if same(got, want):
            return True
        if self._by_node.tolerance or getattr(want, "dtype", None) != np.float32:
            return False
        is_lowered = any(done.lowerings for done in self._judgements.values())
        limit = _MAX_PLAIN_LOWERED_ERROR if is_lowered else _MAX_PLAIN_ERROR
        return relative_error(got, want) <= limit and excess(got, want, [cpu_run]) <= 1

    def _note_disagreement(self, first: Results, second: Results) -> None:
        if isinstance(first, Symptom) or isinstance(second, Symptom):
            how = "one fails" if type(first) is not type(second) else ""
        else:
            gap = max(relative_error(second[name], first[name]) for name in self._comparable) if self._comparable else 0
            how = f"they differ by up to {gap:.2g}" if gap else ""
        if how:
            self._record.notes.append(f"Two runs of the whole model on the same inputs disagree: {how}.")

    def _note_fallbacks(self) -> None:
        """A provider may take a node alone, where its shapes are fixed, and not in the model."""
        on_cpu = set(self._runner.on_cpu)
        moved = [step.node.name for step in self._record.steps if step.placement == "gpu" and step.node.name in on_cpu]
        if moved:
            self._record.notes.append(
                f"In the whole model, onnxruntime leaves {count(len(moved), 'node')} on the CPU that the provider "
                f"takes alone, at fixed shapes: {listing(moved, most=3)}. See `profile`."
            )

    def _agreement(self, results: Results) -> str:
        subject = (
            f"The whole model, at optimization {self._runner.optimization!r}{self._how and f' and run {self._how}'},"
        )
        if isinstance(results, Symptom) or not self._comparable:
            return f"{subject} runs, but its outputs cannot be compared."
        gap = max(relative_error(results[name], self._record.value(name)) for name in self._comparable)
        others = [name for name in results if name not in self._comparable]
        rest = f" It cannot be compared at {listing(others, most=3)}." if others else ""
        if gap > FAR:
            off = f"is off by up to {gap:.2g} from this run"
            return f"{subject} {off}. Legal rounding can move this model that far.{rest}"
        closeness = f"to {gap:.2g}, which is within its bound" if gap else "exactly"
        return f"{subject} agrees with this run {closeness}.{rest}"

    def _whether_shown(self, judgement: NodeVerdict, results: Results) -> str:
        if isinstance(results, Symptom):
            if str(results.failure) == str(judgement.failure):
                return f"The whole model fails too: {results.failure}"
            if judgement.failure or judgement.cause == Cause.SHAPE:
                return f"The whole model fails with a different error: {results.failure}"
            return f"Whether the whole model shows this is unknown, since it fails: {results.failure}"
        reached = outputs_reached(self._record, [judgement.step.node])
        if not self._comparable or not set(reached).issubset(self._comparable):
            return "The whole model runs, but its outputs cannot be compared."
        if judgement.verdict == "overflow":  # the CPU reference run overflows as well
            wrong = self._on_cpu.wrong({name: results[name] for name in reached})
            return f"The whole model {'gives other outputs, and may not show' if wrong else 'shows'} this."
        changed = [name for name in reached if judgement.impacts.get(name, math.nan) != 0]
        if not changed:
            return "The whole model does not show this: it runs, and this node changes none of its outputs."
        if not (wrong := self._on_cpu.wrong({name: results[name] for name in changed})):
            return "The whole model does not show this: it runs, and the outputs that this node changes are right."
        if self._causes_error(judgement, wrong):
            return f"The whole model is wrong too: its output {wrong.tensor!r} is off by up to {wrong.error:.2g}."
        return f"Whether the whole model shows this is unknown: other faults do more to {wrong.tensor!r}."

    def _causes_error(self, judgement: NodeVerdict, wrong: Symptom) -> bool:
        """Whether this culprit accounts for a fair share of the error in that output of the whole model."""
        name, others = wrong.tensor, [done for done in self._judge.culprits if done is not judgement]
        if all(done.impacts.get(name, math.nan) == 0 for done in others):
            return True
        error = min(error_of(wrong.got, self._on_cpu.record.value(name)), 1)
        return judgement.verdict != "error" and judgement.impacts.get(name, 0.0) >= FAIR_SHARE * error

    def _report_groups(self, rest: Group) -> bool:
        self._probe()
        search = iter(GroupSearch(rest, self._runner, self._judgements, self._is_refused))
        for reported in range(_MAX_GROUPS):
            if not (found := next(search, None)):
                return reported > 0
            group, symptom = found
            clean = self._clean_settings(partial(group.symptom, self._runner), is_sub_model=True)
            is_refused = self._is_refused(group, symptom.failure)
            operators = self._runner.optimized_operators(group.model())
            report_group(group, symptom, self._judgements, clean, is_refused, operators)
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

    def _clean_settings(self, symptom_at: Callable[[str], Symptom | None], is_sub_model: bool) -> CleanSettings:
        current = self._runner.optimization
        lower = reversed(OPTIMIZATION_LEVELS[: OPTIMIZATION_LEVELS.index(current)])
        level = next((level for level in lower if not symptom_at(level)), None)
        return CleanSettings(level, self._clean_switch(lambda: symptom_at(current), is_sub_model))

    def _clean_switch(self, symptom: Callable[[], Symptom | None], is_sub_model: bool) -> Switch | None:
        for switch in self._runner.switches(self._record.settings):
            with self._runner.switched(switch):
                if (switch.is_for_sub_models or not is_sub_model) and not symptom():
                    return switch
        return None

    def _leading_to(self, tensor: str) -> Group:
        """The nodes that the tensor depends on; all of them for a failure, which has no tensor."""
        nodes = self._record.graph.nodes
        return replace(self._by_node, nodes=leading_to(nodes, [tensor] if tensor else []) or nodes)
