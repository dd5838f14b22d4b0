"""Runs onnxruntime in a worker process, which is restarted whenever it may be damaged."""

import importlib.util
import json
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np
import onnx

from gpuonnx.errors import Cause, Failure, ProviderError, Unsupported
from gpuonnx.graph.values import Value
from gpuonnx.providers.ort.device_selection import DeviceSelection, choose, install_advice, short_name
from gpuonnx.providers.ort.process import Worker
from gpuonnx.providers.ort.session_cache import SessionCache
from gpuonnx.providers.ort.settings import BY_NAME, OrtSettings
from gpuonnx.runtime.provider.abilities import Switch
from gpuonnx.runtime.provider.base import ProviderOptions

T = TypeVar("T")

_PROBE = '<ir_version: 8, opset_import: ["": 13]> probe (float[4] x) => (float[4] y) { [probe] y = Relu(x) }'
_ON_CPU = "fallback to CPU EP has been explicitly disabled"
_NO_KERNEL = re.compile("Could not find an implementation|Provider type for .* is not set")
_REASON = re.compile(r"(?=.*\bnode\b).*(not found|not supported|unsupported|fall.?back to)", re.IGNORECASE)


class OrtRuntime:
    def __init__(self, options: ProviderOptions) -> None:
        name, self._python = options.name, options.python
        if not self._python and not importlib.util.find_spec("onnxruntime"):
            raise ProviderError(f"The provider {name!r} needs onnxruntime, which is missing. {install_advice(name)}")
        self._is_fresh = True
        self.incidents: list[Failure] = []  # failures that a new worker did not repeat
        try:
            self.survey = self._new_worker()
            self.selection = choose(name, options.adapter, options.provider_options, self.survey)
            self.settings = _settings(options, self.selection)
            self._start()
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
        return self._worker.alive and self._sessions.worker is self._worker and key in self._sessions

    def close(self) -> None:
        self._worker.close()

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
            on_cpu = [] if key in self._sessions else _load(worker, key, model(), weights, level, gpu_only, settings)
            unloaded = [key] if key is None else self._sessions.keep(key, sum(w.nbytes for w in weights.values()))
            for other in earlier:
                worker.call("run", key, dict(other), [])
            return worker.call("run", key, dict(feeds), unloaded), on_cpu

        return self._with_retry(attempt, keeps_model=key is not None)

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
    ) -> tuple[onnx.ModelProto | None, list[tuple[str, list[str]]], list[dict[str, Any]], list[str]]:
        """The optimized model or else the partitions, the events of a run on each of the feeds, and the verbose log.

        `folder` holds the external data of a model that is given as bytes.
        """
        settings = replace(self.settings.uncached(), io_binding=False)
        for switch in settings.switches():
            if not switch.is_for_sub_models:  # a replay leaves no events, and a ban on fallback no placements
                settings = settings.switched(switch)
        arguments = model, folder, level, [dict(feeds) for feeds in series], _setup(settings)
        optimized, partitions, events = self._with_retry(lambda worker: worker.call("profile", *arguments))
        try:
            saved = None if optimized is None else onnx.load_model_from_string(optimized)
            return saved, partitions, json.loads(events, strict=False), self._worker.log()
        except ValueError as error:
            raise ProviderError(f"onnxruntime wrote a profile that is not valid JSON: {error}") from error

    def _with_retry(self, attempt: Callable[[Worker], T], keeps_model: bool = False) -> T:
        """A failure counts only in a new worker: what ran before may have left the memory or the device broken."""
        earlier = None
        while True:
            if not (self._worker.alive and self._sessions.worker is self._worker):  # or its start was interrupted
                self._new_worker()
                self._start()
            was_fresh, self._is_fresh = self._is_fresh, False
            try:
                self._sessions.sweep(before_uncached_model=not keeps_model)
                result = attempt(self._worker)
            except ProviderError as error:
                self.close()
                if was_fresh or error.cause == Cause.HANG:
                    raise
                earlier = error.failure
            else:
                self.incidents += [earlier] if earlier else []
                return result

    def _new_worker(self) -> Any:
        """Returns its survey of onnxruntime."""
        try:
            self._worker = Worker(self._python)
            survey = self._worker.call("survey")
        except Exception as error:  # a program that is not Python may answer with anything
            if not self._python:
                raise
            raise ProviderError(f"{self._python} cannot load onnxruntime: {error}") from None
        self._pid: int = survey["pid"]  # not the child's own: in a Windows venv, that is a launcher
        return survey

    def _start(self) -> None:
        provider, settings = self.settings.provider, self.settings.for_sub_models()
        try:
            arguments = _setup(settings), self.selection.plugin_device, settings.custom_op_libraries, _probe()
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


def _setup(settings: OrtSettings) -> dict[str, Any]:
    return {"providers": settings.providers, "config": settings.session_config, "binding": settings.binding}


def _load(
    worker: Worker,
    key: Hashable,
    model: bytes | str,
    weights: Mapping[str, Value],
    level: str,
    gpu_only: bool,
    settings: OrtSettings,
) -> list[str]:
    arguments = key, model, dict(weights), level, gpu_only, _setup(settings)
    try:
        return list(worker.call("load", *arguments))
    except ProviderError as error:
        if gpu_only and _NO_KERNEL.search(str(error)):
            raise Unsupported(f"onnxruntime has no kernel for it on any provider: {error}") from None
        if not gpu_only or _ON_CPU not in str(error):
            raise ProviderError(replace(error.failure, while_loading=True)) from None
    with suppress(ProviderError):  # only the verbose log says why
        worker.call("load", *arguments, True)
    lines = [line for line in worker.log() if _REASON.match(line) and _ON_CPU not in line] if worker.alive else []
    reason = re.sub(r",? ?node name:.*", "", lines[0]) if lines else "its log gives no reason"
    raise Unsupported(f"onnxruntime places it on the CPU: {reason[:200]}")
