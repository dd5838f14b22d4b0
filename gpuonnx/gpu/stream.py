"""One session's work on a device: allocation, transfers and dispatches, in order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from gpuonnx.buckets import whole_words
from gpuonnx.errors import KernelError, Unsupported
from gpuonnx.gpu.device import Device
from gpuonnx.gpu.params import Params
from gpuonnx.gpu.pool import Lease, Pool, Purpose
from gpuonnx.gpu.shaders import Pipeline, cause_of
from gpuonnx.gpu.tensor import Storage, Tensor
from gpuonnx.text import count, shape_text

_LARGEST_STAGING = 32 << 20


class Stream:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.pool = Pool(device.native)
        self._encoder: Any = None
        self._pass: Any = None

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], purpose: Purpose) -> Tensor:
        tensor = Tensor(shape, dtype, Storage(purpose))
        self.resident(tensor)
        return tensor

    def resident(self, tensor: Tensor) -> Lease:
        """The tensor's buffer, allocated and uploaded if this is its first use."""
        storage = tensor.storage
        if storage.lease is None:
            size = tensor.nbytes if storage.host is None else storage.host.nbytes
            self._require_within("max-buffer-size", tensor, size)
            lease = self.pool.lease(size, storage.purpose)
            if storage.host is not None and size:
                content = np.ascontiguousarray(storage.host).reshape(-1).view(np.uint8)
                self.submit()  # a write overtakes commands not yet submitted, which may use this buffer
                padded = np.pad(content, (0, -content.size % 4)) if content.size % 4 else content
                self.device.native.queue.write_buffer(lease.buffer, 0, padded)
            storage.lease = lease
        elif storage.lease.pool.device is not self.device.native:
            raise KernelError("a tensor that was kept from a Session on another adapter cannot be used on this one")
        return storage.lease

    def _require_within(self, limit: str, tensor: Tensor, size: int) -> None:
        most = min(self.device.limits[limit], 2**31 - 4)  # built-in shaders index with i32
        if size > most:
            raise Unsupported(
                f"a tensor {tensor.dtype.name}{shape_text(tensor.shape)} takes {size:,} bytes, but the "
                f"device's limit {limit} allows {most:,}"
            )

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """A copy of what the GPU holds, read in pieces through a pooled staging buffer."""
        source = self.resident(tensor).buffer
        result = np.empty(tensor.shape, tensor.dtype)
        content = result.reshape(-1).view(np.uint8)
        for start in range(0, content.size, _LARGEST_STAGING):
            piece = content[start : start + _LARGEST_STAGING]
            size = whole_words(piece.size)
            staging = self.pool.lease(size, Purpose("staging", tensor.storage.purpose.tensor))
            self._commands().copy_buffer_to_buffer(source, tensor.offset + start, staging.buffer, 0, size)
            self.submit()
            staging.buffer.map_sync("READ", 0, size)
            piece[:] = np.frombuffer(staging.buffer.read_mapped(0, size, copy=False), np.uint8, piece.size)
            staging.buffer.unmap()
            del staging  # so that the next piece reuses it
        return result

    def copy(self, source: Tensor, target: Tensor) -> None:
        buffers = self.resident(source).buffer, self.resident(target).buffer
        self._commands().copy_buffer_to_buffer(buffers[0], source.offset, buffers[1], 0, whole_words(source.nbytes))

    def clear(self, tensor: Tensor) -> None:
        buffer = self.resident(tensor).buffer
        self._commands().clear_buffer(buffer, 0, whole_words(tensor.nbytes))

    def fill(self, tensor: Tensor, word: int) -> None:
        buffer = self.resident(tensor).buffer
        self.submit()
        content = np.full(whole_words(tensor.nbytes) // 4, word, np.uint32)
        self.device.native.queue.write_buffer(buffer, tensor.offset, content)

    def dispatch(self, pipeline: Pipeline, params: Params, tensors: Sequence[Tensor], grid: Sequence[int]) -> None:
        self._require_dispatchable(pipeline, tensors, grid)
        if 0 in grid:
            return
        entries = [{"binding": at, "resource": self._resource(tensor)} for at, tensor in enumerate(tensors)]
        try:
            group = self.device.native.create_bind_group(layout=pipeline.layout, entries=entries)
        except wgpu.GPUError as error:
            raise KernelError(f"the tensors cannot be bound: {cause_of(error)}") from error
        if self._pass is None:
            self._pass = self._begin_pass()
        self._pass.set_pipeline(pipeline.native)
        self._pass.set_bind_group(0, group)
        if params.content:
            self._pass.set_bind_group(1, self.device.params_group(params.content))
        self._pass.dispatch_workgroups(*grid)

    def _begin_pass(self) -> Any:
        return self._commands().begin_compute_pass()

    def _resource(self, tensor: Tensor) -> dict[str, Any]:
        self._require_within("max-storage-buffer-binding-size", tensor, tensor.nbytes)
        return {"buffer": self.resident(tensor).buffer, "offset": tensor.offset, "size": whole_words(tensor.nbytes)}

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

    def _commands(self) -> Any:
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
            self.submit_encoder(self._commands())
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
