"""Runs one node, a group of nodes or the untouched model on an ONNX Runtime execution provider."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from gpuonnx.errors import Failure, ProviderError, Unsupported
from gpuonnx.graph.extract import LARGE, embeddable, external_weights, positional, sub_model
from gpuonnx.graph.io.external_data import DataFile, changed_file
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import TypeChecker, oldest_equal_opset
from gpuonnx.graph.values import Value, describe, is_beyond_numpy, type_key
from gpuonnx.providers.ort.client import OrtRuntime
from gpuonnx.providers.ort.device_selection import CPU, short_name
from gpuonnx.providers.ort.session_cache import WHOLE_MODEL
from gpuonnx.runtime.provider.history import History
from gpuonnx.runtime.provider.kernel_log import KernelLog


@dataclass(frozen=True)
class HostTensor:
    """Tensors stay on the host between nodes, since each node is a model of its own."""

    value: Value
    constant: str = ""  # its name, if it is one

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


class OrtProvider:
    device_loss_count = 0  # a worker that has lost its device is started again, and holds no tensors

    def __init__(self, runtime: OrtRuntime, model: bytes | str, optimization: str) -> None:
        """`model` is the untouched model, or its path."""
        self.runtime = runtime
        self.optimization = optimization
        self.name = f"ort:{short_name(runtime.choice.provider)}"
        self.device = f"{runtime.choice.device}, through onnxruntime {runtime.version}"
        self.placement: Literal["gpu", "cpu"] = "cpu" if runtime.choice.provider == CPU else "gpu"
        self.on_cpu: Collection[str] = ()  # the nodes of the untouched model that onnxruntime leaves there
        self._model = model
        self._stamp = _stamp(model)
        self._types = TypeChecker()
        self._declined: dict[Hashable, str] = {}
        self.data_files: Sequence[DataFile] = ()  # the model's, which onnxruntime reads for itself
        self.history = History()  # of the untouched model's kept session
        self.first_users: dict[str, tuple[str, str]] = {}  # for a node that got a used session: the run and node before
        self._openers: dict[Hashable, tuple[str, str]] = {}
        self._label, self._keeps_sessions = "", True

    def begin(self, label: str) -> None:
        """Start a run. The label, such as "sample 0", is for a later run in which it has left a fault."""
        self._label, self.first_users = label, {}
        self._openers = {key: opener for key, opener in self._openers.items() if self.runtime.is_loaded(key)}

    def has_kernel_for_body(self, node: Node) -> bool:
        return False

    def recover(self) -> int:
        return self.device_loss_count

    def upload(self, name: str, value: Value, constant: bool) -> HostTensor:
        if value is None or is_beyond_numpy(type_key(value)):
            raise Unsupported(f"onnxruntime's Python API cannot pass {name!r}, {describe(value)}")
        return HostTensor(value, name if constant else "")

    def download(self, handle: HostTensor) -> Value:
        return handle.value

    def execute(self, node: Node, inputs: Sequence[HostTensor | None], kernel_log: KernelLog) -> list[HostTensor]:
        values = [held and held.value for held in inputs]
        if any(map(is_beyond_numpy, self._types.output_dtypes(node, [type_key(value) for value in values]))):
            raise Unsupported("onnxruntime's Python API cannot return its output's type")
        alone = replace(positional(node), name=node.name)  # a provider's options may name nodes
        given = {name: value for name, value in zip(alone.reads, values, strict=True) if name}
        # Weights stay initializers: providers pack them, and choose other kernels for them.
        constants = {
            name: held.constant for name, held in zip(alone.reads, inputs, strict=True) if held and held.constant
        }
        constants = {name: constants[name] for name in sorted(embeddable({name: given[name] for name in constants}))}
        # Layers repeat, and loading a model costs more than running it.
        label = node.name if any(options for _, options in self.runtime.choice.providers) else ""
        contents = tuple((name, _identity(given[name], constant)) for name, constant in constants.items())
        key = label, node.signature, tuple(map(describe, values)), contents
        if key in self._declined:
            raise Unsupported(self._declined[key])
        apart = external_weights({name: given[name] for name in constants})

        def model() -> bytes:
            outputs, opsets = [name for name in alone.outputs if name], {node.domain: oldest_equal_opset(node)}
            return sub_model([alone], given, constants, outputs, opsets=opsets, apart=apart).SerializeToString()

        feeds = {name: value for name, value in given.items() if name not in constants}
        kept = self._session_for(key, node) if self._keeps_sessions else None
        try:
            # Unoptimized, or onnxruntime might fold the node away on the CPU.
            results = iter(self.runtime.run(kept, model, feeds, "none", True, apart)[0])
        except Unsupported as reason:
            self._declined[key] = str(reason)
            raise
        return [HostTensor(next(results) if name else None) for name in node.outputs]

    def _session_for(self, key: Hashable, node: Node) -> Hashable:
        """Note which run and node first used this session. Returns the key."""
        if not self.runtime.is_loaded(key):
            self._openers[key] = self._label, node.name
        elif self._openers[key] != (self._label, node.name):
            self.first_users[node.name] = self._openers[key]
        return key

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
            return self.run_model(self.untouched(), feeds, optimization, {})
        self._require_same_data()  # a kept session may have mapped it
        outputs, on_cpu = self.runtime.run(WHOLE_MODEL, self.untouched, feeds, self.optimization, gpu_only=False)
        self.on_cpu = on_cpu or self.on_cpu
        self.history.add(self._label, feeds)
        return outputs

    def run_after(self, earlier: Sequence[Mapping[str, Value]], feeds: Mapping[str, Value]) -> list[Value]:
        return self.runtime.run(None, self.untouched, feeds, self.optimization, False, earlier=earlier)[0]

    @property
    def incidents(self) -> Sequence[Failure]:
        return self.runtime.incidents

    def run_model(
        self, model: bytes | str, feeds: Mapping[str, Value], optimization: str, weights: Mapping[str, Value]
    ) -> list[Value]:
        return self.runtime.run(None, lambda: model, feeds, optimization, gpu_only=False, weights=weights)[0]

    def cpu_rejection(self, model: bytes | None = None, feeds: Mapping[str, Value] | None = None) -> Failure | None:
        return self.runtime.cpu_rejection(model or self.untouched(), feeds)

    def untouched(self) -> bytes | str:
        if _stamp(self._model) != self._stamp:
            raise changed_file(str(self._model))
        self._require_same_data()
        return self._model

    def _require_same_data(self) -> None:
        for file in self.data_files:
            file.require_same_on_disk()

    def optimized_operators(self, model: bytes) -> list[str] | None:
        """What the model becomes. None for providers that compile it, whose result cannot be saved."""
        try:
            nodes = self.runtime.optimized(model, self.optimization).graph.node
        except ProviderError:
            return None
        return [node.op_type for node in nodes if not node.op_type.startswith("Memcpy")]


def _identity(value: Value, name: str) -> Hashable:
    is_small = isinstance(value, np.ndarray) and not value.dtype.hasobject and value.nbytes < LARGE
    return value.tobytes() if is_small else name


def _stamp(model: bytes | str) -> tuple[int, int, int] | None:
    """onnxruntime reads a model's file for itself, to find its external data."""
    if isinstance(model, bytes) or not Path(model).exists():
        return None
    status = Path(model).stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
