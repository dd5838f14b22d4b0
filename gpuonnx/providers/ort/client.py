"""Runs onnxruntime in a worker process, which is restarted whenever it may be damaged."""

import importlib.util
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx

from gpuonnx.errors import Cause, Failure, ProviderError
from gpuonnx.graph.values import Value
from gpuonnx.providers.ort.device_selection import DeviceSelection, choose, install_advice, prepare_choice, short_name
from gpuonnx.providers.ort.early_runs import EarlyRuns
from gpuonnx.providers.ort.loading import load_model
from gpuonnx.providers.ort.process import Worker
from gpuonnx.providers.ort.session_cache import SessionCache
from gpuonnx.providers.ort.settings import BY_NAME, OrtSettings
from gpuonnx.runtime.provider.abilities import Switch
from gpuonnx.runtime.provider.base import ProviderOptions

T = TypeVar("T")

_PROBE = '<ir_version: 8, opset_import: ["": 13]> probe (float[4] x) => (float[4] y) { [probe] y = Relu(x) }'


class ProfiledRuns(NamedTuple):
    optimized: onnx.ModelProto | None  # None if it holds compiled nodes
    partitions: list[tuple[str, list[str]]]  # in that case, each one's provider and nodes
    events: list[dict[str, Any]]
    log: list[str]
    gpu_work: list[tuple[Any, ...]] | str  # or why CUPTI could not record it; empty on other providers


