"""Runs the Session's whole model, or a group of its nodes, on an ONNX Runtime execution provider."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import EncodeError

from gpuonnx.errors import Failure, InputError, ModelError, ProviderError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.external_data import DataFile, changed_file
from gpuonnx.graph.io.file_formats import is_text_model, read_text_model
from gpuonnx.graph.io.load import ModelSource
from gpuonnx.graph.values import Value, describe
from gpuonnx.providers.ort.client import OrtRuntime
from gpuonnx.providers.ort.session_cache import WHOLE_MODEL
from gpuonnx.providers.ort.settings import OrtSettings
from gpuonnx.runtime.provider.abilities import (
    OPTIMIZATION_LEVELS,
    KeptRuns,
    RunsAhead,
    Switch,
)
from gpuonnx.runtime.provider.base import ProviderOptions
from gpuonnx.runtime.provider.history import PastRun
from gpuonnx.runtime.provider.templating import checked_settings
from gpuonnx.text import listing


class OrtWholeModel(RunsAhead):
    def __init__(self, options: ProviderOptions) -> None:
        super().__init__(options)
        _check_options(options)
        self._model = _binary_model(options.model)
        self._file_stamp = _file_stamp(self._model)
        self.runtime = OrtRuntime(options)
        self._settings = self.runtime.settings  # of new sessions
        self.uses_engine_cache = self._settings.as_shipped() != self._settings.uncached()
        self._captured: set[Hashable] = set()  # the input shapes that the kept session has run
        self.data_files: Sequence[DataFile] = ()  # the model's external data, which onnxruntime reads itself
        self._label = ""  # of the current run
        self._recalled: KeptRuns | None = None

    def attach(self, graph: Graph) -> None:
        self.data_files = graph.data_files
        typed = [*graph.required_inputs, *(output for output in graph.declared_outputs if output.dtype is not None)]
        others = [each.name for each in typed if each.dtype is None or each.dtype.hasobject]
        if others and self._settings.binding:
            raise InputError(f"IO binding and graph capture take only numeric tensors, which {others[0]!r} is not.")

    @classmethod
    def switches(cls, settings: Mapping[str, Any]) -> list[Switch]:
        return checked_settings(settings, OrtSettings).switches()

    @contextmanager
    def switched(self, switch: Switch) -> Iterator[None]:
        self._settings = self.runtime.settings.switched(switch)
        try:
            yield
        finally:
            self._settings = self.runtime.settings

    def can_keep_on_cpu(self) -> bool:
        return self.runtime.can_keep_on_cpu()

    def run_original(self, feeds: Mapping[str, Value], optimization: str | None = None) -> list[Value]:
        """With a level, in a new session. Without one, in the session that is kept, as a user's program keeps it."""
        if optimization:
            return self.runtime.run(None, self.original_model, feeds, optimization, False, self._settings.uncached())[0]
        if recalled := self._recalled_for(feeds):
            self.incidents.extend(recalled.incidents)
            first, *rest = recalled.results
            self._recalled = replace(recalled, results=rest, incidents=[])
            if isinstance(first, Failure):
                raise ProviderError(first)
            return first
        outputs = self._run_kept(feeds)
        self.history.add(self._label, feeds)
        return outputs

    def run_ahead(self, feeds: Mapping[str, Value], times: int) -> KeptRuns:
        past, how = PastRun(self._label, feeds), self.describe_kept_run(feeds)
        runs = KeptRuns(past, how, list(self.history.runs), self.first_users, self._take_incidents())
        for _ in range(times):
            try:
                outputs = self.run_original(feeds)
                if not (runs.results or self.incidents):
                    runs.outputs = outputs
                runs.results.append(outputs)
            except ProviderError as error:
                runs.results.append(error.failure)
        runs.incidents = self._take_incidents()
        return runs

    def _take_incidents(self) -> list[Failure]:
        taken = list(self.incidents)
        self.incidents.clear()
        return taken

    @contextmanager
    def recalling(self, runs: KeptRuns) -> Iterator[None]:
        now = self._label, self.history.runs, self.first_users
        self._recalled, self._label = runs, runs.run.label
        self.history.runs, self.first_users = list(runs.history), runs.first_users
        self.incidents.extend(runs.earlier_incidents)
        try:
            yield
        finally:
            self.incidents.extend(self._recalled.incidents)
            self._recalled, (self._label, self.history.runs, self.first_users) = None, now

    def _recalled_for(self, feeds: Mapping[str, Value]) -> KeptRuns | None:
        runs = self._recalled
        return runs if runs and runs.results and runs.run.has(feeds) else None

    def _run_kept(self, feeds: Mapping[str, Value]) -> list[Value]:
        self._require_same_data()  # a kept session may have mapped it
        if not self.runtime.is_loaded(WHOLE_MODEL):
            self._captured.clear()
        settings = self.runtime.settings.as_shipped()
        outputs, on_cpu = self.runtime.run(WHOLE_MODEL, self.original_model, feeds, self.optimization, False, settings)
        self._captured.add(_shapes(feeds))
        self.on_cpu = on_cpu or self.on_cpu
        return outputs

    def start_original(self, feeds: Mapping[str, Value], times: int) -> None:
        if not self.runtime.is_loaded(WHOLE_MODEL):
            self._captured.clear()
        settings = self.runtime.settings.as_shipped()
        if times := times - (len(recalled.results) if (recalled := self._recalled_for(feeds)) else 0):
            self.runtime.start_runs(WHOLE_MODEL, self.original_model(), feeds, self.optimization, settings, times)

    def run_after(self, earlier: Sequence[Mapping[str, Value]], feeds: Mapping[str, Value]) -> list[Value]:
        settings = self._settings.uncached()
        return self.runtime.run(None, self.original_model, feeds, self.optimization, False, settings, {}, earlier)[0]

    def describe_kept_run(self, feeds: Mapping[str, Value]) -> str:
        if recalled := self._recalled_for(feeds):
            return recalled.how
        if not self._settings.captures_graph:
            return "with IO binding" if self._settings.binding else ""
        if self.runtime.is_loaded(WHOLE_MODEL) and _shapes(feeds) in self._captured:
            return "as a replay of the graph that an earlier run captured"
        return "first to capture its graph, and then as a replay"

    @property
    def incidents(self) -> list[Failure]:
        return self.runtime.incidents

    def run_model(
        self, model: bytes | str, feeds: Mapping[str, Value], optimization: str, weights: Mapping[str, Value]
    ) -> list[Value]:
        return self.runtime.run(
            None, lambda: model, feeds, optimization, False, self._settings.for_sub_models(), weights
        )[0]

    def cpu_rejection(self, model: bytes | None = None, feeds: Mapping[str, Value] | None = None) -> Failure | None:
        return self.runtime.cpu_rejection(model or self.original_model(), feeds)

    def original_model(self) -> bytes | str:
        if _file_stamp(self._model) != self._file_stamp:
            raise changed_file(str(self._model))
        self._require_same_data()
        return self._model

    def _require_same_data(self) -> None:
        for file in self.data_files:
            file.require_same_on_disk()

    def optimized_operators(self, model: bytes) -> list[str] | None:
        """The op types of the optimized model. None for providers that compile it, whose result cannot be saved."""
        try:
            nodes = self.runtime.optimized(model, self.optimization).graph.node
        except ProviderError:
            return None
        return [node.op_type for node in nodes if not node.op_type.startswith("Memcpy")]


