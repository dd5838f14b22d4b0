import gc
import weakref

import pytest
import wgpu

from gpuonnx.providers.wgpu.device.device import default_adapter, open_device

_TENSORS = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.MAP_READ


class Ledger:
    """The tensor buffers that the device is really asked for. Beyond `capacity` bytes it is out of memory."""

    def __init__(self, create):
        self._create = create
        self._alive = weakref.WeakSet()
        self.created = []
        self.peak = 0
        self.capacity = float("inf")

    @property
    def held(self):
        return sum(buffer.size for buffer in self._alive)

    def create_buffer(self, *, size, usage, label="", **options):
        if not usage & _TENSORS or label == "timestamps":
            return self._create(size=size, usage=usage, label=label, **options)
        if self.held + size > self.capacity:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left")
        buffer = self._create(size=size, usage=usage, label=label, **options)
        self._alive.add(buffer)
        self.created.append(size)
        self.peak = max(self.peak, self.held)
        return buffer


@pytest.fixture
def ledger(monkeypatch):
    gc.collect()  # earlier tests' sessions share the device
    native = open_device(default_adapter()).native
    made = Ledger(native.create_buffer)
    monkeypatch.setattr(native, "create_buffer", made.create_buffer)
    return made
