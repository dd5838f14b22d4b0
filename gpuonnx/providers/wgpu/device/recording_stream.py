"""A stream that writes what it does on a tape, on the same device and pool as another."""

from collections.abc import Callable, Mapping, Sequence
from weakref import WeakKeyDictionary

from gpuonnx.providers.wgpu.device.params import Params
from gpuonnx.providers.wgpu.device.pool import Lease
from gpuonnx.providers.wgpu.device.recording import (
    Array,
    Check,
    Command,
    Copy,
    Dispatch,
    Place,
    Recording,
    Region,
    Result,
    Upload,
)
from gpuonnx.providers.wgpu.device.shaders import Pipeline
from gpuonnx.providers.wgpu.device.stream import Stream
from gpuonnx.providers.wgpu.device.tensor import BufferStorage, Tensor

_LONGEST_TAPE = 100_000


class RecordingStream(Stream):
    def __init__(self, plain: Stream, feeds: Mapping[str, Array]) -> None:
        """No two feeds may be the same object."""
        super().__init__(plain.device)
        self.pool = plain.pool
        self.tape = Recording()
        self._feeds = {id(value): name for name, value in feeds.items()}
        self._places: WeakKeyDictionary[BufferStorage, Place] = WeakKeyDictionary()

    def give_up(self) -> None:
        """The commands depend on more than the shapes of the feeds."""
        self.tape.erase()

    def result(self, name: str, held: object) -> None:
        self._add(Result(name, self._region(held) if isinstance(held, Tensor) else held))

    def resident(self, tensor: Tensor) -> Lease:
        storage = tensor.storage
        is_new, lease = storage.lease is None, super().resident(tensor)
        if storage not in self._places:
            feed = self._feeds.get(id(storage.host))
            place = self._places[storage] = self.tape.place(lease)
            place.varies = feed is not None
            if is_new and storage.host is not None and storage.purpose.kind != "weight":
                self._add(Upload(place, storage.host if feed is None else feed))
        return lease

    def read(self, tensor: Tensor) -> Array:
        if self._varies(tensor):
            self.give_up()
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
        if len(self.tape.commands) == _LONGEST_TAPE:
            self.give_up()
        if self.tape.is_whole:
            self.tape.commands.append(command)
