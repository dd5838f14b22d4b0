"""Recycles GPU buffers, and logs what happens to each."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

import wgpu

from gpuonnx.buckets import bucket_size, whole_words
from gpuonnx.errors import KernelError
from gpuonnx.gpu.shaders import cause_of
from gpuonnx.text import size_text

Kind = Literal["weight", "input", "activation", "scratch", "staging"]

_USAGE = wgpu.BufferUsage
_STORAGE = _USAGE.STORAGE | _USAGE.UNIFORM | _USAGE.COPY_SRC | _USAGE.COPY_DST
_STAGING = _USAGE.MAP_READ | _USAGE.COPY_DST
_MOST_LISTED = 5
IDLE_LIMIT = 1 << 30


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


class Pool:
    def __init__(self, device: Any, idle_limit: int = IDLE_LIMIT) -> None:
        self.device = device
        self.idle_limit = idle_limit
        self._idle: dict[tuple[int, int], list[tuple[int, Any]]] = {}
        # Held here too: the collector would release the buffer of a lease in a cycle, and then hand it back.
        self._lent: dict[int, tuple[Any, PoolEvent]] = {}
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
            event = PoolEvent(action, number, purpose, size, reserved)
            self._lent[number] = buffer, event
            self.events.append(event)
        return Lease(self, number, buffer, purpose, size)

    def _create(self, size: int, usage: int) -> Any:
        try:
            return self.device.create_buffer(size=size, usage=usage)
        except wgpu.GPUError as error:
            if self.trim():
                return self._create(size, usage)
            held = sorted(self.held(), key=lambda event: -event.reserved)
            largest = [f"{e.purpose.tensor!r} ({e.purpose.kind}, {size_text(e.reserved)})" for e in held[:_MOST_LISTED]]
            raise KernelError(
                f"the device cannot allocate {size:,} bytes: {cause_of(error)}\n"
                f"This session holds {size_text(sum(event.reserved for event in held))}. "
                f"Its largest live tensors: {', '.join(largest) or 'none'}"
            ) from error

    def held(self) -> list[PoolEvent]:
        """The event that lent each buffer that is still out."""
        with self._lock:
            return [event for _, event in self._lent.copy().values()]

    def trim(self) -> int:
        """Let go of every idle buffer, and return their bytes."""
        with self._lock:
            idle, freed, self._idle, self.idle_bytes = self._idle, self.idle_bytes, {}, 0
            for (_, size), buffers in idle.items():
                self.events.extend(PoolEvent("drop", number, Purpose("scratch", ""), 0, size) for number, _ in buffers)
            return freed

    def take_back(self, lease: Lease) -> None:
        with self._lock:
            buffer, _ = self._lent.pop(lease.number)
            # Submitting a buffer whose mapping was interrupted aborts the process. So does
            # submitting a destroyed one, which is why buffers are only ever let go of.
            keep = lease.purpose.kind != "weight" and buffer.map_state == "unmapped"
            keep = keep and self.idle_bytes + buffer.size <= self.idle_limit
            if keep:
                self._idle.setdefault((buffer.usage, buffer.size), []).append((lease.number, buffer))
                self.idle_bytes += buffer.size
            action: Literal["release", "drop"] = "release" if keep else "drop"
            self.events.append(PoolEvent(action, lease.number, lease.purpose, lease.requested, buffer.size))
