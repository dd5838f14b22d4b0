"""A provider's run, judged node by node."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.numerics.output_error import OutputError, output_errors
from gpuonnx.files_in_use import HTML_PAGE, SAVED_RUN
from gpuonnx.fixes.workaround.search import Workaround, find_workaround
from gpuonnx.graph.values import describe
from gpuonnx.results.file.sample import Sample, SampleName
from gpuonnx.results.finding import Finding, findings
from gpuonnx.results.summary import (
    checked_counts,
    context_lines,
    diff_summary,
    headline,
    is_incomplete,
    outputs_line,
    replaced_lines,
)
from gpuonnx.results.trace import Trace
from gpuonnx.runtime.record import RunRecord
from gpuonnx.viz.views.view_model import ViewModel

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from gpuonnx.viz.widgets.explorer import Explorer

_COLUMNS = "node op_type placement reason verdict own_error total_error bound_ratio computed_in outputs message"
_OUTPUT_COLUMNS = ["output", "error", "cosine", "nonfinite"]


class Diff:
    """The verdict on every node, and the tensors of both runs."""

    _file_role = SAVED_RUN

    def __init__(
        self,
        record: RunRecord,
        cpu_run: RunRecord,
        judgements: Sequence[NodeVerdict],
        replaced: frozenset[str] = frozenset(),
        outputs: Sequence[OutputError] = (),
    ) -> None:
        self._measured_outputs = outputs
        self._record = record
        self._cpu_run = cpu_run
        self._judgements = judgements
        self._replaced = replaced
        self.trace = Trace(record)
        """The provider's tensors."""
        self.reference = Trace(cpu_run)
        """The tensors of a CPU reference run."""
        self.sample: SampleName | None = None
        """The name of the sample that these tensors belong to, in a diff that was given samples."""

    @property
    def samples(self) -> dict[SampleName, Diff]:
        """In a diff that was given samples, each one's own Diff by name. Otherwise empty."""
        return {}

    @property
    def culprits(self) -> list[Finding]:
        """The nodes at fault, in graph order."""
        return [replace(finding, sample=self.sample) for finding in findings(self._judgements, self._record)]

    @property
    def coverage(self) -> float:
        """The share of data nodes that were checked. Constants and shape arithmetic do not count."""
        checked, total = checked_counts(self._judgements)
        return checked / total if total else 0.0

    @property
    def ok(self) -> bool:
        """Whether there is no culprit, a node was checked, and no lack of memory or replacement cut the check short."""
        return not self.culprits and self.coverage > 0 and not is_incomplete(self._judgements)

    @property
    def provider(self) -> str:
        """The provider's name."""
        return self._record.provider

    @property
    def device(self) -> str:
        """What the provider ran on, in words."""
        return self._record.device

    @property
    def generated(self) -> bool:
        """Whether the inputs were generated, and not the caller's. `trace.feeds` holds them."""
        return self.trace.generated

    @property
    def environment(self) -> dict[str, Any]:
        """The system, the packages and the GPU libraries that were loaded, as plain data."""
        return self._record.environment

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each node, in running order."""
        import pandas as pd

        return pd.DataFrame(self._rows(), columns=_COLUMNS.split() + ["sample"] * bool(self.samples))

    @cached_property
    def outputs(self) -> pd.DataFrame:
        """A row for each model output, with how far it is from the CPU's: output, error, cosine and nonfinite.

        `error` is the norm of the difference over the norm of the right result; for integers, the share that differs.
        """
        import pandas as pd

        return pd.DataFrame(self._output_rows(), columns=_OUTPUT_COLUMNS + ["sample"] * bool(self.samples))

    @cached_property
    def _output_errors(self) -> Sequence[OutputError]:
        """A file of format 1 holds only the tensors."""
        return self._measured_outputs or output_errors(self._record, self._cpu_run)

    def _output_rows(self) -> list[dict[str, Any]]:
        return [{column: getattr(row, column) for column in _OUTPUT_COLUMNS} for row in self._output_errors]

    def plot(self) -> Figure:
        """Own and total error along the graph, with the culprits marked."""
        from gpuonnx.viz.plots.errors import error_figure

        return error_figure(self._judgements)

    def workaround(self, path: str | os.PathLike[str] | None = None) -> Workaround:
        """The smallest change that makes the outputs right, confirmed by running it; or why there is none.

        That is nodes to keep on the CPU or in float32, or a lower optimization level. If the model itself must change,
        it is written to `path`, or else to a new file in the working folder.
        """
        return find_workaround([(sample.record, sample.judgements) for sample in self._saved()], path)

    def explore(self) -> Explorer:
        """The explorer, as a widget to keep. A Diff on the last line of a cell shows one by itself."""
        from gpuonnx.viz.widgets.explorer import Explorer

        return Explorer(self._view_model)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the explorer as one file that opens offline, with slices of the culprits' tensors."""
        from gpuonnx.viz.report import write_report

        self._record.graph.files.claim(path, HTML_PAGE)
        write_report(self._view_model, repr(self), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `gpuonnx.load`, with the verdicts, the model's weights and the tensors of both runs."""
        from gpuonnx.results.file.write import write_samples

        self._record.graph.files.claim(path, self._file_role)
        write_samples(path, self._saved())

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
            "outputs": [{column: plain(cell) for column, cell in row.items()} for row in self._output_rows()],
            "culprits": [asdict(finding, dict_factory=_public) for finding in self.culprits],
            "nodes": [{column: plain(cell) for column, cell in row.items()} for row in self._rows()],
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
            }
            for done in self._judgements
        ]

    @cached_property
    def _view_model(self) -> ViewModel:
        record, judgements = self._record, self._judgements
        notes = context_lines(record, self._cpu_run.device, judgements) + replaced_lines(self._replaced)
        outputs = outputs_line([self._output_errors], judgements)
        return ViewModel(
            record, judgements, headline(judgements), notes, self._cpu_run, self._replaced, outputs=outputs
        )

    def _ipython_display_(self) -> None:
        from gpuonnx.viz.widgets.display import display_result
        from gpuonnx.viz.widgets.explorer import Explorer

        display_result(repr(self), lambda: Explorer(self._view_model, weak_when_hidden=True), self._judgements)

    def __repr__(self) -> str:
        return diff_summary(self._record, self._cpu_run.device, self._judgements, self._replaced, self._output_errors)


def _public(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: plain(value) for name, value in fields if not name.startswith("_")}


def plain(cell: Any) -> Any:
    if isinstance(cell, float) and not math.isfinite(cell):
        return None if math.isnan(cell) else "inf"
    if isinstance(cell, Enum):
        return cell.value
    return list(cell) if isinstance(cell, tuple) else cell
