"""Replays a run on ONNX Runtime's arena (BFCArena), which its CUDA provider allocates from."""

import bisect
from dataclasses import replace
from typing import NamedTuple

from gpuonnx.analysis.profile.usage import Usage
from gpuonnx.runtime.profiling.buckets import aligned
from gpuonnx.runtime.profiling.data import Allocation, Eviction, Measurement

_ALIGNMENT = 256
_FIRST_REGION = 1 << 20
_MAX_DOUBLING = 1 << 30
_MAX_WASTE = 128 << 20


class Extent(NamedTuple):
    size: int
    address: int


class Arena:
    """Best fit with coalescing. It never gives a region back."""

    def __init__(self, doubles: bool) -> None:
        self.held = self.in_use = 0
        self._doubles, self._next_region = doubles, _FIRST_REGION
        self._free: list[Extent] = []  # sorted
        self._by_edge: dict[int, Extent] = {}  # each free extent, under its first address and under its end
        self._top = 0

    def take(self, nbytes: int) -> Extent:
        size = aligned(max(nbytes, 1), _ALIGNMENT)
        if not self._free or self._free[-1].size < size:
            self._grow(size)
        extent = self._unlist(self._free[bisect.bisect_left(self._free, (size, 0))])
        if extent.size >= 2 * size or extent.size - size >= _MAX_WASTE:
            self._list(Extent(extent.size - size, extent.address + size))
            extent = Extent(size, extent.address)
        self.in_use += extent.size
        return extent

    def give_back(self, extent: Extent) -> None:
        self.in_use -= extent.size
        edges = extent.address, extent.address + extent.size
        joined = [extent, *(self._unlist(self._by_edge[edge]) for edge in edges if edge in self._by_edge)]
        self._list(Extent(sum(each.size for each in joined), min(each.address for each in joined)))

    def _grow(self, size: int) -> None:
        if self._doubles:
            fits = size <= self._next_region
            while self._next_region < size:
                self._next_region *= 2
            size = self._next_region
            if fits:
                self._next_region = min(2 * size, _MAX_DOUBLING)
        self._list(Extent(size, self._top))
        self._top += size + _ALIGNMENT  # the gap keeps regions from being joined
        self.held += size

    def _list(self, extent: Extent) -> None:
        bisect.insort(self._free, extent)
        self._by_edge[extent.address] = self._by_edge[extent.address + extent.size] = extent

    def _unlist(self, extent: Extent) -> Extent:
        del self._free[bisect.bisect_left(self._free, extent)]
        del self._by_edge[extent.address], self._by_edge[extent.address + extent.size]
        return extent


class SimulatedArena:
    def __init__(self, doubles: bool, holds_weights: bool) -> None:
        self._arena, self._holds_weights = Arena(doubles), holds_weights
        self._weights: dict[str, int] = {}  # the bytes reserved for each; they stay from run to run
        self._buffers: dict[Extent | str, int] = {}
        self._shapes_seen: list[dict[str, str]] = []

    def replay(self, run: Measurement, label: str) -> Usage:
        arena, results, extents = self._arena, list(run.allocations), {}
        for block in results:
            if block.kind == "weight" and block.tensor not in self._weights:
                size = block.requested
                self._weights[block.tensor] = arena.take(size).size if self._holds_weights else size
        idle_before, growths = arena.held - arena.in_use, []
        for tick, at in run.buffer_events():
            block, held = results[at], arena.held
            if block.kind == "weight":
                results[at] = self._placed(block, block.tensor, self._weights[block.tensor], reused=False)
            elif tick == block.taken:
                extent = extents[at] = arena.take(block.requested)
                results[at] = self._placed(block, extent, extent.size, reused=arena.held == held)
                if arena.held > held:
                    growths.append(Eviction(tick, block.birth, extent.size - (arena.held - held)))
            else:
                arena.give_back(extents.pop(at))
                results[at] = replace(block, pooled=True)
        for extent in extents.values():
            arena.give_back(extent)
        # A profile's first run follows a warm-up at the same shapes.
        if run.inputs in self._shapes_seen or not self._shapes_seen:
            last_tick = max((tick for tick, _ in run.buffer_events()), default=0)
            growths.append(Eviction(last_tick + 1, len(run.nodes), -self._repeat(run)))
        self._shapes_seen.append(run.inputs)
        return Usage(label, True, results, growths, len(run.nodes) + 1, idle_before)

    def _placed(self, block: Allocation, place: Extent | str, size: int, reused: bool) -> Allocation:
        buffer = self._buffers.setdefault(place, len(self._buffers))
        return replace(block, buffer=buffer, reserved=size, reused=reused, pooled=False)

    def _repeat(self, run: Measurement) -> int:
        """The bytes by which the arena grows in another run at these shapes.

        That run follows a memory pattern: one block for all tensors but the feeds and outputs.
        """
        arena, live, most = self._arena, 0, 0
        inner = [block.kind == "activation" and block.death < len(run.nodes) for block in run.allocations]
        for tick, at in run.buffer_events():
            block = run.allocations[at]
            live += inner[at] * (block.requested if tick == block.taken else -block.requested)
            most = max(most, live)
        feeds = [block.requested for block in run.allocations if block.tensor in run.inputs]
        outputs = [b.requested for b in run.allocations if b.kind == "activation" and b.death == len(run.nodes)]
        held = arena.held
        for extent in [arena.take(size) for size in (*feeds, most, *outputs) if size]:
            arena.give_back(extent)
        return arena.held - held
