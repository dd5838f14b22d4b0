"""Runs that a worker starts before anyone asks for their results."""

from collections.abc import Hashable, Mapping
from typing import Any

from gpuonnx.errors import Failure
from gpuonnx.graph.values import Value
from gpuonnx.providers.ort.process import Worker
from gpuonnx.runtime.provider.history import PastRun


class EarlyRuns:
    def __init__(self, worker: Worker, key: Hashable, load: Any, feeds: Mapping[str, Value], times: int) -> None:
        """`load` holds the arguments that load the model, unless the worker has it."""
        worker.request("load_and_run", key, load, dict(feeds), times)
        self.key, self._run = key, PastRun("", feeds)
        self._worker: Worker | None = worker  # while its reply is due
        self.results: list[tuple[list[Value], list[str]]] = []
        self.failure: Failure | None = None

    def wait(self) -> bool:
        """Take the worker's reply, which must come before any other request. Returns whether one was due."""
        worker, self._worker = self._worker, None
        if worker and worker.close.alive:
            self.results = worker.reply()
            return True
        return False

    def are_for(self, key: Hashable, feeds: Mapping[str, Value]) -> bool:
        return key == self.key and self._run.has(feeds)
