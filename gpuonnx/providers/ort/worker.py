"""The child process that hosts onnxruntime, which may crash it. It imports no gpuonnx, so it restarts quickly."""

import ctypes
import importlib
import locale
import os
import pkgutil
import platform
import queue
import re
import runpy
import signal
import sys
import tempfile
import threading
from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_OLDEST = 1, 24  # onnxruntime-directml stops there
_CPU = "CPUExecutionProvider"
_VERBOSE, _ERRORS = 0, 3
_NO_CRASH_DIALOGS = 0x8003
_PLUGINS = re.compile(r"onnxruntime_(ep_\w+|qnn)")

Setup = dict[str, Any]  # a session's "providers" with their options, its "config" entries and its IO "binding"


class Runtime:
    """Each public method is a request that the session may make."""

    def __init__(self) -> None:
        self._sessions: dict[Hashable, Any] = {}
        self._plugin_devices: list[Any] = []
        self._setup: Setup = {}  # of sessions that are given none
        self._libraries: list[str] = []
        self._probe: Any = None
        self._cupti: Any = None

    def survey(self) -> dict[str, Any]:
        """Load onnxruntime and the installed plugin packages, and report what they offer."""
        ort = self._ort = runpy.run_path(str(Path(__file__).parents[1] / "ort_import.py"))["import_onnxruntime"]()
        if tuple(map(int, re.findall(r"\d+", ort.__version__)[:2])) < _OLDEST:
            oldest = ".".join(map(str, _OLDEST))
            raise RuntimeError(f"onnxruntime {ort.__version__} is too old. Its providers need {oldest} or later.")
        ort.set_default_logger_severity(_ERRORS)
        plugins, broken = {}, []
        for found in pkgutil.iter_modules():
            if _PLUGINS.fullmatch(found.name):
                try:
                    plugin = importlib.import_module(found.name)
                    # Some plugins call their provider by the name that they are registered under.
                    ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
                    plugins[plugin.get_ep_name()] = found.name
                except Exception as error:
                    broken.append(f"{found.name} cannot be loaded: {error}")
        self._devices = list(ort.get_ep_devices())
        return {
            "pid": os.getpid(),
            "python": platform.python_version(),
            "path": sys.path,
            "machine": platform.machine().lower(),
            "version": ort.__version__,
            "built_for": ort.get_device(),
            "available": list(dict.fromkeys([*ort.get_available_providers(), *plugins])),
            "known": ort.get_all_providers(),
            "plugins": plugins,
            "broken": broken,
            "devices": [_facts(device) for device in self._devices],
        }

    def start(self, setup: Setup, device: int | None, libraries: list[str], probe: bytes) -> list[str]:
        """Returns the providers that came up. `device` picks one of the survey's, for a plugin."""
        self._setup, self._libraries = setup, libraries
        self._plugin_devices = [] if device is None else [self._devices[device]]
        if _uses_cuda(setup):
            self._ort.preload_dlls()  # the user's own process may have them from importing torch
        # It stays open, because providers drop their device and compiled shaders with their last session.
        self._probe = self._session(probe, self._options("none"))
        self._probe.run(None, {"x": np.zeros(4, np.float32)})
        return list(self._probe.get_providers())

    def cuda_device_name(self, device_id: int) -> str:
        """From the driver, since onnxruntime discovers no GPU in a container. Empty if that fails."""
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        failed = driver.cuDeviceGet(ctypes.byref(device), device_id) or driver.cuDeviceGetName(name, len(name), device)
        return "" if failed else name.value.decode()

    def load(
        self,
        key: Hashable,
        model: bytes | str,
        weights: dict[str, Any],
        level: str,
        gpu_only: bool,
        setup: Setup | None = None,
        verbose: bool = False,
    ) -> list[str]:
        """Returns the names of the nodes that onnxruntime leaves on the CPU."""
        options = self._options(level, setup, is_one_of_many=gpu_only)
        if gpu_only:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.log_severity_level = _VERBOSE if verbose else _ERRORS
        placed = self._load(key, model, weights, options, setup)
        nodes = [node for node, provider in placed if provider == _CPU]
        return [node.name or f"unnamed {node.op_type} {at}" for at, node in enumerate(nodes, 1)]

    def load_stretch(
        self, key: Hashable, model: bytes, weights: dict[str, Any], setup: Setup
    ) -> list[tuple[str, bool]]:
        """Returns the name of each node that onnxruntime will run, and whether that is on the device."""
        options = self._options("none", setup, is_one_of_many=True)
        options.enable_mem_pattern = False
        self._sessions.pop(key, None)
        return [(node.name, provider != _CPU) for node, provider in self._load(key, model, weights, options, setup)]

    def _load(
        self, key: Hashable, model: bytes | str, weights: dict[str, Any], options: Any, setup: Setup | None
    ) -> list[tuple[Any, str]]:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        values = [self._ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(data)) for data in weights.values()]
        if values:
            options.add_external_initializers(list(weights), values)
        session = self._sessions[key] = self._session(model, options, setup)
        session.gpuonnx_weights = values  # some versions keep using their memory
        parts = session.get_provider_graph_assignment_info()
        return [(node, part.ep_name) for part in parts for node in part.get_nodes()]

    def run(self, key: Hashable, feeds: dict[str, Any], then_unload: list[Hashable]) -> list[Any]:
        outputs = list(self._sessions[key].run(None, feeds))
        for other in then_unload:
            del self._sessions[other]
        return outputs

    def load_and_run(
        self, key: Hashable, load: tuple[Any, ...] | None, feeds: dict[str, Any], times: int
    ) -> list[tuple[list[Any], list[str]]]:
        """One request for all of it, since a worker that is loading reads no further request."""
        on_cpu = self.load(key, *load) if load else []
        return [(self.run(key, feeds, []), on_cpu) for _ in range(times)]

    def try_on_cpu(self, model: bytes | str, feeds: dict[str, Any] | None) -> None:
        options = self._ort.SessionOptions()
        options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for library in self._libraries:
            options.register_custom_ops_library(library)
        session = self._ort.InferenceSession(model, options, providers=[_CPU])
        if feeds is not None:
            session.run(None, feeds)

    def optimized(self, model: bytes, level: str) -> bytes:
        options = self._options(level)
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
            self._session(model, options)
            return Path(options.optimized_model_filepath).read_bytes()

    def profile(
        self, model: bytes | str, data: str, level: str, series: list[dict[str, Any]], setup: Setup
    ) -> tuple[bytes | None, list[tuple[str, list[str]]], str, list[tuple[Any, ...]] | str]:
        """Runs each of the feeds. Returns the optimized model without its large weights, and the profile's JSON.

        Last comes the GPU's work on CUDA, or why CUPTI cannot record it.

        A model with compiled nodes cannot be saved. In its place come each partition's provider and node names.
        """
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            saved = Path(folder, "optimized.onnx")

            def load(entry: str, value: str, path: str = "") -> Any:
                options = self._options(level, setup)
                options.enable_profiling, options.log_severity_level = True, _VERBOSE
                options.optimized_model_filepath, options.profile_file_prefix = path, str(Path(folder, "profile"))
                options.add_session_config_entry(entry, value)
                if data and isinstance(model, bytes):
                    options.add_session_config_entry("session.model_external_initializers_file_folder_path", data)
                return self._session(model, options, setup)

            try:
                session = load("session.optimized_model_external_initializers_file_name", "weights", str(saved))
                optimized, parts = saved.read_bytes(), []
            except Exception as error:
                if "contains compiled nodes" not in str(error):
                    raise
                session = load("session.record_ep_graph_assignment_info", "1")
                optimized, parts = None, session.get_provider_graph_assignment_info()
            partitions = [(part.ep_name, [node.name for node in part.get_nodes()]) for part in parts]
            work = self._run_recorded(session, series, _uses_cuda(setup))
            events = Path(session.end_profiling()).read_text(encoding="utf-8", errors="replace")
            return optimized, partitions, events, work

    def _run_recorded(self, session: Any, series: list[dict[str, Any]], on_cuda: bool) -> list[tuple[Any, ...]] | str:
        obstacle = ""
        with ExitStack() as stack:
            if on_cuda:
                try:
                    self._cupti = self._cupti or runpy.run_path(str(Path(__file__).with_name("cupti.py")))["Cupti"]()
                    stack.enter_context(self._cupti.recording())
                except OSError as error:
                    obstacle = str(error)
            for feeds in series:
                session.run(None, feeds)
        try:
            return self._cupti.work(session.get_profiling_start_time_ns()) if on_cuda and not obstacle else obstacle
        except OSError as error:
            return str(error)

    def _options(self, level: str, setup: Setup | None = None, is_one_of_many: bool = False) -> Any:
        options, setup = self._ort.SessionOptions(), setup or self._setup
        provider, provider_options = setup["providers"][0]
        options.graph_optimization_level = getattr(self._ort.GraphOptimizationLevel, _LEVELS[level])
        for key, value in setup["config"].items():
            options.add_session_config_entry(key, value)
        if is_one_of_many:  # or each would leave a thread spinning on every core, and keep an arena
            options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
        if provider == "DmlExecutionProvider":
            options.enable_mem_pattern = False
            options.execution_mode = self._ort.ExecutionMode.ORT_SEQUENTIAL
        for library in self._libraries:
            options.register_custom_ops_library(library)
        if self._plugin_devices:
            options.add_provider_for_devices(self._plugin_devices, provider_options)
        return options

    def _session(self, model: bytes | str, options: Any, setup: Setup | None = None) -> Any:
        setup = setup or self._setup
        providers = None if self._plugin_devices else setup["providers"]
        # With its fallback on, onnxruntime answers a provider's failure by quietly using the CPU.
        session = self._ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
        if not setup["binding"]:
            return session
        return runpy.run_path(str(Path(__file__).with_name("io_binding.py")))["BoundSession"](
            session, *setup["binding"]
        )


