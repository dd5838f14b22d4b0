"""One node's use of the GPU: its memory, its passes, and the order of both."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from gpuonnx.errors import KernelError
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, DType
from gpuonnx.providers.wgpu.device.params import Params
from gpuonnx.providers.wgpu.device.pool import Purpose
from gpuonnx.providers.wgpu.device.shaders import Pipeline
from gpuonnx.providers.wgpu.device.stream import Stream
from gpuonnx.providers.wgpu.device.tensor import BufferStorage, Held, Tensor
from gpuonnx.providers.wgpu.kernel_logger import KernelLogger
from gpuonnx.runtime.provider.kernel_log import KernelLog


class Workspace:
    """The sanitizer varies a run by overriding `_initialize` and `_launch`."""

    def __init__(self, stream: Stream, node: Node, inputs: Sequence[Held], kernel_log: KernelLog) -> None:
        self.stream = stream
        self.node = node
        self.inputs = inputs
        self.kernel_log = kernel_log
        self.logger = KernelLogger(kernel_log, node.inputs, inputs)
        self.is_exposed = False  # whether the kernel holds wgpu's own objects
        self._own: WeakSet[BufferStorage] = WeakSet()
        self._private: dict[BufferStorage, BufferStorage] = {}
        self._pinned: list[Tensor] = []
        self._is_encoding = False

    def purpose(self) -> Purpose:
        return Purpose("scratch", self.node.name)

    def empty(self, op_type: str, shape: tuple[int, ...], dtype: DType, is_custom: bool) -> Tensor:
        tensor = self._allocate(op_type, shape, dtype)
        self._initialize(tensor, is_custom)
        self._keep_order()
        return tensor

    def _allocate(self, op_type: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        tensor = self.stream.empty(shape, dtype, self.purpose())
        self._own.add(tensor.storage)
        self.logger.tensor(op_type, tensor)
        return tensor

    def tensor(self, array: Array) -> Tensor:
        storage = BufferStorage(self.purpose(), host=array)
        self._own.add(storage)
        return Tensor(array.shape, array.dtype, storage)

    def copy(self, op_type: str, tensor: Tensor) -> Tensor:
        tensor = self.current(tensor)
        copy = self._allocate(op_type, tensor.shape, tensor.dtype)
        self.stream.copy(tensor, copy)
        self._keep_order()
        return copy

    def _initialize(self, tensor: Tensor, is_custom: bool) -> None:
        if is_custom:  # the buffer may hold an earlier run's right answer, which would hide a missed write
            self.stream.clear(tensor)

    def clear(self, tensor: Tensor) -> None:
        self.stream.clear(tensor)
        self._keep_order()

    def read(self, tensor: Tensor) -> Array:
        tensor = self.current(tensor)
        if tensor.storage.host is None:
            self._require_no_encoder()
        return self.stream.read(tensor)

    def dispatch(
        self, op_type: str, wgsl: str, tensors: Sequence[Tensor], grid: tuple[int, ...], params: Params
    ) -> None:
        self._require_no_encoder()
        shader = self.logger.shader(wgsl)
        pipeline = self.stream.device.pipeline(wgsl, params.declaration)
        for binding, tensor in zip(pipeline.bindings, tensors, strict=False):
            if binding.writable:
                self._make_writable(op_type, tensor)
        bound = [self.current(tensor) for tensor in tensors]
        self._launch(wgsl, pipeline, bound, grid, params)
        self.logger.add_pass(op_type, shader, grid, list(zip(pipeline.bindings, bound, strict=True)))
        self._keep_order()

    def _launch(
        self, wgsl: str, pipeline: Pipeline, tensors: Sequence[Tensor], grid: Sequence[int], params: Params
    ) -> None:
        self.stream.dispatch(pipeline, params, tensors, grid)

    def device(self) -> Any:
        self.is_exposed = True
        self._keep_order()
        return self.stream.device.native

    def buffer(self, op_type: str, tensor: Tensor) -> Any:
        self._make_writable(op_type, tensor)
        self._pinned.append(self.current(tensor))  # the kernel may keep the buffer and drop the tensor
        self.device()
        return self.stream.resident(self._pinned[-1]).buffer

    @contextmanager
    def encoder(self, op_type: str) -> Iterator[Any]:
        self._require_no_encoder()
        encoder = self.device().create_command_encoder()
        self._is_encoding = True
        try:
            yield encoder
        finally:
            self._is_encoding = False
        self.stream.submit_encoder(encoder)
        self.logger.add_pass(op_type, None, (), [])

    def _keep_order(self) -> None:
        """What a kernel puts on the queue itself would overtake any command of ours that is not yet submitted."""
        if self.is_exposed:
            self.stream.submit()

    def _require_no_encoder(self) -> None:
        if self._is_encoding:
            raise KernelError(
                "the commands of `with ctx.encoder()` run when the block ends, so dispatch, op, read and "
                "encoder must be called outside it"
            )

    def _make_writable(self, op_type: str, tensor: Tensor) -> None:
        """Writes to an input, or to a tensor kept from another node, go to a copy: other nodes may read it."""
        tensor = self.current(tensor)
        if tensor.storage not in self._own:
            self._private[tensor.storage] = self.copy(op_type, tensor).storage
        else:
            self.stream.resident(tensor)
            tensor.storage.host = None

    def current(self, tensor: Tensor) -> Tensor:
        """The tensor's private copy if it is an input that the kernel may have written, and otherwise itself."""
        private = self._private.get(tensor.storage)
        return tensor if private is None else replace(tensor, storage=private)
