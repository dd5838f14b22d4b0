"""The provider that runs WGSL kernels."""

import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from gpuonnx.errors import AdapterError, Cause, Failure, LateFailure, Unsupported
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import TypeChecker
from gpuonnx.graph.values import Array, Value, describe, type_key
from gpuonnx.providers.wgpu.device.adapters import candidates
from gpuonnx.providers.wgpu.device.device import default_adapter, open_device, open_first
from gpuonnx.providers.wgpu.device.pool import Purpose
from gpuonnx.providers.wgpu.device.stream import Stream
from gpuonnx.providers.wgpu.device.tensor import BufferStorage, Held, Tensor, TensorSequence, named_tensors
from gpuonnx.providers.wgpu.dispatch import run_node
from gpuonnx.providers.wgpu.node_replay import NodeReplayStream
from gpuonnx.providers.wgpu.profile import WgpuProfiler
from gpuonnx.providers.wgpu.replay import ReplayCache
from gpuonnx.providers.wgpu.sanitizer.checks import sanitize
from gpuonnx.providers.wgpu.workspace import Workspace
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.profiling.data import Measurement
from gpuonnx.runtime.provider.abilities import Feeds, Profiles, Progress, Replays, RunBlock
from gpuonnx.runtime.provider.base import Provider, ProviderOptions
from gpuonnx.runtime.provider.kernel_log import KernelLog
from gpuonnx.runtime.record import NodeRecord, RunRecord


class WgpuProvider(Profiles, Replays):
    accepts = frozenset({"kernels", "sanitize"})
    may_lower_float32 = False  # WGSL has no TF32, so any such loss is a kernel's fault

    def __init__(self, options: ProviderOptions) -> None:
        super().__init__(options)
        choices = candidates(options.adapter)
        self.stream = Stream(open_first(choices))
        self.name, self.adapter = "wgpu", self.stream.device.adapter
        self.device = str(self.adapter)
        if self.adapter != choices[0]:
            self.device += f", since {choices[0]} cannot be opened"
        if options.pool_limit is not None:
            self.stream.pool.idle_limit = options.pool_limit
        self._custom = options.kernels
        self._types = TypeChecker()
        self._weights: dict[str, Tensor] = {}
        # The tensors of sequences, read back. A loop that appends would otherwise read them all at each step.
        self._items: weakref.WeakKeyDictionary[Tensor, Array] = weakref.WeakKeyDictionary()
        self._recordings = ReplayCache(weakref.proxy(self))  # a cycle would keep the buffers until the next GC

    def recover(self) -> int:
        if self.stream.device.is_lost():
            lost = self.stream
            self.stream, self._weights = Stream(open_device(lost.device.adapter)), {}
            self.stream.pool.idle_limit = lost.pool.idle_limit
            self.device_loss_count += 1
        return self.device_loss_count

    def has_kernel_for_body(self, node: Node) -> bool:
        return self._custom.find(node.domain, node.op_type, node.opset) is not None

    def upload(self, name: str, value: Value, constant: bool) -> Tensor | TensorSequence:
        if isinstance(value, list):
            return TensorSequence(self._upload(f"{name}[{at}]", item, False) for at, item in enumerate(value))
        return self._upload(name, value, constant)

    def _upload(self, name: str, value: Value, constant: bool) -> Tensor:
        if not isinstance(value, np.ndarray) or value.dtype.kind in "OSU":
            raise Unsupported(f"the GPU holds only numeric tensors, and {name!r} is {describe(value)}")
        if constant and name in self._weights:
            return self._weights[name]
        tensor = Tensor(
            value.shape, value.dtype, BufferStorage(Purpose("weight" if constant else "input", name), host=value)
        )
        if constant:
            self._weights[name] = tensor
        return tensor

    def execute(self, node: Node, inputs: Sequence[Held], kernel_log: KernelLog) -> list[Held]:
        if not isinstance(self.stream, NodeReplayStream):
            return self._run_kernel(node, inputs, kernel_log)
        return self.stream.execute(self._run_kernel, node, inputs, kernel_log)

    def _run_kernel(self, node: Node, inputs: Sequence[Held], kernel_log: KernelLog) -> list[Held]:
        self._types.output_dtypes(node, [type_key(tensor) for tensor in inputs])
        workspace = Workspace(self.stream, node, inputs[: len(node.inputs)], kernel_log)
        outputs = run_node(workspace, self._custom)
        for name, tensor in named_tensors(node.outputs, outputs):
            if (purpose := tensor.storage.purpose).kind == "scratch":
                purpose.kind, purpose.tensor = "activation", name
        if kernel_log.sanitize:
            sanitize(workspace, outputs, self._custom)
        return outputs

    def download(self, handle: Tensor | TensorSequence) -> Value:
        if isinstance(handle, Tensor):
            return self.stream.download(handle)
        for tensor in handle:
            if tensor not in self._items:
                self._items[tensor] = self.stream.download(tensor)
        return [self._items[tensor].copy() for tensor in handle]

    def download_all(self, handles: Sequence[Tensor | TensorSequence]) -> list[Value]:
        arrays = iter(self.stream.download_all([handle for handle in handles if isinstance(handle, Tensor)]))
        return [next(arrays) if isinstance(handle, Tensor) else self.download(handle) for handle in handles]

    def trim(self) -> int:
        return self.stream.pool.trim()

    def environment(self) -> dict[str, Any]:
        return {"driver": self.adapter.driver}

    def settings(self) -> dict[str, Any]:
        return {"adapter": self.adapter.index}

    @classmethod
    def session_arguments(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """An index means nothing on another machine, so the default adapter goes without one."""
        with suppress(AdapterError):
            if (index := settings.get("adapter")) not in (None, default_adapter().index):
                return {"adapter": index}
        return {}

    def profile(
        self, graph: Graph, plan: Sequence[PlannedNode], cpu: Provider, series: Sequence[Feeds], progress: Progress
    ) -> list[Measurement]:
        return WgpuProfiler(graph, plan, self, cpu, progress).series(series)

    def recording(self, executor: Executor, outputs: Collection[str] = ()) -> Iterator[NodeRecord]:
        return self._recordings.record(executor, outputs)

    def replay_outputs(self, names: Sequence[str], feeds: Feeds) -> list[Value] | None:
        return self._recordings.outputs(names, feeds)

    def replay_into(self, record: RunRecord, feeds: Feeds) -> bool:
        return self._recordings.fill(record, feeds)

    def node_replay(self) -> RunBlock | None:
        """A user's kernel may do anything, so none is replayed."""
        return None if list(self._custom) else partial(self._replaying_nodes, NodeReplayStream(self.stream))

    @contextmanager
    def _replaying_nodes(self, stream: NodeReplayStream) -> Iterator[None]:
        plain = self.stream
        if stream.device is not plain.device:
            raise LateFailure(Failure(Cause.DEVICE_LOST, "the recordings were lost with the device"))
        self.stream = stream
        self._items.clear()  # a replayed node gives the same tensor with new values
        try:
            yield
            if self.stream is stream:
                stream.finish_run()
        except BaseException:
            stream.forget()
            raise
        finally:
            if self.stream is stream:
                self.stream = plain
