"""The result of comparing two models."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.numerics.output_error import distance_text
from gpuonnx.analysis.outputs.metrics import AccuracyGoal, Metric, accuracy_goal
from gpuonnx.analysis.two_models.findings import LayerFacts, LayerReport
from gpuonnx.analysis.two_models.noise import sqnr
from gpuonnx.errors import InputError
from gpuonnx.files_in_use import SAVED_RUN, FilesInUse
from gpuonnx.results.base import Explorable, frame, json_row
from gpuonnx.results.finding import Finding, findings
from gpuonnx.results.summary import culprit_lines, reason_lines
from gpuonnx.text import count, listing, printable
from gpuonnx.viz.views.view_model import ViewModel

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_COLUMNS = "layer own_sqnr total_sqnr impact verdict op_type module source lossy aligned_by nodes candidate_nodes"
_OUTPUT_COLUMNS = "output error cosine nonfinite sample"
_MAX_RANKED, _MAX_BRANCHES = 5, 3


class _LayerFinding(Finding):
    """A layer at fault."""

    def repro(self, *args: Any, **options: Any) -> NoReturn:
        raise InputError(
            "A reproducer shows a provider's fault, and comes from a diff. This finding is about two models."
        )


class ModelComparison(Explorable):
    """Where a candidate departs from its reference model, layer by layer.

    A layer is the part of each model that leads from aligned tensors to the next aligned tensor. The explorer shows
    the graph of layers, with the tensors of the sample whose outputs are furthest off.
    """

    _file_role = SAVED_RUN

    def __init__(
        self, report: LayerReport, files: FilesInUse, search: Callable[[AccuracyGoal], list[str]] | None = None
    ) -> None:
        self._report, self._files, self._search = report, files, search

    @property
    def ok(self) -> bool:
        """Whether there is no culprit, all was measured, and every output of every sample is within the tolerance."""
        return not self.culprits and not self._doubt()

    @property
    def culprits(self) -> list[Finding]:
        """A Finding for each layer at fault, the most harmful first. `node` is the layer's name.

        A quantized or half-precision layer is at fault if the outputs are beyond the tolerance, and it is among the
        few that take them there. Any other is if it differs by more than rounding.
        """
        return [
            replace(_LayerFinding(**vars(found)), nodes=list(facts.nodes), _evidence=None)
            for _, done, facts in self._ranked
            for found in findings([done], self._report.candidate)
        ]

    @cached_property
    def layers(self) -> pd.DataFrame:
        """A row for each layer, the most harmful first. `sort_index()` gives the running order.

        Columns: `layer` (the reference's node or module), `own_sqnr` (in dB, on the reference's inputs), `total_sqnr`
        (in the candidate's own run), `impact` (the outputs' error from this layer alone), `verdict`, `op_type`,
        `module`, `source`, `lossy` (quantized or in half precision), `aligned_by`, `nodes` and `candidate_nodes`.
        """
        table = frame(self._rows(), _COLUMNS)
        return table.set_axis([position for position, _, _ in self._ranked])

    @cached_property
    def outputs(self) -> pd.DataFrame:
        """A row for each output in each sample, as on a Diff: `output`, `error`, `cosine`, `nonfinite` and `sample`."""
        return frame(self._output_rows(), _OUTPUT_COLUMNS)

    @property
    def unaligned(self) -> list[str]:
        """The reference's nodes or modules whose results the candidate lacks. Each counts with the layer after it."""
        return list(self._report.unaligned)

    def exclude(
        self,
        *,
        cosine: float | None = None,
        top1: float | None = None,
        metric: Metric | None = None,
        at_least: float | None = None,
    ) -> list[str]:
        """A small set of nodes to leave unquantized, for onnxruntime's `nodes_to_exclude`.

        It is confirmed by running every sample through the candidate with the reference's nodes in those places.
        Give one goal; the default is a cosine of 0.999. Raises InputError if no set reaches it.

        Args:
            cosine: The lowest cosine that any output may have in any sample.
            top1: The share of the first output's rows whose largest element must stay in its place.
            metric: A function `(outputs, expected)` of two dicts by output name, whose mean over the samples must
                reach `at_least`. Or "cosine" or "top1".
            at_least: See `metric`.
        """
        named = [(name, goal) for name, goal in (("cosine", cosine), ("top1", top1)) if goal is not None]
        if len(named) + (metric is not None or at_least is not None) > 1:
            raise InputError("Give one goal: cosine, top1, or metric with at_least.")
        goal = accuracy_goal(*named[0]) if named else accuracy_goal("cosine" if metric is None else metric, at_least)
        if self._search is None:
            raise InputError("A loaded comparison holds neither model, so it cannot run a mix. Compare them again.")
        return self._search(goal)

    def plot(self) -> Figure:
        """Own and total SQNR by layer, with the culprits marked."""
        from gpuonnx.viz.plots.sqnr import sqnr_figure

        return sqnr_figure(self._report.verdicts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `gpuonnx.load`. It holds the worst sample's inputs and tensors, and no weights."""
        from gpuonnx.results.file.layers import write_layers

        self._files.claim(path, self._file_role)
        write_layers(path, self._report)

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON types. What was not measured is None, and an infinity "inf" or "-inf"."""
        return {
            "ok": self.ok,
            "tolerance": self._report.tolerance,
            "notes": self._notes(),
            "outputs": list(map(json_row, self._output_rows())),
            "culprits": [json_row(asdict(finding)) for finding in self.culprits],
            "layers": list(map(json_row, self._rows())),
            "unaligned": self.unaligned,
        }

    @cached_property
    def _ranked(self) -> list[tuple[int, NodeVerdict, LayerFacts]]:
        def harm(row: tuple[int, NodeVerdict, LayerFacts]) -> tuple[float, ...]:
            done = row[1]
            is_lost = done.verdict in CULPRITS and math.isnan(done.impact)
            return tuple(
                -1 if math.isnan(x) else x for x in (math.inf if is_lost else done.impact or math.nan, done.own_error)
            )

        rows = zip(range(len(self._report.facts)), self._report.verdicts, self._report.facts, strict=True)
        return sorted(rows, key=harm, reverse=True)

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {
                "layer": done.step.node.name,
                "own_sqnr": sqnr(done.own_error),
                "total_sqnr": sqnr(done.total_error),
                "impact": done.impact,
                "verdict": done.verdict,
                "op_type": done.step.node.op_type,
                "module": done.step.node.origin.module,
                "source": done.step.node.origin.source,
                "lossy": facts.is_lossy,
                "aligned_by": facts.aligned_by,
                "nodes": tuple(facts.nodes),
                "candidate_nodes": tuple(facts.candidate_nodes),
            }
            for _, done, facts in self._ranked
        ]

    def _output_rows(self) -> list[dict[str, Any]]:
        return [
            {column: getattr(row, column, sample) for column in _OUTPUT_COLUMNS.split()}
            for sample, rows in self._report.outputs.items()
            for row in rows
        ]

    def _doubt(self) -> str:
        """Why a comparison without a culprit is not a pass."""
        report = self._report
        if not report.verdicts:
            return "the models compute nothing to compare"
        if lost := report.missing_outputs if report.is_onnx else report.extra_outputs:
            return f"only the {'reference' if report.is_onnx else 'candidate'} has the output {listing(lost)}"
        if report.blank_outputs:
            return f"the reference's output {listing(report.blank_outputs)} is NaN or empty in every sample"
        if unchecked := sum(done.verdict == "unchecked" for done in report.verdicts):
            return f"{count(unchecked, 'layer')} could not be measured"
        if not report.error <= report.tolerance:
            return "the outputs are beyond the tolerance, and no layer alone explains it"
        return ""

    def _headline(self) -> str:
        report = self._report
        compared = f"Compared {count(len(report.verdicts), 'layer')} on {count(len(report.outputs), 'sample')}."
        if culprits := self.culprits:
            return f"Found {count(len(culprits), 'culprit')}. {compared}"
        return f"Not a pass: {doubt}. {compared}" if (doubt := self._doubt()) else f"Found no culprit. {compared}"

    def _outputs_line(self) -> str:
        report = self._report
        worst = max(report.outputs[report.sample], key=lambda row: row.error)
        subject = "The" if len(report.outputs) == 1 else f"In the worst sample, {report.sample!r}, the"
        limit = f" The tolerance is {report.tolerance:g}." if any(facts.is_lossy for facts in report.facts) else ""
        return printable(f"{subject} output {worst.output!r} {distance_text(worst, 'the reference')}.{limit}")

    def _notes(self) -> list[str]:
        report, candidate = self._report, self._report.candidate
        models = [record.settings.get("model") for record in (report.reference, candidate)]
        lines = [f"Reference: {models[0]}. Candidate: {models[1]}, on {candidate.provider} ({candidate.device})."]
        bases = Counter(facts.aligned_by for facts in report.facts)
        how = {"output": "as an output", "name": "by name", "metadata": "by metadata", "value": "by value"}
        lines += [f"Aligned: {', '.join(f'{bases[basis]:,} {how[basis]}' for basis in how if bases[basis])}."] * bool(
            bases
        )
        if report.unaligned:
            what = count(len(report.unaligned), "node" if report.is_onnx else "tensor")
            lines.append(f"Not aligned, and counted with the next layer, {what}: {listing(report.unaligned, most=3)}.")
        for role, names in (("reference", report.missing_outputs), ("candidate", report.extra_outputs)):
            lines += [f"Not compared, since only the {role} has it: the output {listing(names)}."] * bool(names)
        if with_nan := [repr(name) for name, rows in report.outputs.items() if any(row.excuse for row in rows)]:
            where = f"{count(len(with_nan), 'sample')}, starting with {with_nan[0]}"
            lines.append(f"Not compared: elements that are NaN in the reference's outputs alone, in {where}.")
        if branches := report.unvisited:
            more = f" and {len(branches) - _MAX_BRANCHES:,} more" * (len(branches) > _MAX_BRANCHES)
            lines.append(f"Not compared, since no sample ran it: {', '.join(branches[:_MAX_BRANCHES])}{more}.")
        lines += reason_lines("Not measured", (done.reason for done in report.verdicts), noun="layer")
        if report.impact_samples < len(report.outputs):
            lines.append(f"Impacts are from the first {count(report.impact_samples, 'sample')}.")
        if candidate.seed is not None:
            lines.append("The inputs were generated. What quantization costs can be told only from real ones.")
        return lines

    def _ranking_lines(self) -> list[str]:
        rows = [row for row in self._rows() if row["lossy"] and row["impact"] > 0][:_MAX_RANKED]
        lines = [
            f"{row['impact']:8.2g} {row['own_sqnr']:7.1f} {row['total_sqnr']:8.1f}  {row['layer']}" for row in rows
        ]
        return ["\n  impact  own dB total dB  layer", *lines] if rows else []

    @cached_property
    def _view_model(self) -> ViewModel:
        report = self._report
        notes, outputs = self._notes(), self._outputs_line()
        headline = printable(self._headline())
        return ViewModel(
            report.candidate, report.verdicts, headline, notes, report.reference, outputs=outputs, layers=report.facts
        )

    def __repr__(self) -> str:
        lines = [self._headline(), self._outputs_line(), *self._notes(), *self._ranking_lines()]
        return printable("\n".join([*lines, *culprit_lines(self._report.verdicts)]))
