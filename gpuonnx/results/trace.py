"""Every tensor of one run."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuonnx.errors import NodeError, UnknownTensorError
from gpuonnx.files_in_use import HTML_PAGE, SAVED_RUN
from gpuonnx.graph.values import Value
from gpuonnx.results.file.sample import Sample
from gpuonnx.results.summary import trace_lines, trace_summary
from gpuonnx.runtime.messages import node_error
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import suggestion
from gpuonnx.viz.views.view_model import ViewModel

if TYPE_CHECKING:
    import pandas as pd

    from gpuonnx.viz.widgets.explorer import Explorer


class Trace(Mapping[str, Value]):
    """Tensor name to read-only array, for the inputs and for each node's outputs, in running order."""

    _file_role = SAVED_RUN

    def __init__(self, record: RunRecord) -> None:
        self._record = record

    def __getitem__(self, name: str) -> Value:
        if name in self._record.uncaptured:
            raise UnknownTensorError(f"The tensor {name!r} was computed, but `capture` left it out.")
        if name not in self._record.tensors:
            raise UnknownTensorError(f"The trace has no tensor {name!r}.{suggestion(name, self)}")
        value = self._record.tensors[name]
        if isinstance(value, np.ndarray):  # both runs, and the session's constants, may share this array
            value = value.view()
            value.flags.writeable = False
        return value

    def __contains__(self, name: object) -> bool:
        return name in self._record.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._record.tensors)

    def __len__(self) -> int:
        return len(self._record.tensors)

    @property
    def generated(self) -> bool:
        """Whether the inputs were generated, and not the caller's."""
        return self._record.seed is not None

    @property
    def feeds(self) -> dict[str, Value]:
        """The inputs of the run, ready to be fed again."""
        return {declared.name: self[declared.name] for declared in self._record.graph.inputs if declared.name in self}

    @property
    def errors(self) -> list[NodeError]:
        """An error for each node that failed. Where the CPU could run it, the trace holds the CPU's result."""
        return [node_error(step) for step in self._record.steps if step.failed]

    @property
    def environment(self) -> dict[str, Any]:
        """The system, the packages and the GPU libraries that were loaded, as plain data."""
        return self._record.environment

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each node: node, op_type, placement, reason and outputs."""
        import pandas as pd

        rows = [
            (step.node.name, step.node.op_type, step.placement, step.reason, step.node.outputs)
            for step in self._record.steps
        ]
        return pd.DataFrame(rows, columns=["node", "op_type", "placement", "reason", "outputs"])

    def explore(self) -> Explorer:
        """The graph and the tensor inspector, as a widget to keep."""
        from gpuonnx.viz.widgets.explorer import Explorer

        return Explorer(self._view_model)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the explorer as one file that opens offline."""
        from gpuonnx.viz.report import write_report

        self._record.graph.files.claim(path, HTML_PAGE)
        write_report(self._view_model, repr(self), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `gpuonnx.load`, with the tensors and the model's weights."""
        from gpuonnx.results.file.write import write_samples

        self._record.graph.files.claim(path, self._file_role)
        write_samples(path, [Sample(self._record)])

    @cached_property
    def _view_model(self) -> ViewModel:
        headline, *notes = trace_lines(self._record)
        return ViewModel.of_trace(self._record, headline, notes)

    def _ipython_display_(self) -> None:
        from gpuonnx.viz.widgets.display import display_result
        from gpuonnx.viz.widgets.explorer import Explorer

        display_result(repr(self), lambda: Explorer(self._view_model, weak_when_hidden=True))

    def __repr__(self) -> str:
        return trace_summary(self._record)
