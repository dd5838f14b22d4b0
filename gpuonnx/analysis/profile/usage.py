"""The GPU memory in use along a run, from its buffers' lifetimes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuonnx.runtime.profiling.data import Allocation, Eviction


@dataclass(frozen=True, eq=False)
class Usage:
    """The buffers of one run, and what they add up to."""

    label: str
    simulated: bool
    allocations: Sequence[Allocation]
    evictions: Sequence[Eviction]
    positions: int
    idle_before: int

    @cached_property
    def _changes(self) -> NDArray[np.int64]:
        """For each event in turn: its tick, its position, and the bytes that it adds to live, waste and idle."""
        changes = [(-1, 0, 0, 0, self.idle_before)]
        for block in self.allocations:
            waste = block.reserved - block.requested
            changes.append((block.taken, block.birth, block.requested, waste, -block.reserved * block.reused))
            if block.returned is not None:
                changes.append((block.returned, block.death, -block.requested, -waste, block.reserved * block.pooled))
        changes += [(gone.tick, gone.position, 0, 0, -gone.nbytes) for gone in self.evictions]
        return np.array(sorted(changes, key=lambda change: change[0]), np.int64)

    @cached_property
    def moments(self) -> NDArray[np.int64]:
        """After each event: the position, and the bytes live, lost to rounding and idle."""
        return np.column_stack([self._changes[:, 1], self._changes[:, 2:].cumsum(axis=0)])

    @property
    def peak_live(self) -> int:
        return int(self.moments[:, 1].max())

    @property
    def peak_reserved(self) -> int:
        return int(self.moments[:, 1:].sum(axis=1).max())

    @cached_property
    def baseline(self) -> int:
        """Where a picture's axis begins: above the weights, if they would flatten all else."""
        weights = sum(block.requested for block in self.allocations if block.kind == "weight")
        return weights if self.peak_live / 2 < weights < self.peak_live else 0

    @property
    def peak_position(self) -> int:
        return int(self.moments[self.moments[:, 1].argmax(), 0])

    @property
    def idle_after(self) -> int:
        """Once the outputs, too, are returned."""
        return int(self.moments[-1, 3])

    def _events_by_position(self) -> Iterator[list[int]]:
        """For each position, the rows of `moments` in effect during it: the last one before it, and its own."""
        positions, last = self.moments[:, 0].tolist(), 0
        own = {at: list(rows) for at, rows in itertools.groupby(range(len(positions)), positions.__getitem__)}
        for position in range(self.positions):
            rows = [last, *own.get(position, [])]
            yield rows
            last = rows[-1]

    @cached_property
    def by_position(self) -> NDArray[np.int64]:
        """Live, waste and idle bytes during each node, at its moment of most bytes reserved, and then most live."""
        states = self.moments[:, 1:].tolist()
        peaks = [max(rows, key=lambda row: (sum(states[row]), states[row][0])) for rows in self._events_by_position()]
        return self.moments[peaks, 1:]

    def fullest_ticks(self) -> list[int]:
        """For each position, the first tick at which the most is live during it."""
        live, ticks = self.moments[:, 1].tolist(), self._changes[:, 0].tolist()
        return [ticks[max(rows, key=live.__getitem__)] for rows in self._events_by_position()]

    @property
    def requests(self) -> list[Allocation]:
        """Those that a pool could serve."""
        return [block for block in self.allocations if block.kind != "weight"]

    @property
    def created(self) -> int:
        return sum(not block.reused for block in self.requests)

    @property
    def hit_rate(self) -> float:
        return 1 - self.created / len(self.requests) if self.requests else 0.0

    def alive(self, position: int | None) -> list[Allocation]:
        """At any time during that node, or with None at the very moment of the peak. Largest first."""
        if position is None:
            now = self._changes[self.moments[:, 1].argmax(), 0]
            found = [h for h in self.allocations if h.taken <= now and (h.returned is None or h.returned > now)]
        else:
            found = [block for block in self.allocations if block.birth <= position <= block.death]
        return sorted(found, key=lambda block: -block.requested)

    def buckets(self) -> list[dict[str, Any]]:
        groups = defaultdict(list)
        for block in self.requests:
            groups[block.reserved].append(block)
        return [
            {
                "size": size,
                "requests": len(group),
                "hits": (hits := sum(block.reused for block in group)),
                "hit_rate": hits / len(group),
                "fill": sum(block.requested for block in group) / (size * len(group) or 1),
            }
            for size, group in sorted(groups.items())
        ]

    def totals(self) -> dict[str, Any]:
        facts = ("simulated", "peak_live", "peak_reserved", "created", "hit_rate")
        return {"policy": self.label} | {name: getattr(self, name) for name in facts}
