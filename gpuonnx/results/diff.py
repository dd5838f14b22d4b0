"""A provider's run, judged node by node."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.numerics.output_error import OutputError, output_errors
from gpuonnx.fixes.workaround.search import Workaround, find_workaround
from gpuonnx.graph.values import describe
from gpuonnx.results import summary
from gpuonnx.results.base import frame, json_row
from gpuonnx.results.file.sample import Sample, SampleName
from gpuonnx.results.finding import Finding, findings
from gpuonnx.results.trace import RecordedRun, Trace
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, printable
from gpuonnx.viz.views.view_model import ViewModel

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_COLUMNS = (
    "node op_type placement reason verdict own_error total_error bound_ratio computed_in outputs message module source"
)
_OUTPUT_COLUMNS = "output error cosine nonfinite"


class Diff(RecordedRun):
    """The verdict on every node, and the tensors of the provider's run and of the CPU reference run.

    With several samples, `ok`, `coverage`, `culprits`, `to_dict` and `save` cover all of them, and the two tables gain
    the column `sample`. The tensors, the plot and the report are those of `sample`, the first that fails.
    """

    def __init__(
        self,
        record: RunRecord,
        cpu_run: RunRecord,
        judgements: Sequence[NodeVerdict],
        replaced: frozenset[str] = frozenset(),
        outputs: Sequence[OutputError] = (),
    ) -> None:
        super().__init__(record)
        self._diffs: dict[SampleName, Diff] = {}
        self._measured_outputs = outputs
        self._cpu_run = cpu_run
        self._judgements = judgements
        self._replaced = replaced
        self.trace = Trace(record)
        """The provider's tensors."""
        self.reference = Trace(cpu_run)
        """The tensors of the CPU reference run."""
        self.sample: SampleName | None = None
        """The name of the sample that these tensors belong to, in a diff that was given samples."""

    @property
    def samples(self) -> dict[SampleName, Diff]:
        """In a diff that was given samples, each one's own Diff by name. Otherwise empty."""
        return dict(self._diffs)

    @property
    def culprits(self) -> list[Finding]:
        """A Finding for each node at fault, in graph order; for each sample that it fails on, if there are several."""
        return [replace(finding, sample=self.sample) for finding in findings(self._judgements, self._record)]

    @property
    def coverage(self) -> float:
        """The share of data nodes that were checked. Constants and shape arithmetic do not count."""
        checked, total = summary.checked_counts(self._all_judgements)
        return checked / total if total else 0.0

    @property
    def _all_judgements(self) -> list[NodeVerdict]:
        return [done for diff in self._diffs.values() or [self] for done in diff._judgements]

    @property
    def ok(self) -> bool:
        """Whether there is no culprit, something was checked, and neither memory nor a replacement cut it short."""
        return not self.culprits and self.coverage > 0 and not summary.is_incomplete(self._judgements)

    @property
    def provider(self) -> str:
        """The provider's name."""
        return self._record.provider

    @property
    def device(self) -> str:
        """A description of the device that the provider ran on."""
        return self._record.device

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each node, in running order.

        Columns: `node`, `op_type`, `placement`, `reason` (why it is on the CPU or unchecked), `verdict`, `own_error`
        (against the CPU on the same inputs), `total_error` (against the reference run), `bound_ratio` (the error over
        its bound), `computed_in` (the arithmetic that it was judged in), `outputs`, `message`, and the `module` and
        `source` of a node from PyTorch.
        """
        return frame(self._rows(), _COLUMNS + " sample" * bool(self._diffs))

    @cached_property
    def outputs(self) -> pd.DataFrame:
        """A row for each model output, compared with the CPU's: `output`, `error`, `cosine` and `nonfinite`.

        `error` is the norm of the difference over the norm of the right result; for integers, the share that differs.
        """
        return frame(self._output_rows(), _OUTPUT_COLUMNS + " sample" * bool(self._diffs))

    @cached_property
    def _output_errors(self) -> Sequence[OutputError]:
        """A file of format 1 has none, so they are computed from its tensors."""
        return self._measured_outputs or output_errors(self._record, self._cpu_run)

    def _output_rows(self) -> list[dict[str, Any]]:
        return [{column: getattr(row, column) for column in _OUTPUT_COLUMNS.split()} for row in self._output_errors]

    def plot(self) -> Figure:
        """Own and total error along the graph, with the culprits marked."""
        from gpuonnx.viz.plots.errors import error_figure

        return error_figure(self._judgements)

    def workaround(self, path: str | os.PathLike[str] | None = None) -> Workaround:
        """Find the smallest change that makes the outputs right on every sample, and confirm it by running it.

        That is nodes to keep on the CPU or in float32, or a lower optimization level. A changed model is written to
        `path`, or else to a new `NAME.mended.onnx` in the working folder. A loaded Diff raises InputError.
        """
        return find_workaround([(sample.record, sample.judgements) for sample in self._saved()], path)

    def _saved(self) -> list[Sample]:
        return [Sample(self._record, self._cpu_run, self._judgements, self._replaced, self.sample, self._output_errors)]

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON types. An error that was not measured is None, an infinite one "inf"."""
        feeds = {name: describe(value) for name, value in self.trace.feeds.items()}
        return {
            "ok": self.ok,
            "coverage": self.coverage,
            "provider": self.provider,
            "device": self.device,
            "reference": self._cpu_run.device,
            "notes": list(self._record.notes),
            "environment": self.environment,
            "sample": self.sample,
            "inputs": {"generated": self.generated, "seed": self._record.seed, "tensors": feeds},
            "outputs": list(map(json_row, self._output_rows())),
            "culprits": [json_row(asdict(finding)) for finding in self.culprits],
            "nodes": list(map(json_row, self._rows())),
        }

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {
                "node": done.step.node.name,
                "op_type": done.step.node.op_type,
                "placement": done.step.placement,
                "reason": done.reason,
                "verdict": done.verdict,
                "own_error": done.own_error,
                "total_error": done.total_error,
                "bound_ratio": done.bound_ratio,
                "computed_in": done.computed_in,
                "outputs": done.step.node.outputs,
                "message": done.message,
                "module": done.step.node.origin.module,
                "source": done.step.node.origin.source,
            }
            for done in self._judgements
        ]

    def _notes(self) -> list[str]:
        context = summary.context_lines(self._record, self._cpu_run.device, self._judgements)
        return context + summary.replaced_lines(self._replaced)

    @cached_property
    def _view_model(self) -> ViewModel:
        record, judgements = self._record, self._judgements
        headline, outputs = summary.headline(judgements), summary.outputs_line([self._output_errors], judgements)
        return ViewModel(record, judgements, headline, self._notes(), self._cpu_run, self._replaced, outputs=outputs)

    def __repr__(self) -> str:
        judgements = self._judgements
        lines = [summary.headline(judgements), *filter(None, [summary.outputs_line([self._output_errors], judgements)])]
        lines += [*self._notes(), *summary.culprit_lines(judgements)]
        if inherited := sum(judgement.verdict == "inherited" for judgement in judgements):
            lines.append(f"\nRight on their inputs, but off because of a culprit upstream: {count(inherited, 'node')}.")
        return printable("\n".join(lines))
