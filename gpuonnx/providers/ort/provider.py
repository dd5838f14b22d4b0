"""Runs one node, a group of nodes or the whole model on an ONNX Runtime execution provider."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
from google.protobuf.message import EncodeError

from gpuonnx.errors import Failure, InputError, ModelError, ProviderError, Unsupported
from gpuonnx.graph.extract import LARGE, embeddable, external_weights, positional, sub_model
from gpuonnx.graph.graph import Graph, is_implicit
from gpuonnx.graph.io.external_data import DataFile, changed_file
from gpuonnx.graph.io.file_formats import is_text_model, read_text_model
from gpuonnx.graph.io.load import ModelSource
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import TypeChecker, oldest_equal_opset
from gpuonnx.graph.values import Value, describe, is_beyond_numpy, type_key
from gpuonnx.providers.ort.client import OrtRuntime
from gpuonnx.providers.ort.device_selection import CPU, full_precision_switch, short_name
from gpuonnx.providers.ort.profile import measure
from gpuonnx.providers.ort.scripts import OrtScripts
from gpuonnx.providers.ort.session_cache import WHOLE_MODEL
from gpuonnx.providers.ort.settings import OrtSettings
from gpuonnx.providers.wgpu.device.adapters import candidates, same_gpu
from gpuonnx.providers.wgpu.device.device import open_first
from gpuonnx.providers.wgpu.provider import WgpuProvider
from gpuonnx.runtime.environment.libraries import loaded_libraries
from gpuonnx.runtime.environment.packages import onnxruntime_packages, package_version
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.profiling.data import Measurement
from gpuonnx.runtime.provider.abilities import (
    OPTIMIZATION_LEVELS,
    Feeds,
    OffersSecondOpinion,
    Profiles,
    Progress,
    RunsWholeModels,
    Switch,
)
from gpuonnx.runtime.provider.base import Provider, ProviderOptions
from gpuonnx.runtime.provider.kernel_log import KernelLog
from gpuonnx.runtime.provider.templating import checked_settings
from gpuonnx.text import listing


@dataclass(frozen=True)
class HostTensor:
    """Tensors stay on the host between nodes, since each node is a model of its own."""

    value: Value
    constant: str = ""  # its name, if it is one

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


class OrtProvider(RunsWholeModels, Profiles, OffersSecondOpinion, OrtScripts):
    """A worker that has lost its device is started again and holds no tensors, so no loss is ever counted."""

    accepts = frozenset({"provider_options", "custom_op_libraries", "session_config", "python", "io_binding"})
    probes_with_constants = True
    second_opinion_name = "wgpu"

    def __init__(self, options: ProviderOptions) -> None:
        super().__init__(options)
        _check_options(options)
        self._model = _binary_model(options.model)
        self._file_stamp = _file_stamp(self._model)
        self.runtime = runtime = OrtRuntime(options)
        self._settings = runtime.settings  # of new sessions
        self._captured: set[Hashable] = set()  # the input shapes that the kept session has run
        self.name = f"ort:{short_name(runtime.selection.provider)}"
        self.device = f"{runtime.selection.device}, through onnxruntime {runtime.survey['version']}"
        self.placement = "cpu" if runtime.selection.provider == CPU else "gpu"
        self.full_precision_switch = full_precision_switch(self.name)
        self._types = TypeChecker()
        self._declined: dict[Hashable, str] = {}
        self.data_files: Sequence[DataFile] = ()  # the model's external data, which onnxruntime reads itself
        self._openers: dict[Hashable, tuple[str, str]] = {}
        self._label, self._keeps_sessions = "", True

    def begin(self, label: str) -> None:
        self._label, self.first_users = label, {}
        self._openers = {key: opener for key, opener in self._openers.items() if self.runtime.is_loaded(key)}

    def attach(self, graph: Graph) -> None:
        self.data_files = graph.data_files
        typed = [*graph.required_inputs, *(output for output in graph.declared_outputs if output.dtype is not None)]
        others = [each.name for each in typed if each.dtype is None or each.dtype.hasobject]
        if others and self._settings.binding:
            raise InputError(f"IO binding and graph capture take only numeric tensors, which {others[0]!r} is not.")

    def close(self) -> None:
        self.runtime.close()

    def environment(self) -> dict[str, Any]:
        adapter, pid = self.runtime.selection.wgpu_adapter, self.runtime.pid
        libraries = pid and loaded_libraries(pid)
        facts: dict[str, Any] = {"driver": adapter and adapter.driver} | ({"libraries": libraries} if libraries else {})
        if self.options.python:
            survey = self.runtime.survey
            facts |= {"python": survey["python"], "onnxruntime": onnxruntime_packages(survey["path"])}
            facts["the CPU reference's onnxruntime"] = package_version("onnxruntime")
        return facts

    def settings(self) -> dict[str, Any]:
        return dict(msgspec.json.decode(msgspec.json.encode(self.runtime.settings)))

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

    def open_second_opinion(self) -> tuple[Provider, bool]:
        known = self.runtime.selection.wgpu_adapter
        same = same_gpu(known) if known else []
        adapter = open_first(list(dict.fromkeys([*same, *candidates()]))).adapter
        return WgpuProvider(ProviderOptions("wgpu", adapter=adapter)), adapter in same

    def profile(
        self, graph: Graph, plan: Sequence[PlannedNode], cpu: Provider, series: Sequence[Feeds], progress: Progress
    ) -> list[Measurement]:
        return measure(self, self.runtime, self.original_model(), graph, plan, series)

    def upload(self, name: str, value: Value, constant: bool) -> HostTensor:
        if value is None or is_beyond_numpy(type_key(value)):
            raise Unsupported(f"onnxruntime's Python API cannot pass {name!r}, {describe(value)}")
        return HostTensor(value, name if constant else "")

    def download(self, handle: HostTensor) -> Value:
        return handle.value

    def execute(self, node: Node, inputs: Sequence[HostTensor | None], kernel_log: KernelLog) -> list[HostTensor]:
        values = [tensor and tensor.value for tensor in inputs]
        if any(map(is_beyond_numpy, self._types.output_dtypes(node, [type_key(value) for value in values]))):
            raise Unsupported("onnxruntime's Python API cannot return its output's type")
        alone = replace(positional(node), name=node.name)  # a provider's options may name nodes
        given = {name: value for name, value in zip(alone.reads, values, strict=True) if name}
        constants = _initializers(alone, inputs)
        # Layers repeat, and loading a model costs more than running it.
        settings = self._settings.for_sub_models()
        label = node.name if settings.provider_options or settings.session_config else ""
        contents = tuple((name, _identity(constant)) for name, constant in constants.items())
        key = label, is_implicit(node.name), node.signature, tuple(map(describe, values)), contents
        if key in self._declined:
            raise Unsupported(self._declined[key])
        external = external_weights({name: given[name] for name in constants})

        def model() -> bytes:
            outputs, opsets = [name for name in alone.outputs if name], {node.domain: oldest_equal_opset(node)}
            return sub_model([alone], given, constants, outputs, opsets=opsets, external=external).SerializeToString()

        feeds = {name: value for name, value in given.items() if name not in constants}
        if self._keeps_sessions:
            self._note_first_user(key, node)
        try:
            # Unoptimized, or onnxruntime might fold the node away on the CPU.
            kept = key if self._keeps_sessions else None
            results = iter(self.runtime.run(kept, model, feeds, "none", True, settings, external)[0])
        except Unsupported as reason:
            self._declined[key] = str(reason)
            raise
        except ProviderError as error:
            if not is_implicit(node.name):
                raise
            self._declined[key] = f"it is no node of the model, but added to unroll a loop, and it fails: {error}"
            raise Unsupported(self._declined[key]) from None
        return [HostTensor(next(results) if name else None) for name in node.outputs]

    def _note_first_user(self, key: Hashable, node: Node) -> None:
        """Record which run and node first used this session."""
        if not self.runtime.is_loaded(key):
            self._openers[key] = self._label, node.name
        elif self._openers[key] != (self._label, node.name):
            self.first_users[node.name] = self._openers[key]

    @contextmanager
    def in_new_sessions(self) -> Iterator[None]:
        """Within this, no node shares its session with an earlier one."""
        self._keeps_sessions = False
        try:
            yield
        finally:
            self._keeps_sessions = True

    def run_original(self, feeds: Mapping[str, Value], optimization: str | None = None) -> list[Value]:
        """With a level, in a new session. Without one, in the session that is kept, as a user's program keeps it."""
        if optimization:
            return self.runtime.run(None, self.original_model, feeds, optimization, False, self._settings.uncached())[0]
        self._require_same_data()  # a kept session may have mapped it
        if not self.runtime.is_loaded(WHOLE_MODEL):
            self._captured.clear()
        settings = self.runtime.settings.as_shipped()
        outputs, on_cpu = self.runtime.run(WHOLE_MODEL, self.original_model, feeds, self.optimization, False, settings)
        self._captured.add(_shapes(feeds))
        self.on_cpu = on_cpu or self.on_cpu
        self.history.add(self._label, feeds)
        return outputs

    def run_after(self, earlier: Sequence[Mapping[str, Value]], feeds: Mapping[str, Value]) -> list[Value]:
        settings = self._settings.uncached()
        return self.runtime.run(None, self.original_model, feeds, self.optimization, False, settings, {}, earlier)[0]

    def describe_kept_run(self, feeds: Mapping[str, Value]) -> str:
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


def _initializers(node: Node, inputs: Sequence[HostTensor | None]) -> dict[str, HostTensor]:
    """Weights stay initializers: providers pack them, and choose other kernels for them."""
    constants = {name: x for name, x in zip(node.reads, inputs, strict=True) if x and x.constant}
    return {name: constants[name] for name in sorted(embeddable({name: x.value for name, x in constants.items()}))}


def _identity(constant: HostTensor) -> Hashable:
    """Small constants are compared by content, so that repeated layers share a session."""
    value = constant.value
    is_small = isinstance(value, np.ndarray) and not value.dtype.hasobject and value.nbytes < LARGE
    return value.tobytes() if is_small else constant.constant


def _file_stamp(model: bytes | str) -> tuple[int, int, int] | None:
    """Detects a change of the model's file, which onnxruntime reads itself to find the external data."""
    if isinstance(model, bytes) or not Path(model).exists():
        return None
    status = Path(model).stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
