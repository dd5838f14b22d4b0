"""Checks the model's outputs. One that is far off, with no culprit to explain it, is a finding."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpuonnx.analysis.diff.impact import FAIR_SHARE, impacts_of
from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.fusion.bisect import Group, Symptom
from gpuonnx.analysis.fusion.findings import report_unexplained
from gpuonnx.analysis.numerics.output_error import FAR, OutputError, error_of, measure, output_errors
from gpuonnx.analysis.numerics.perturbation import PerturbedRuns
from gpuonnx.analysis.numerics.replay import downstream
from gpuonnx.analysis.numerics.unspecified import open_elements
from gpuonnx.analysis.outputs.instability import Instability, InstabilityFinder, unstable_message
from gpuonnx.errors import Cause
from gpuonnx.graph.graph import leading_to
from gpuonnx.graph.values import Value
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import listing


@dataclass(eq=False)
class OutputCheck:
    """For a finished run whose culprits have their impacts. Call `run` with numpy's warnings off."""

    judge: Judge
    whole_outputs: Mapping[str, Value]  # the whole model's, where it was run and they can be compared
    with_all_tensors: Callable[[], RunRecord]  # the record, including the tensors that `capture` dropped

    def run(self) -> list[OutputError]:
        """Adds the findings, and returns a row for each output."""
        rows = output_errors(self.judge.record, self.judge.cpu_run)
        checked = [row if math.isnan(row.error) else self._checked(row) for row in rows]
        pairs = zip(rows, checked, strict=True)
        self._note_open_results([row.output for row, final in pairs if row.is_far and not final.is_far])
        return checked

    def _note_open_results(self, outputs: Sequence[str]) -> None:
        """For outputs that are far from the CPU's and close to the float64 run's, which takes such results over."""
        if not outputs:
            return
        record, right = self._whole_record, self._finder.truth.tensors
        nodes = [step.node for step in record.leading_to(outputs) if open_elements(step.node, record, right)]
        reached = downstream(record.steps, nodes)
        if names := [name for name in outputs if name in reached]:
            self.judge.record.notes.append(
                f"Far from the CPU's result: {listing(names, most=3)}. The specification of {nodes[0].operator} leaves "
                "results for padding open, so the float64 run takes those from the provider."
            )

    def _checked(self, row: OutputError) -> OutputError:
        name, by_node = row.output, self.judge.record.value(row.output)
        whole = self.whole_outputs.get(name, by_node)
        whole_row = row if whole is by_node else measure(name, whole, self.judge.cpu_run.value(name))
        float32 = self.judge.float32_run.tensors
        error = max(row.error, whole_row.error, error_of(by_node, float32[name]) if name in float32 else 0)
        if error <= FAR or self._is_explained(name, error, "mismatch"):
            is_whole_wrong = any(done.group and done.impacts.get(name) for done in self.judge.judgements)
            return whole_row if is_whole_wrong and whole_row.error > row.error else row
        return self._against_float64(name, by_node, whole)

    def _against_float64(self, name: str, by_node: Value, whole: Value) -> OutputError:
        """Measure a far output against a float64 run, and report it unless it has an excuse or an overflow."""
        finder = self._finder
        got = next((value for value in (by_node, whole) if finder.is_far(name, value)), by_node)
        row = replace(measure(name, got, finder.truth.value(name)), is_against_float64=True)
        if row.is_far and (excuse := finder.excuse(name, got)):
            return replace(row, excuse=excuse)
        if row.is_far and not self._is_explained(name, row.error, "overflow"):
            judgement = self._report(row, finder) if got is by_node else self._report_whole_model(row)
            judgement.impacts = {**judgement.impacts, name: row.error}
        return row

    def _is_explained(self, output: str, error: float, verdict: str) -> bool:
        """Whether the culprits with this verdict, each alone or all together, cause a fair share of that error."""
        impacts = [done.impacts.get(output, 0.0) for done in self.judge.judgements if done.verdict == verdict]
        if verdict == "mismatch":
            impacts.append(impacts_of(self.judge.with_faults, self.judge.cpu_run)[output])
        return max(impacts, default=0.0) >= FAIR_SHARE * min(error, 1)

    @cached_property
    def _whole_record(self) -> RunRecord:
        return self.with_all_tensors()

    @cached_property
    def _finder(self) -> InstabilityFinder:
        return InstabilityFinder(self._whole_record, self.judge.reference, self.judge.tolerance, self.judge.replaced)

    def _report(self, row: OutputError, finder: InstabilityFinder, remark: str = "") -> NodeVerdict:
        found, name = finder.find(row.output), row.output
        judgement = self.judge.by_name[found.magnifier.name]
        if judgement.verdict not in CULPRITS:
            if not remark and name in self.whole_outputs:
                is_shown = finder.is_far(name, self.whole_outputs[name])
                remark = f"The whole model {'shows this too' if is_shown else 'does not show this'}."
            judgement.verdict, judgement.cause = "unstable", Cause.ROUNDING
            judgement.message = f"{unstable_message(found, row, finder.record, finder.truth)}\n{remark}".strip()
            judgement.message += self.judge.replacement_remark(found.magnifier)
            judgement.path = tuple(node.name for node in found.path)
            self._keep_evidence(found)
        return judgement

    def _report_whole_model(self, row: OutputError) -> NodeVerdict:
        """The whole model shows no inner tensors, so a CPU run that rounds in another way stands in for it."""
        for done in self.judge.culprits:
            if done.group and done.cause in (Cause.EARLIER_RUN, Cause.VALUES):
                return done  # a finding on the whole model shows one wrong output, and stands for all
        reference, tolerance = self.judge.reference, self.judge.tolerance
        name, record, truth = row.output, self._whole_record, self._finder.truth.value(row.output)
        runs = PerturbedRuns(record, reference, []).records()
        stand_in = max(runs, key=lambda run: error_of(run.value(name), truth))
        if error_of(stand_in.value(name), truth) >= min(row.error, 1) / 4:
            remark = "Only the whole model shows this. The figures within it are from a CPU run that rounds alike."
            return self._report(row, InstabilityFinder(stand_in, reference, tolerance), remark)
        group = Group(leading_to(record.graph.nodes, [name]), record, reference, tolerance)
        symptom = Symptom(tensor=name, got=self.whole_outputs[name], error=row.error, bound_ratio=row.error / FAR)
        return report_unexplained(group, symptom, self.judge.by_name)

    def _keep_evidence(self, found: Instability) -> None:
        for name in {name for node in found.path for name in node.reads + node.outputs} & self.judge.record.uncaptured:
            self.judge.record.tensors[name] = self._whole_record.value(name)
            self.judge.record.uncaptured.remove(name)
