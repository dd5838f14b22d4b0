"""The provider that runs nodes on an ONNX Runtime execution provider, alone or in stretches."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import msgspec

from gpuonnx.errors import ProviderError, Unsupported
from gpuonnx.graph.extract import embeddable, external_weights, positional, sub_model
from gpuonnx.graph.graph import Graph, is_implicit
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import TypeChecker, oldest_equal_opset
from gpuonnx.graph.values import DType, Value, describe, is_beyond_numpy, type_key
from gpuonnx.providers.ort.device_selection import CPU, full_precision_switch, short_name
from gpuonnx.providers.ort.loading import NoKernel
from gpuonnx.providers.ort.profile import measure
from gpuonnx.providers.ort.scripts import OrtScripts
from gpuonnx.providers.ort.stretches import LoadedStretch, StretchModel, constant_identity, on_device
from gpuonnx.providers.ort.whole_model import OrtWholeModel
from gpuonnx.providers.wgpu.device.adapters import candidates, same_gpu
from gpuonnx.providers.wgpu.device.device import open_first
from gpuonnx.providers.wgpu.provider import WgpuProvider
from gpuonnx.runtime.environment.libraries import loaded_libraries
from gpuonnx.runtime.environment.packages import onnxruntime_packages, package_version
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.profiling.data import Measurement
from gpuonnx.runtime.provider.abilities import (
    Feeds,
    OffersSecondOpinion,
    Profiles,
    Progress,
    RunsStretches,
)
from gpuonnx.runtime.provider.base import Provider, ProviderOptions
from gpuonnx.runtime.provider.kernel_log import KernelLog


@dataclass(frozen=True)
class HostTensor:
    """Tensors stay on the host between nodes, since each node is a model of its own."""

    value: Value
    constant: str = ""  # its name, if it is one

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


class OrtProvider(OrtWholeModel, RunsStretches, Profiles, OffersSecondOpinion, OrtScripts):
    """A worker that has lost its device is started again and holds no tensors, so no loss is ever counted."""

    accepts = frozenset({"provider_options", "custom_op_libraries", "session_config", "python", "io_binding"})
    probes_with_constants = True
    second_opinion_name = "wgpu"

    def __init__(self, options: ProviderOptions) -> None:
        super().__init__(options)
        runtime = self.runtime
        self.name = f"ort:{short_name(runtime.selection.provider)}"
        self.device = f"{runtime.selection.device}, through onnxruntime {runtime.survey['version']}"
        self.placement = "cpu" if runtime.selection.provider == CPU else "gpu"
        self.full_precision_switch = full_precision_switch(self.name)
        self._node_settings = runtime.settings.for_sub_models()
        self._types = TypeChecker()
        self._declined: dict[Hashable, str] = {}
        self._openers: dict[Hashable, tuple[str, str]] = {}
        self._stretches: dict[Hashable, LoadedStretch] = {}
        self._keeps_sessions = True

    def begin(self, label: str) -> None:
        self._label, self.first_users = label, {}
        self.runtime.begin_run()
        self._stretches = {key: kept for key, kept in self._stretches.items() if self.runtime.is_loaded(kept.key)}
        self._openers = {key: opener for key, opener in self._openers.items() if self.runtime.is_loaded(key)}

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
        settings = self._node_settings
        contents = tuple(
            (name, constant_identity(constant.constant, constant.value)) for name, constant in constants.items()
        )
        key = self._names([node]), is_implicit(node.name), node.signature, tuple(map(describe, values)), contents
        kind = node.signature, tuple(map(type_key, values))
        if known := self._declined.get(kind) or self._declined.get(key):
            raise Unsupported(known)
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
            self._declined[kind if isinstance(reason, NoKernel) else key] = str(reason)
            raise
        except ProviderError as error:
            if not is_implicit(node.name):
                raise
            self._declined[key] = f"it is no node of the model, but added to unroll a loop, and it fails: {error}"
            raise Unsupported(self._declined[key]) from None
        return [HostTensor(next(results) if name else None) for name in node.outputs]

    def can_pass(self, dtype: DType) -> bool:
        return not is_beyond_numpy(dtype)

    def run_stretch(
        self, nodes: Sequence[Node], given: Feeds, constants: Collection[str], nbytes: int
    ) -> tuple[dict[str, Value], list[Node]]:
        model, names = StretchModel(nodes, given, constants), [node.name for node in nodes]
        stretch = self._stretches.setdefault((model.key, self._names(nodes)), LoadedStretch(model.fixed_inputs()))
        if not self._keeps_sessions:
            stretch = LoadedStretch(dict(stretch.inputs))
        if stretch.open_shapes(model.feeds) or not self.runtime.is_loaded(stretch.key):
            serialized = model.serialized(stretch.inputs)
            placed = self.runtime.load_stretch(stretch.key, serialized, model.weights, self._node_settings)
            stretch.names, stretch.label, stretch.on_device = names, self._label, on_device(names, placed)
        elif (stretch.label, stretch.names) != (self._label, names):
            self.first_users |= {name: (stretch.label, first) for name, first in zip(names, stretch.names, strict=True)}
        results = self.runtime.run_stretch(stretch.key, model.feeds, nbytes, self._keeps_sessions)
        return dict(zip(model.made, results, strict=True)), list(compress(nodes, stretch.on_device))

    def _names(self, nodes: Sequence[Node]) -> Hashable:
        """For a session's key: nodes with other names share no session where the settings could name them."""
        settings = self._node_settings
        return tuple(node.name for node in nodes) if settings.provider_options or settings.session_config else ()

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


def _initializers(node: Node, inputs: Sequence[HostTensor | None]) -> dict[str, HostTensor]:
    """Weights stay initializers: providers pack them, and choose other kernels for them."""
    constants = {name: x for name, x in zip(node.reads, inputs, strict=True) if x and x.constant}
    return {name: constants[name] for name in sorted(embeddable({name: x.value for name, x in constants.items()}))}
