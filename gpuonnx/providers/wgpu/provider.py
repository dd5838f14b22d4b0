"""The provider that runs WGSL kernels."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from gpuonnx.errors import Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import TypeChecker
from gpuonnx.graph.values import Array, Value, describe, type_key
from gpuonnx.providers.wgpu.builtin_kernels import KernelRegistry
from gpuonnx.providers.wgpu.context import run_node
from gpuonnx.providers.wgpu.device.adapters import Adapter
from gpuonnx.providers.wgpu.device.device import open_device
from gpuonnx.providers.wgpu.device.pool import Purpose
from gpuonnx.providers.wgpu.device.stream import Stream
from gpuonnx.providers.wgpu.device.tensor import BufferStorage, Tensor
from gpuonnx.providers.wgpu.sanitizer.checks import sanitize
from gpuonnx.providers.wgpu.workspace import Workspace
from gpuonnx.runtime.provider.kernel_log import KernelLog


class WgpuProvider:
    name = "wgpu"
    placement: Literal["gpu"] = "gpu"

    def __init__(self, adapter: Adapter, custom: KernelRegistry) -> None:
        self.device = str(adapter)
        self.stream = Stream(open_device(adapter))
        self._custom = custom
        self._types = TypeChecker()
        self._weights: dict[str, Tensor] = {}
        self.device_loss_count = 0

    def recover(self) -> int:
        if self.stream.device.is_lost():
            lost = self.stream
            self.stream, self._weights = Stream(open_device(lost.device.adapter)), {}
            self.stream.pool.idle_limit = lost.pool.idle_limit
            self.device_loss_count += 1
        return self.device_loss_count

    def has_kernel_for_body(self, node: Node) -> bool:
        return self._custom.find(node.domain, node.op_type, node.opset) is not None

    def upload(self, name: str, value: Value, constant: bool) -> Tensor:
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

    def execute(self, node: Node, inputs: Sequence[Tensor | None], kernel_log: KernelLog) -> list[Tensor | None]:
        self._types.output_dtypes(node, [type_key(tensor) for tensor in inputs])
        workspace = Workspace(self.stream, node, inputs[: len(node.inputs)], kernel_log)
        outputs = run_node(workspace, self._custom)
        for name, tensor in zip(node.outputs, outputs, strict=True):
            if tensor and (purpose := tensor.storage.purpose).kind == "scratch":
                purpose.kind, purpose.tensor = "activation", name
        if kernel_log.sanitize:
            sanitize(workspace, outputs, self._custom)
        return outputs

    def download(self, handle: Tensor) -> Array:
        return self.stream.download(handle)
