"""One session's work on a device: allocation, transfers and dispatches, in order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray

from gpuonnx.errors import KernelError, Unsupported
from gpuonnx.providers.wgpu.device.device import Device
from gpuonnx.providers.wgpu.device.params import Params
from gpuonnx.providers.wgpu.device.pool import Lease, Pool, Purpose
from gpuonnx.providers.wgpu.device.readback import Readback
from gpuonnx.providers.wgpu.device.shaders import Pipeline, cause_of
from gpuonnx.providers.wgpu.device.tensor import BufferStorage, Tensor
from gpuonnx.runtime.profiling.buckets import whole_words
from gpuonnx.text import count, shape_text


class Bound(NamedTuple):
    """wgpu's objects for a dispatch."""

    pipeline: Any
    tensors: Any
    params: Any


class Stream:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.pool = Pool(device.native)
        self._encoder: Any = None
        self._pass: Any = None
        self._pipeline: Any = None  # the one that the pass has set

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], purpose: Purpose) -> Tensor:
        tensor = Tensor(shape, dtype, BufferStorage(purpose))
        self.resident(tensor)
        return tensor

    def resident(self, tensor: Tensor) -> Lease:
        """The tensor's buffer, allocated and uploaded if this is its first use."""
        storage = tensor.storage
        if storage.lease is None:
            size = tensor.nbytes if storage.host is None else storage.host.nbytes
            self._require_within("max-buffer-size", tensor, size)
            lease = self.pool.lease(size, storage.purpose)
            if storage.host is not None:
                self.write(lease.buffer, storage.host)
            storage.lease = lease
        elif storage.lease.pool.device is not self.device.native:
            raise KernelError("a tensor that was kept from a Session on another adapter cannot be used on this one")
        return storage.lease

    def write(self, buffer: Any, values: NDArray[Any]) -> None:
        if values.nbytes:
            content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            self.submit()  # a write overtakes commands not yet submitted, which may use this buffer
            padded = np.pad(content, (0, -content.size % 4)) if content.size % 4 else content
            self.device.native.queue.write_buffer(buffer, 0, padded)

    def _require_within(self, limit: str, tensor: Tensor, size: int) -> None:
        most = min(self.device.limits[limit], 2**31 - 4)  # built-in shaders index with i32
        if size > most:
            raise Unsupported(
                f"a tensor {tensor.dtype.name}{shape_text(tensor.shape)} takes {size:,} bytes, but the "
                f"device's limit {limit} allows {most:,}"
            )

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """A copy of what the GPU holds."""
        return self.download_all([tensor])[0]

    def download_all(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        """Small tensors share a staging buffer, and one wait for the GPU."""
        sources = [self.resident(tensor).buffer for tensor in tensors]
        results = [np.empty(tensor.shape, tensor.dtype) for tensor in tensors]
        if total := sum(whole_words(result.nbytes) for result in results if result.size):
            readback = self.readback(total, tensors[0].storage.purpose.tensor)
            for source, tensor, result in zip(sources, tensors, results, strict=True):
                readback.add(source, tensor.offset, result)
            readback.finish()
        return results

    def readback(self, total: int, name: str) -> Readback:
        return Readback(self.pool, total, name, self.encoder, self.submit)

    def read(self, tensor: Tensor) -> NDArray[Any]:
        """The values, for a kernel that acts on them."""
        if tensor.storage.host is None:
            return self.download(tensor)
        values = np.ascontiguousarray(tensor.storage.host).reshape(-1).view(tensor.dtype).reshape(tensor.shape)
        values.flags.writeable = False
        return values

    def check(self, tensor: Tensor, require: Callable[[NDArray[Any]], None]) -> None:
        """Validate the values, for a kernel whose commands do not otherwise depend on them."""
        require(self.read(tensor))

    def copy(self, source: Tensor, target: Tensor) -> None:
        buffers = self.resident(source).buffer, self.resident(target).buffer
        self.encoder().copy_buffer_to_buffer(buffers[0], source.offset, buffers[1], 0, whole_words(source.nbytes))

    def clear(self, tensor: Tensor) -> None:
        buffer = self.resident(tensor).buffer
        self.encoder().clear_buffer(buffer, 0, whole_words(tensor.nbytes))

    def fill(self, tensor: Tensor, word: int) -> None:
        buffer = self.resident(tensor).buffer
        self.submit()
        content = np.full(whole_words(tensor.nbytes) // 4, word, np.uint32)
        self.device.native.queue.write_buffer(buffer, tensor.offset, content)

    def dispatch(self, pipeline: Pipeline, params: Params, tensors: Sequence[Tensor], grid: Sequence[int]) -> None:
        self._require_dispatchable(pipeline, tensors, grid)
        if 0 not in grid:
            self.encode(self.bind(pipeline, params, [self._range(tensor) for tensor in tensors]), grid)

    def bind(self, pipeline: Pipeline, params: Params, ranges: Sequence[tuple[Any, int, int]]) -> Bound:
        """Each range is a buffer, an offset and a size."""
        entries = [
            {"binding": at, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for at, (buffer, offset, size) in enumerate(ranges)
        ]
        try:
            group = self.device.native.create_bind_group(layout=pipeline.layout, entries=entries)
        except wgpu.GPUError as error:
            raise KernelError(f"the tensors cannot be bound: {cause_of(error)}") from error
        return Bound(pipeline.native, group, self.device.params_group(params.content) if params.content else None)

    def encode(self, bound: Bound, grid: Sequence[int]) -> None:
        if self._pass is None:
            self._pipeline = None
            self._pass = self._begin_pass()
        if bound.pipeline is not self._pipeline:
            self._pass.set_pipeline(bound.pipeline)
            self._pipeline = bound.pipeline
        self._pass.set_bind_group(0, bound.tensors)
        if bound.params:
            self._pass.set_bind_group(1, bound.params)
        self._pass.dispatch_workgroups(*grid)

    def _begin_pass(self) -> Any:
        return self.encoder().begin_compute_pass()

    def _range(self, tensor: Tensor) -> tuple[Any, int, int]:
        self._require_within("max-storage-buffer-binding-size", tensor, tensor.nbytes)
        return self.resident(tensor).buffer, tensor.offset, whole_words(tensor.nbytes)

    def _require_dispatchable(self, pipeline: Pipeline, tensors: Sequence[Tensor], grid: Sequence[int]) -> None:
        """wgpu reports these only when the commands are submitted, and not in the kernel's terms."""
        most = self.device.limits["max-compute-workgroups-per-dimension"]
        for axis, size in zip("xyz", grid, strict=False):
            if size > most:
                raise KernelError(
                    f"the kernel dispatches {size:,} workgroups along {axis}, but the device's limit "
                    f"max-compute-workgroups-per-dimension is {most:,}; spread them over a second axis"
                )
        names = [binding.name for binding in pipeline.bindings]
        if len(tensors) != len(names):
            raise KernelError(
                f"the shader declares {count(len(names), 'binding')} ({', '.join(names)}), "
                f"but the kernel passes {count(len(tensors), 'tensor')}"
            )
        pairs = list(zip(pipeline.bindings, tensors, strict=True))
        written = {tensor.storage: binding.name for binding, tensor in pairs if binding.writable}
        for binding, tensor in pairs:
            if not binding.writable and tensor.storage in written:
                raise KernelError(
                    f"one tensor is bound both as `{binding.name}` (read) and as `{written[tensor.storage]}` "
                    "(read_write); declare both read_write, or write to another tensor"
                )

    def encoder(self) -> Any:
        """The encoder, outside any compute pass."""
        if self._pass is not None:
            ending, self._pass = self._pass, None
            ending.end()
        if self._encoder is None:
            self._encoder = self.device.native.create_command_encoder()
        return self._encoder

    def submit(self) -> None:
        if self._encoder is None:
            return
        try:
            self.submit_encoder(self.encoder())
        finally:
            self.discard()

    def submit_encoder(self, encoder: Any) -> None:
        try:
            self.device.native.queue.submit([encoder.finish()])
        except wgpu.GPUError as error:
            raise KernelError(f"the device refuses the kernel's commands: {cause_of(error)}") from error

    def discard(self) -> None:
        """Forget commands not yet submitted, as after a kernel that failed halfway."""
        self._encoder = self._pass = None