class OrtRuntime:
    def __init__(self, options: ProviderOptions) -> None:
        name, self._python = options.name, options.python
        if not self._python and not importlib.util.find_spec("onnxruntime"):
            raise ProviderError(f"The provider {name!r} needs onnxruntime, which is missing. {install_advice(name)}")
        self._is_fresh, self._keeps_stretches = True, True
        self._early: EarlyRuns | None = None
        self.incidents: list[Failure] = []  # failures that a new worker did not repeat
        try:
            self.survey = self._new_worker(meanwhile=partial(prepare_choice, name))
            self.selection = choose(name, options.adapter, options.provider_options, self.survey)
            self.settings = _settings(options, self.selection)
            self._start()
            if (device_id := self.selection.unnamed_cuda_device) is not None:
                self.selection = self.selection.named(self._worker.call("cuda_device_name", device_id))
            if self.settings.binding:
                self._require_binding()
        except BaseException:
            if hasattr(self, "_worker"):
                self.close()
            raise

    @property
    def pid(self) -> int | None:
        return self._pid if self._worker.alive else None

    def is_loaded(self, key: Hashable) -> bool:
        return self._is_running and key in self._sessions

    @property
    def _is_running(self) -> bool:
        """False too for a worker whose start was interrupted."""
        return self._worker.alive and self._sessions.worker is self._worker

    def close(self) -> None:
        self._worker.close()

    def begin_run(self) -> None:
        self._collect_early_runs()
        self._early = None
        self._sessions.begin_run()

    def start_runs(
        self,
        key: Hashable,
        model: bytes | str,
        feeds: Mapping[str, Value],
        level: str,
        settings: OrtSettings,
        times: int,
    ) -> None:
        """Begin what this many calls of `run` will ask for, and return at once."""
        if self._is_running and not self._early:
            load: object = None if key in self._sessions else (model, {}, level, False, settings.for_worker())
            with suppress(ProviderError):
                self._early, self._is_fresh = EarlyRuns(self._worker, key, load, feeds, times), False

    def _collect_early_runs(self) -> None:
        if early := self._early:
            try:
                if early.wait():
                    self._sessions.keep(early.key, 0)
            except ProviderError as error:
                early.failure = self._incident(error)

    def run(
        self,
        key: Hashable,
        model: Callable[[], bytes | str],
        feeds: Mapping[str, Value],
        level: str,
        gpu_only: bool,
        settings: OrtSettings,
        weights: Mapping[str, Value] = MappingProxyType({}),
        earlier: Sequence[Mapping[str, Value]] = (),
    ) -> tuple[list[Value], list[str]]:
        """The outputs and, if the model had to be loaded, the nodes on the CPU. A key of None is not kept loaded.

        With `gpu_only`, raises Unsupported if onnxruntime would put any node on the CPU. `weights` holds the data
        of initializers that the model marks as external. The `earlier` feeds are run first, in the same session.
        """

        def attempt(worker: Worker) -> tuple[list[Value], list[str]]:
            on_cpu = (
                [] if key in self._sessions else load_model(worker, key, model(), weights, level, gpu_only, settings)
            )
            self._sessions.keep(key, sum(weight.nbytes for weight in weights.values()))
            for other in earlier:
                worker.call("run", key, dict(other), [])
            return worker.call("run", key, dict(feeds), self._sessions.take_evicted()), on_cpu

        self._collect_early_runs()
        early, failure = self._early, None
        if early and early.are_for(key, feeds):
            failure, early.failure = early.failure, None
            if early.results:
                return early.results.pop(0)
        return self._with_retry(attempt, keeps_model=key is not None, earlier=failure)

    def load_stretch(
        self, key: Hashable, model: bytes, weights: Mapping[str, Value], settings: OrtSettings
    ) -> list[tuple[str, bool]]:
        """Returns whether each node is on the device. A failure is not tried again: it only splits the stretch."""
        return list(
            self._attempt(lambda worker: worker.call("load_stretch", key, model, dict(weights), settings.for_worker()))
        )

    def run_stretch(self, key: Hashable, feeds: Mapping[str, Value], nbytes: int, may_stay: bool) -> list[Value]:
        self._sessions.keep_stretch(key, nbytes, may_stay and self._keeps_stretches)
        return list(self._attempt(lambda worker: worker.call("run", key, dict(feeds), self._sessions.take_evicted())))

    def cpu_rejection(self, model: bytes | str, feeds: Mapping[str, Value] | None = None) -> Failure | None:
        """Why onnxruntime's CPU provider refuses to load the model, or to run it on the feeds."""
        try:
            self._with_retry(lambda worker: worker.call("try_on_cpu", model, None if feeds is None else dict(feeds)))
        except ProviderError as error:
            return error.failure if error.cause == Cause.PROVIDER_ERROR else None
        return None

    def optimized(self, model: bytes, level: str) -> onnx.ModelProto:
        return onnx.load_model_from_string(self._with_retry(lambda worker: worker.call("optimized", model, level)))

    def profile(
        self, model: bytes | str, folder: str, level: str, series: Sequence[Mapping[str, Value]]
    ) -> ProfiledRuns:
        """A run on each of the feeds. `folder` holds the external data of a model that is given as bytes."""
        settings = replace(self.settings.uncached(), io_binding=False)
        for switch in settings.switches():
            if not switch.is_for_sub_models:  # a replay leaves no events, and a ban on fallback no placements
                settings = settings.switched(switch)
        arguments = model, folder, level, [dict(feeds) for feeds in series], settings.for_worker()
        optimized, partitions, events, work = self._with_retry(lambda worker: worker.call("profile", *arguments))
        try:
            saved = None if optimized is None else onnx.load_model_from_string(optimized)
            return ProfiledRuns(saved, partitions, json.loads(events, strict=False), self._worker.log(), work)
        except ValueError as error:
            raise ProviderError(f"onnxruntime wrote a profile that is not valid JSON: {error}") from error

    def _with_retry(
        self, attempt: Callable[[Worker], T], keeps_model: bool = False, earlier: Failure | None = None
    ) -> T:
        """A failure counts only in a new worker: what ran before may have left the memory or the device broken."""
        while True:
            was_fresh = self._prepare()
            try:
                result = self._attempt(attempt, keeps_model)
            except ProviderError as error:
                if was_fresh or error.cause == Cause.HANG:
                    raise
                earlier = self._incident(error)
            else:
                self.incidents += [earlier] if earlier else []
                return result

    def _prepare(self) -> bool:
        """Have a worker that is ready for a request. Returns whether it is new."""
        self._collect_early_runs()
        if not self._is_running:
            self._new_worker()
            self._start()
        return self._is_fresh

    def _attempt(self, attempt: Callable[[Worker], T], keeps_model: bool = True) -> T:
        self._prepare()
        self._is_fresh = False
        try:
            self._sessions.sweep(before_uncached_model=not keeps_model)
            return attempt(self._worker)
        except ProviderError as error:
            self._incident(error)
            raise

    def _incident(self, error: ProviderError) -> Failure | None:
        """End the worker. Returns the failure, unless the kept stretches may have caused it by filling the device."""
        self.close()
        is_ours = error.cause == Cause.OUT_OF_MEMORY and bool(self._sessions.stretches)
        self._keeps_stretches &= not is_ours
        return None if is_ours else error.failure

    def _new_worker(self, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """Returns its survey of onnxruntime."""
        try:
            self._worker = Worker(self._python)
            self._worker.request("survey")
            meanwhile()
            survey = self._worker.reply()
        except Exception as error:  # a program that is not Python may answer with anything
            if not self._python:
                raise
            raise ProviderError(f"{self._python} cannot load onnxruntime: {error}") from None
        self._pid: int = survey["pid"]  # not the child's own: in a Windows venv, that is a launcher
        return survey

    def _start(self) -> None:
        provider, settings = self.settings.provider, self.settings.for_sub_models()
        try:
            arguments = settings.for_worker(), self.selection.plugin_device, settings.custom_op_libraries, _probe()
            if provider in self._worker.call("start", *arguments):
                self._worker.timeout, self._is_fresh = settings.timeout, True
                self._sessions = SessionCache(self._worker, needs_sweeping=short_name(provider) == "webgpu")
                return
            cause = " ".join(self._worker.log()[-3:]) or "onnxruntime fell back to the CPU."
        except ProviderError as error:
            cause = str(error)
        self.close()
        raise ProviderError(f"{provider} fails to start: {cause}\n`gpuonnx doctor` checks the drivers and libraries.")

    def _require_binding(self) -> None:
        """Where IO binding itself is broken, every model would be blamed for it."""
        values, settings = (
            np.array([1, -2, 3, -4], np.float32),
            replace(self.settings.for_sub_models(), io_binding=True),
        )
        try:
            outputs = self.run(None, _probe, {"x": values}, "none", False, settings)[0]
            cause = "" if np.array_equal(outputs[0], np.maximum(values, 0)) else "its outputs are wrong"
        except ProviderError as error:
            cause = str(error)
        if cause:
            raise ProviderError(f"IO binding does not work with {settings.provider} here, even for one Relu: {cause}")

    def can_keep_on_cpu(self) -> bool:
        """onnxruntime 1.24 ignores the entries for it, and so may a provider."""
        settings = self.settings.for_sub_models().switched(Switch("", {BY_NAME: "cpu(probe)"}))
        return bool(self.run(None, _probe, {"x": np.zeros(4, np.float32)}, "none", False, settings)[1])


def _probe() -> bytes:
    return bytes(onnx.parser.parse_model(_PROBE).SerializeToString())


def _settings(options: ProviderOptions, selection: DeviceSelection) -> OrtSettings:
    plugin, rank = selection.plugin or ("", None)
    return OrtSettings(
        selection.providers,
        rank,
        plugin,
        options.optimization,  # type: ignore[arg-type]
        list(options.custom_op_libraries),
        options.timeout,
        {key: str(int(x) if isinstance(x, bool) else x) for key, x in options.session_config.items()},
        options.python,
        options.io_binding,
    )
