"""The commands of one run, to be sent again without the kernels that made them.

A tape owns only its constants. Its other buffers rest in the pool between runs, and it ends with the first of
them that the pool lets go of.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias
from weakref import ReferenceType, ref

import numpy as np
from numpy.typing import NDArray

from gpuonnx.providers.wgpu.device.params import Params
from gpuonnx.providers.wgpu.device.pool import Lease, Purpose
from gpuonnx.providers.wgpu.device.shaders import Pipeline
from gpuonnx.providers.wgpu.device.stream import Bound, Stream
from gpuonnx.runtime.profiling.buckets import whole_words

Array: TypeAlias = NDArray[Any]
# The GPU starts on the first commands while the host encodes the rest.
_DISPATCHES_PER_SUBMIT = 48


@dataclass(eq=False)
class Place:
    """Where one tensor and its views lie."""

    buffer: ReferenceType[Any]
    is_written: bool = False
    varies: bool = False  # with the values of the feeds


@dataclass(frozen=True)
class Region:
    place: Place
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return whole_words(math.prod(self.shape) * self.dtype.itemsize)


@dataclass
class Dispatch:
    pipeline: Pipeline
    params: Params
    regions: Sequence[Region]
    grid: Sequence[int]
    bound: Bound | None = None


@dataclass(frozen=True)
class Upload:
    place: Place
    source: str | Array  # the name of a feed, or a constant


@dataclass(frozen=True)
class Copy:
    source: Region | None  # None clears the target
    target: Region


@dataclass(frozen=True)
class Check:
    """A kernel's demand on the values of an input. It raises if they would have made the node fail."""

    region: Region
    require: Callable[[Array], None]


@dataclass(frozen=True)
class Result:
    name: str
    source: Any  # a Region, or a value that is the same in every run


Command: TypeAlias = Dispatch | Upload | Copy | Check | Result


class Recording:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.constants: list[Lease] = []
        self.is_whole = True
        self._pooled: dict[int, ReferenceType[Any]] = {}
        self._readable: list[tuple[str | None, int]] = []  # the bytes of each result by name, and of each check

    def place(self, lease: Lease) -> Place:
        if lease.purpose.kind != "weight" and lease.number not in self._pooled:
            self._pooled[lease.number] = ref(lease.buffer, partial(_erase, ref(self)))
        return Place(ref(lease.buffer))

    def erase(self) -> None:
        self.is_whole, self.commands, self.constants = False, [], []

    def seal(self, stream: Stream) -> None:
        """Move what is uploaded alike in every run to buffers of its own."""
        kept = []
        for command in self.commands:
            if isinstance(command, Upload) and not isinstance(command.source, str) and not command.place.is_written:
                lease = stream.pool.lease(command.source.nbytes, Purpose("weight", "a constant of a recorded run"))
                stream.write(lease.buffer, command.source)
                command.place.buffer = ref(lease.buffer)
                self.constants.append(lease)
            else:
                kept.append(command)
        self.commands = kept
        for command in kept:
            if isinstance(command, Check):
                self._readable.append((None, command.region.size))
            elif isinstance(command, Result) and isinstance(command.source, Region):
                self._readable.append((command.name, command.source.size))

    def is_playable(self, stream: Stream) -> bool:
        """A paused run may be holding one of its buffers."""
        return self.is_whole and not any(event.buffer in self._pooled for event in stream.pool.held())

    def staging_bytes(self, names: Container[str]) -> int:
        return sum(size for name, size in self._readable if name is None or name in names)

    def play(
        self, stream: Stream, feeds: Mapping[str, Array], names: Container[str], shared: bool, pause: Callable[[], None]
    ) -> Iterator[tuple[str, Any]]:
        """The named results, in running order. If `shared`, they may share memory, also with the tape.

        `pause` is called where it is safe to raise an interrupt.
        """
        commands, buffers = self.commands, [buffer() for buffer in self._pooled.values()]
        if not self.is_whole:  # another thread has just trimmed the pool
            raise ReferenceError("the tape's buffers are gone")
        readback = stream.readback(self.staging_bytes(names), "results")
        waiting: deque[tuple[int, Check | Result, Any]] = deque()
        read: dict[tuple[Place, int, int], tuple[int, ReferenceType[Array]]] = {}
        dispatches = _DISPATCHES_PER_SUBMIT * 3 // 4

        def await_region(command: Check | Result, region: Region) -> None:
            key = region.place, region.offset, region.size
            if not shared or key not in read or (words := read[key][1]()) is None:
                words = np.empty(region.size, np.uint8)
                read[key] = readback.add(region.place.buffer(), region.offset, words), ref(words)
            waiting.append((read[key][0], command, np.ndarray(region.shape, region.dtype, words)))

        def arrivals() -> Iterator[tuple[str, Any]]:
            while waiting and waiting[0][0] < readback.arrived:
                _, command, value = waiting.popleft()
                if isinstance(command, Check):
                    command.require(value)
                else:
                    yield command.name, value

        try:
            for command in commands:
                if isinstance(command, Dispatch):
                    stream.encode(command.bound or _bound(stream, command), command.grid)
                    if (dispatches := dispatches + 1) % _DISPATCHES_PER_SUBMIT == 0:
                        stream.submit()
                        pause()
                elif isinstance(command, Result):
                    if command.name in names and isinstance(command.source, Region):
                        await_region(command, command.source)
                        yield from arrivals()
                    elif command.name in names:
                        waiting.append((-1, command, command.source if shared else deepcopy(command.source)))
                elif isinstance(command, Check):
                    await_region(command, command.region)
                else:
                    _transfer(stream, command, feeds)
            readback.finish()
            yield from arrivals()
        finally:
            stream.discard()
            del buffers


def _erase(tape: ReferenceType[Recording], _buffer: object) -> None:
    if alive := tape():
        alive.erase()


def _bound(stream: Stream, command: Dispatch) -> Bound:
    ranges = [(region.place.buffer(), region.offset, region.size) for region in command.regions]
    command.bound = stream.bind(command.pipeline, command.params, ranges)
    return command.bound


def _transfer(stream: Stream, command: Upload | Copy, feeds: Mapping[str, Array]) -> None:
    if isinstance(command, Upload):
        source = command.source
        stream.write(command.place.buffer(), feeds[source] if isinstance(source, str) else source)
    elif (region := command.source) is None:
        stream.encoder().clear_buffer(command.target.place.buffer(), 0, command.target.size)
    else:
        target = command.target.place.buffer()
        stream.encoder().copy_buffer_to_buffer(region.place.buffer(), region.offset, target, 0, region.size)
