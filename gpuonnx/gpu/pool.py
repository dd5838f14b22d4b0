"""Recycles GPU buffers, and logs what happens to each."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

import wgpu

from gpuonnx.errors import KernelError
from gpuonnx.gpu.shaders import cause_of

Kind = Literal["weight", "input", "activation", "scratch", "staging"]

_USAGE = wgpu.BufferUsage
_STORAGE = _USAGE.STORAGE | _USAGE.UNIFORM | _USAGE.COPY_SRC | _USAGE.COPY_DST
_STAGING = _USAGE.MAP_READ | _USAGE.COPY_DST
_SMALLEST_BUCKET = 256
_LARGEST_ELEMENT = 16  # a vec4


@dataclass
class Purpose:
    """What a buffer holds. A kernel's scratch becomes an activation once the kernel returns it."""

    kind: Kind
    tensor: str


@dataclass(frozen=True)
class PoolEvent:
    action: Literal["create", "reuse", "release", "drop"]
    buffer: int
    purpose: Purpose
    requested: int
    reserved: int


class Lease:
    """A buffer on loan. It goes back to the pool with the last tensor that refers to it."""

    def __init__(self, pool: Pool, number: int, buffer: Any, purpose: Purpose, requested: int) -> None:
        self.pool = pool
        self.number = number
        self.buffer = buffer
        self.purpose = purpose
        self.requested = requested

    def __del__(self) -> None:
        self.pool.take_back(self)


def whole_words(size: int) -> int:
    """A binding is a multiple of four bytes, and must hold one element: an empty one aborts the process."""
    return -(-size // 4) * 4 or _LARGEST_ELEMENT


def bucket_size(size: int) -> int:
    """Four buckets to each doubling, so that rounding wastes less than a fifth of a buffer."""
    step = max(_SMALLEST_BUCKET, 1 << max(0, (size - 1).bit_length() - 3))
    return max(1, -(-size // step)) * step


class Pool:
    def __init__(self, device: Any, idle_limit: int = 1 << 30) -> None:
        self.device = device
        self._idle_limit = idle_limit
        self._idle: dict[tuple[int, int], list[tuple[int, Any]]] = {}
        # Held here too: the collector would release the buffer of a lease in a cycle, and then hand it back.
        self._lent: dict[int, Any] = {}
        self._numbers = itertools.count()
        self._lock = threading.RLock()  # a lease may end on any thread, or inside another call
        self.idle_bytes = 0
        self.events: deque[PoolEvent] = deque(maxlen=1 << 18)

    def lease(self, size: int, purpose: Purpose) -> Lease:
        """Weights live as long as their session, so they are neither rounded nor pooled."""
        usage = _STAGING if purpose.kind == "staging" else _STORAGE
        reserved = whole_words(size)
        if purpose.kind != "weight":
            reserved = max(reserved, min(bucket_size(size), self.device.limits["max-buffer-size"] // 4 * 4))
        with self._lock:
            idle = self._idle.get((usage, reserved)) if purpose.kind != "weight" else None
            action: Literal["create", "reuse"] = "reuse" if idle else "create"
            if idle:
                number, buffer = idle.pop()
                self.idle_bytes -= reserved
            else:
                number, buffer = next(self._numbers), self._create(reserved, usage)
            self._lent[number] = buffer
            self.events.append(PoolEvent(action, number, purpose, size, reserved))
        return Lease(self, number, buffer, purpose, size)

    def _create(self, size: int, usage: int) -> Any:
        try:
            return self.device.create_buffer(size=size, usage=usage)
        except wgpu.GPUError as error:
            raise KernelError(f"the device cannot allocate {size:,} bytes: {cause_of(error)}") from error

    def take_back(self, lease: Lease) -> None:
        with self._lock:
            buffer = self._lent.pop(lease.number)
            # Submitting a buffer whose mapping was interrupted aborts the process. So does
            # submitting a destroyed one, which is why buffers are only ever let go of.
            keep = lease.purpose.kind != "weight" and buffer.map_state == "unmapped"
            keep = keep and self.idle_bytes + buffer.size <= self._idle_limit
            if keep:
                self._idle.setdefault((buffer.usage, buffer.size), []).append((lease.number, buffer))
                self.idle_bytes += buffer.size
            action: Literal["release", "drop"] = "release" if keep else "drop"
            self.events.append(PoolEvent(action, lease.number, lease.purpose, lease.requested, buffer.size))
