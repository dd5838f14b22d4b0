"""Recycles GPU buffers, and can log what happens to each."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakSet

import wgpu

from gpuonnx.errors import OutOfMemory
from gpuonnx.providers.wgpu.device.shaders import cause_of
from gpuonnx.runtime.profiling.buckets import bucket_size, whole_words
from gpuonnx.text import size_text

Kind = Literal["weight", "input", "activation", "scratch", "staging"]

_USAGE = wgpu.BufferUsage
_STORAGE = _USAGE.STORAGE | _USAGE.UNIFORM | _USAGE.COPY_SRC | _USAGE.COPY_DST
_STAGING = _USAGE.MAP_READ | _USAGE.COPY_DST
_MAX_LISTED = 5
IDLE_LIMIT = 1 << 30
_POOLS: WeakSet[Pool] = WeakSet()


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


@dataclass(eq=False)
class Lease:
    """A buffer in use. It goes back to the pool with the last tensor that refers to it."""

    pool: Pool
    number: int
    buffer: Any
    purpose: Purpose
    requested: int

    def __del__(self) -> None:
        self.pool.take_back(self)


class Pool:
    def __init__(self, device: Any, idle_limit: int = IDLE_LIMIT) -> None:
        self.device = device
        self.idle_limit = idle_limit
        self._idle: dict[tuple[int, int], dict[int, Any]] = {}  # by usage and size, and then by number
        self._by_age: OrderedDict[int, tuple[int, int]] = OrderedDict()  # the longest idle first
        # Held here too: the collector would release the buffer of a lease in a cycle, and then hand it back.
        self._lent: dict[int, tuple[Any, PoolEvent]] = {}
        self._numbers = itertools.count()
        self._lock = threading.RLock()  # a lease may end on any thread, or inside another call
        self.idle_bytes = 0
        self.events: deque[PoolEvent] = deque(maxlen=0)  # a profile puts a log with room in its place
        _POOLS.add(self)

    def lease(self, size: int, purpose: Purpose) -> Lease:
        """Weights live as long as their session, so they are neither rounded nor pooled."""
        usage = _STAGING if purpose.kind == "staging" else _STORAGE
        reserved = whole_words(size)
        if purpose.kind != "weight":
            reserved = max(reserved, min(bucket_size(size), self.device.limits["max-buffer-size"] // 4 * 4))
        with self._lock:
            if purpose.kind != "weight" and (idle := self._idle.get((usage, reserved))):
                number, buffer = idle.popitem()
                self._by_age.pop(number, None)
                self.idle_bytes -= reserved
                return self._lend(buffer, PoolEvent("reuse", number, purpose, size, reserved))
        buffer = self._create(reserved, usage)  # outside the lock, since it may take those of other pools
        with self._lock:
            return self._lend(buffer, PoolEvent("create", next(self._numbers), purpose, size, reserved))

    def _lend(self, buffer: Any, event: PoolEvent) -> Lease:
        self._lent[event.buffer] = buffer, event
        self.events.append(event)
        return Lease(self, event.buffer, buffer, event.purpose, event.requested)

    def _create(self, size: int, usage: int) -> Any:
        try:
            return self.device.create_buffer(size=size, usage=usage)
        except wgpu.GPUError as error:
            cause = cause_of(error)
        freed = sum(pool.trim() for pool in list(_POOLS) if pool.device is self.device)
        if freed and "lost" not in cause:
            self.device.queue.on_submitted_work_done_sync()  # a buffer is freed only once its last use is over
            return self._create(size, usage)
        raise OutOfMemory(f"the device cannot allocate {size:,} bytes: {cause}\n{self._holdings()}")

    def _holdings(self) -> str:
        held = sorted(self.held(), key=lambda event: -event.reserved)
        largest = [f"{e.purpose.tensor!r} ({e.purpose.kind}, {size_text(e.reserved)})" for e in held[:_MAX_LISTED]]
        neighbours = [pool for pool in list(_POOLS) if pool.device is self.device and pool is not self]
        others = sum(event.reserved for pool in neighbours for event in pool.held())
        return (
            f"This session holds {size_text(sum(event.reserved for event in held))}"
            f"{f', and others on this adapter {size_text(others)}' if others else ''}. "
            f"Its largest live tensors: {', '.join(largest) or 'none'}"
        )

    def held(self) -> list[PoolEvent]:
        """For each buffer in use, the event that leased it."""
        with self._lock:
            return [event for _, event in self._lent.copy().values()]

    def trim(self, keep: int = 0) -> int:
        """Drop the longest idle buffers until no more than `keep` bytes are idle. Returns their bytes."""
        freed = 0
        with self._lock:
            while self.idle_bytes > keep and self._by_age:
                number, (usage, size) = self._by_age.popitem(last=False)
                if self._idle[usage, size].pop(number, None) is not None:
                    self.idle_bytes -= size
                    freed += size
                    self.events.append(PoolEvent("drop", number, Purpose("scratch", ""), 0, size))
        return freed

    def take_back(self, lease: Lease) -> None:
        """Old buffers make room for new ones, or a pool once filled by other shapes would never serve these."""
        with self._lock:
            buffer, _ = self._lent.pop(lease.number)
            # Submitting a buffer whose mapping was interrupted aborts the process. So does
            # submitting a destroyed one, which is why buffers are only ever dereferenced.
            keep = lease.purpose.kind != "weight" and buffer.map_state == "unmapped" and buffer.size <= self.idle_limit
            action: Literal["release", "drop"] = "release" if keep else "drop"
            self.events.append(PoolEvent(action, lease.number, lease.purpose, lease.requested, buffer.size))
            if keep:
                self._by_age[lease.number] = key = buffer.usage, buffer.size
                self._idle.setdefault(key, {})[lease.number] = buffer
                self.idle_bytes += buffer.size
                if self.idle_bytes > self.idle_limit:
                    self.trim(self.idle_limit)