def _check_options(options: ProviderOptions) -> None:
    level, timeout = options.optimization, options.timeout
    if level not in OPTIMIZATION_LEVELS:
        raise InputError(f"optimization is {level!r}, but must be one of {listing(OPTIMIZATION_LEVELS)}.")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise InputError(f"timeout is {timeout!r}, but must be a number of seconds above 0, or None.")
    for argument, given in (("provider_options", options.provider_options), ("session_config", options.session_config)):
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise InputError(f"{argument} must map option names to values, and not be {given!r}.")


def _shapes(feeds: Mapping[str, Value]) -> Hashable:
    return frozenset((name, describe(value)) for name, value in feeds.items())


def _binary_model(model: ModelSource | None) -> bytes | str:
    """The model's bytes or path. onnxruntime reads no text format."""
    if isinstance(model, str | os.PathLike):
        if not is_text_model(path := Path(model).absolute()):
            return str(path)
        model = read_text_model(path)
        onnx.load_external_data_for_model(model, str(path.parent))
    try:
        return model.SerializeToString() if isinstance(model, onnx.ModelProto) else bytes(model or b"")
    except (EncodeError, ValueError) as error:
        raise ModelError(
            "onnxruntime cannot take a ModelProto of over 2 GB. Save it with external data, and pass its path."
        ) from error


def _file_stamp(model: bytes | str) -> tuple[int, int, int] | None:
    """Detects a change of the model's file, which onnxruntime reads itself to find the external data."""
    if isinstance(model, bytes) or not Path(model).exists():
        return None
    status = Path(model).stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
