"""Records the GPU commands of one run, and replays them without calling the kernels again.

A recording owns only its constants. Its other buffers stay in the pool between runs, and it is erased as soon as
the pool drops one of them.
"""

import math
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias
from weakref import ReferenceType, WeakKeyDictionary, ref

import numpy as np
from numpy.typing import NDArray

from gpuonnx.providers.wgpu.device.params import Params
from gpuonnx.providers.wgpu.device.pool import Lease, Purpose
from gpuonnx.providers.wgpu.device.readback import Readback
from gpuonnx.providers.wgpu.device.shaders import Pipeline
from gpuonnx.providers.wgpu.device.stream import Bound, Stream
from gpuonnx.providers.wgpu.device.tensor import BufferStorage, Tensor
from gpuonnx.runtime.profiling.buckets import whole_words

Array: TypeAlias = NDArray[Any]
# The GPU starts on the first commands while the host encodes the rest.
_DISPATCHES_PER_SUBMIT = 48
_MAX_COMMANDS = 100_000


@dataclass(eq=False)
class Place:
    """The buffer of one tensor and its views."""

    buffer: ReferenceType[Any]
    is_written: bool = False
    varies: bool = False  # whether its content depends on the values of the feeds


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
    """A kernel's validation of an input's values. It raises if they would have made the node fail."""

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
        self.is_valid = True
        self._pooled: dict[int, ReferenceType[Any]] = {}
        self._readable: list[tuple[str | None, int]] = []  # the bytes of each result by name, and of each check

    def place(self, lease: Lease) -> Place:
        if lease.purpose.kind != "weight" and lease.number not in self._pooled:
            self._pooled[lease.number] = ref(lease.buffer, partial(_erase, ref(self)))
        return Place(ref(lease.buffer))

    def erase(self) -> None:
        self.is_valid, self.commands, self.constants = False, [], []

    def seal(self, stream: Stream) -> None:
        """Finish the recording. Uploads that are the same in every run move to buffers of their own."""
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

    def can_replay(self, stream: Stream) -> bool:
        """A paused run may be holding one of its buffers."""
        return self.is_valid and not any(event.buffer in self._pooled for event in stream.pool.held())

    def staging_bytes(self, names: Container[str]) -> int:
        return sum(size for name, size in self._readable if name is None or name in names)

    def replay(
        self, stream: Stream, feeds: Mapping[str, Array], names: Container[str], shared: bool, pause: Callable[[], None]
    ) -> Iterator[tuple[str, Any]]:
        """Yield the named results in execution order. If `shared`, they may alias each other or the recording.

        `pause` is called where it is safe to raise an interrupt.
        """
        commands, buffers = self.commands, [buffer() for buffer in self._pooled.values()]
        if not self.is_valid:  # another thread has just trimmed the pool
            raise ReferenceError("the recording's buffers are gone")
        downloads = _Downloads(stream.readback(self.staging_bytes(names), "results"), shared)
        dispatches = _DISPATCHES_PER_SUBMIT * 3 // 4  # the first submit comes early
        try:
            for command in commands:
                if isinstance(command, Dispatch):
                    stream.encode(command.bound or _bound(stream, command), command.grid)
                    if (dispatches := dispatches + 1) % _DISPATCHES_PER_SUBMIT == 0:
                        stream.submit()
                        pause()
                elif isinstance(command, Upload | Copy):
                    _transfer(stream, command, feeds)
                elif isinstance(command, Check):
                    downloads.add(command, command.region)
                elif command.name in names:
                    downloads.add(command, command.source)
                    yield from downloads.arrived()
            downloads.readback.finish()
            yield from downloads.arrived()
        finally:
            stream.discard()
            del buffers