def _uses_cuda(setup: Setup) -> bool:
    return any(name == "CUDAExecutionProvider" for name, _ in setup["providers"])


def _facts(listed: Any) -> dict[str, Any]:
    device = listed.device
    return {
        "provider": listed.ep_name,
        "options": dict(listed.ep_options),
        "name": device.metadata.get("Description", ""),
        "vendor": device.vendor,
        "type": device.type.name,
        "ids": (device.vendor_id, device.device_id),
    }


def main() -> None:
    # Libraries print to stdout, and on Windows they block on a stdin that another thread is reading.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the session decides what an interrupt means
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_CRASH_DIALOGS)
    wire = runpy.run_path(str(Path(__file__).with_name("wire.py")))
    pending: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        """On a thread of its own, so that even a hung worker ends when its session's process does."""
        try:
            while True:
                pending.put(wire["receive"](requests))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    runtime = Runtime()
    while True:
        method, arguments = pending.get()
        try:
            reply = True, getattr(runtime, method)(*arguments)
        except UnicodeDecodeError as error:  # Windows words its part of an error in the user's code page
            reply = False, error.object.decode(locale.getencoding(), errors="replace")
        except Exception as error:
            reply = False, str(error) or type(error).__name__
        wire["send"](replies, reply)


if __name__ == "__main__":
    main()
