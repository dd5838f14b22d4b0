"""Every tensor of one run."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuonnx.errors import NodeError, UnknownTensorError
from gpuonnx.files_in_use import SAVED_RUN
from gpuonnx.graph.values import Value
from gpuonnx.results.base import Explorable, frame
from gpuonnx.results.file.sample import Sample
from gpuonnx.results.summary import listed, trace_lines
from gpuonnx.runtime.messages import failure_message, node_error
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import printable, suggestion
from gpuonnx.viz.views.view_model import ViewModel

if TYPE_CHECKING:
    import pandas as pd


class RecordedRun(Explorable):
    """What a Trace and a Diff share."""

    _file_role = SAVED_RUN

    def __init__(self, record: RunRecord) -> None:
        self._record, self._files = record, record.graph.files

    @property
    def generated(self) -> bool:
        """Whether the inputs were generated, and not the caller's. The trace's `feeds` holds them."""
        return self._record.seed is not None

    @property
    def environment(self) -> dict[str, Any]:
        """The system, the packages and the GPU libraries that were loaded, as plain data."""
        return self._record.environment

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `gpuonnx.load` and `gpuonnx.compare`. It holds the model's weights and your inputs."""
        from gpuonnx.results.file.write import write_samples

        self._files.claim(path, self._file_role)
        write_samples(path, self._saved())

    def _saved(self) -> list[Sample]:
        return [Sample(self._record)]


class Trace(RecordedRun, Mapping[str, Value]):
    """Maps tensor names to read-only arrays: the inputs, and each node's outputs in running order."""

    def __getitem__(self, name: str) -> Value:
        if name in self._record.uncaptured and name not in self._record.tensors:
            raise UnknownTensorError(f"The tensor {name!r} was computed, but `capture` left it out, or `decode` did.")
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
    def feeds(self) -> dict[str, Value]:
        """The inputs of the run, ready to be fed again."""
        return {declared.name: self[declared.name] for declared in self._record.graph.inputs if declared.name in self}

    @property
    def errors(self) -> list[NodeError]:
        """An error for each node that failed. Where the CPU could run it, the trace holds the CPU's result."""
        return [node_error(step) for step in self._record.steps if step.failed]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each node: `node`, `op_type`, `placement`, `reason` and `outputs`."""
        steps = self._record.steps
        rows = [(step.node.name, step.node.op_type, step.placement, step.reason, step.node.outputs) for step in steps]
        return frame(rows, "node op_type placement reason outputs")

    @cached_property
    def _view_model(self) -> ViewModel:
        headline, *notes = trace_lines(self._record)
        return ViewModel.of_trace(self._record, headline, notes)

    def __repr__(self) -> str:
        errors = listed([f"error: {failure_message(step)}" for step in self._record.steps if step.failed])
        return printable("\n".join([*trace_lines(self._record), *errors]))