class _Downloads:
    """The results and checks of a replay, handled in order as their data reaches the host."""

    def __init__(self, readback: Readback, shared: bool) -> None:
        self.readback, self._shared = readback, shared
        self._waiting: deque[tuple[int, Check | Result, Any]] = deque()  # each with its readback ticket
        self._requested: dict[tuple[Place, int, int], tuple[int, ReferenceType[Array]]] = {}

    def add(self, command: Check | Result, source: Any) -> None:
        if not isinstance(source, Region):
            return self._waiting.append((-1, command, source if self._shared else deepcopy(source)))
        key, requested = (source.place, source.offset, source.size), self._requested
        if not self._shared or key not in requested or (words := requested[key][1]()) is None:
            words = np.empty(source.size, np.uint8)
            requested[key] = self.readback.add(source.place.buffer(), source.offset, words), ref(words)
        self._waiting.append((requested[key][0], command, np.ndarray(source.shape, source.dtype, words)))

    def arrived(self) -> Iterator[tuple[str, Any]]:
        while self._waiting and self._waiting[0][0] < self.readback.arrived:
            _, command, value = self._waiting.popleft()
            if isinstance(command, Check):
                command.require(value)
            else:
                yield command.name, value


def _erase(recording: ReferenceType[Recording], _buffer: object) -> None:
    if alive := recording():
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


class RecordingStream(Stream):
    """Records the commands that it sends. It shares the device and pool of `plain`."""

    def __init__(self, plain: Stream, feeds: Mapping[str, Array]) -> None:
        """No two feeds may be the same object."""
        super().__init__(plain.device)
        self.pool = plain.pool
        self.recording = Recording()
        self._feeds = {id(value): name for name, value in feeds.items()}
        self._places: WeakKeyDictionary[BufferStorage, Place] = WeakKeyDictionary()

    def result(self, name: str, value: object) -> None:
        self._add(Result(name, self._region(value) if isinstance(value, Tensor) else value))

    def resident(self, tensor: Tensor) -> Lease:
        storage = tensor.storage
        is_new, lease = storage.lease is None, super().resident(tensor)
        if storage not in self._places:
            feed = self._feeds.get(id(storage.host))
            place = self._places[storage] = self.recording.place(lease)
            place.varies = feed is not None
            if is_new and storage.host is not None and storage.purpose.kind != "weight":
                self._add(Upload(place, storage.host if feed is None else feed))
        return lease

    def read(self, tensor: Tensor) -> Array:
        if self._varies(tensor):  # the commands may now depend on more than the shapes of the feeds
            self.recording.erase()
        return super().read(tensor)

    def check(self, tensor: Tensor, require: Callable[[Array], None]) -> None:
        require(super().read(tensor))
        if self._varies(tensor):
            self._add(Check(self._region(tensor), require))

    def dispatch(self, pipeline: Pipeline, params: Params, tensors: Sequence[Tensor], grid: Sequence[int]) -> None:
        super().dispatch(pipeline, params, tensors, grid)
        if 0 not in grid:
            regions = [self._region(tensor) for tensor in tensors]
            written = [region for region, binding in zip(regions, pipeline.bindings, strict=True) if binding.writable]
            self._add(Dispatch(pipeline, params, regions, grid), regions, written)

    def copy(self, source: Tensor, target: Tensor) -> None:
        super().copy(source, target)
        regions = self._region(source), self._region(target)
        self._add(Copy(*regions), regions[:1], regions[1:])

    def clear(self, tensor: Tensor) -> None:
        super().clear(tensor)
        self._add(Copy(None, region := self._region(tensor)), (), [region])

    def _varies(self, tensor: Tensor) -> bool:
        place = self._places.get(tensor.storage)
        return place.varies if place else id(tensor.storage.host) in self._feeds

    def _region(self, tensor: Tensor) -> Region:
        self.resident(tensor)
        return Region(self._places[tensor.storage], tensor.offset, tensor.shape, tensor.dtype)

    def _add(self, command: Command, read: Sequence[Region] = (), written: Sequence[Region] = ()) -> None:
        for region in written:
            region.place.is_written = True
            region.place.varies |= any(source.place.varies for source in read)
        if len(self.recording.commands) == _MAX_COMMANDS:
            self.recording.erase()
        if self.recording.is_valid:
            self.recording.commands.append(command)
