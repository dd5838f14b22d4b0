"""GPU memory along a run: as measured, or replayed under another allocator's rules."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuonnx.errors import InputError
from gpuonnx.runtime.profiling.buckets import (
    WEBGPU_BUCKETS,
    aligned,
    bucket_size,
    dml_bucket,
    webgpu_bucket,
    whole_words,
)
from gpuonnx.runtime.profiling.data import Allocation, Eviction, Measurement
from gpuonnx.text import listing


@dataclass(frozen=True)
class Policy:
    name: str
    bucket: Callable[[int], int]
    unrounded: Callable[[int], int]
    max_idle: Callable[[int], float] = lambda size: math.inf  # idle buffers of one size
    has_idle_limit: bool = False  # whether `pool_limit` applies
    pooling: bool = True
    round_weights: bool = False
    round_activations: bool = True


_SWITCHES = ("pooling", "round_weights", "round_activations")
POLICIES = {
    policy.name: policy
    for policy in [
        Policy("wgpu", bucket_size, whole_words, has_idle_limit=True),
        Policy("ort:dml", dml_bucket, partial(aligned, step=4), lambda n: math.inf if n == dml_bucket(n) else 0),
        Policy("ort:webgpu", webgpu_bucket, partial(aligned, step=16), lambda size: WEBGPU_BUCKETS.get(size, 0)),
        Policy("exact", int, int, pooling=False),
    ]
}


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


def usages(runs: Sequence[Measurement], policy: str | None = None, **switches: bool | None) -> list[Usage]:
    """The usage of consecutive runs on one pool. It is measured if possible, unless a policy or switch is given."""
    changed: dict[str, Any] = {name: value for name, value in switches.items() if value is not None}
    for name, value in switches.items():
        if name not in _SWITCHES:
            raise InputError(f"There is no switch {name!r}. The switches are {listing(_SWITCHES)}.")
        if value not in (None, True, False):
            raise InputError(f"{name} is {value!r}, but must be True or False.")
    if policy is None and not changed and runs[0].has_pool_log:
        return [Usage("measured", False, r.allocations, r.evictions, len(r.nodes) + 1, r.idle_before) for r in runs]
    if policy is None:
        policy = _own_policy(runs[0])
    if not isinstance(policy, str) or policy not in POLICIES:
        raise InputError(f"There is no memory policy {policy!r}. The policies are {listing(list(POLICIES))}.")
    label = ", ".join([policy, *(f"{name}={value}" for name, value in changed.items())])
    rules = replace(POLICIES[policy], **changed)
    pool = _SimulatedPool(rules, runs[0].idle_limit if rules.has_idle_limit else math.inf)
    return [pool.replay(run, f"{label} (simulated)") for run in runs]


def side_by_side(runs: Sequence[Measurement], **switches: bool | None) -> list[list[Usage]]:
    """What was measured, or else the provider's own policy, and then the others."""
    is_measured = runs[0].has_pool_log
    is_repeat = is_measured and all(value is None for value in switches.values())
    names = sorted(POLICIES, key=lambda name: name != _own_policy(runs[0]))
    others = [usages(runs, name, **switches) for name in names if not (name == runs[0].allocator and is_repeat)]
    return [usages(runs), *others] if is_measured else others


def _own_policy(run: Measurement) -> str:
    return run.allocator if run.allocator in POLICIES else "exact"


class _SimulatedPool:
    def __init__(self, policy: Policy, idle_limit: float) -> None:
        self._policy, self._idle_limit = policy, idle_limit
        self._idle: dict[tuple[bool, int], list[int]] = defaultdict(list)  # a mappable buffer serves no shader
        self._by_age: dict[int, tuple[bool, int]] = {}
        self._numbers = itertools.count()
        self._idle_bytes = 0

    def replay(self, run: Measurement, label: str) -> Usage:
        results, evictions, idle_before = list(run.allocations), [], self._idle_bytes
        events = [(block.taken, at) for at, block in enumerate(results)]
        events += [(block.returned, at) for at, block in enumerate(results) if block.returned is not None]
        for tick, at in sorted(events):
            results[at] = self._take(results[at]) if tick == results[at].taken else self._give_back(results[at])
            while self._idle_bytes > self._idle_limit:
                evictions.append(Eviction(tick, results[at].death, self._remove(next(iter(self._by_age)))))
        return Usage(label, True, results, evictions, len(run.nodes) + 1, idle_before)

    def _take(self, block: Allocation) -> Allocation:
        policy, is_weight = self._policy, block.kind == "weight"
        is_rounded = policy.round_weights if is_weight else policy.round_activations
        size = (policy.bucket if is_rounded else policy.unrounded)(block.requested)
        if is_weight or not (idle := self._idle[block.kind == "staging", size]):
            return replace(block, buffer=next(self._numbers), reserved=size, reused=False, pooled=False)
        buffer = idle[-1]
        return replace(block, buffer=buffer, reserved=self._remove(buffer), reused=True, pooled=False)

    def _give_back(self, block: Allocation) -> Allocation:
        key, policy = (block.kind == "staging", block.reserved), self._policy
        has_room = len(self._idle[key]) < policy.max_idle(block.reserved) and block.reserved <= self._idle_limit
        if not (policy.pooling and has_room and block.kind != "weight"):
            return block
        self._idle[key].append(block.buffer)
        self._by_age[block.buffer] = key
        self._idle_bytes += block.reserved
        return replace(block, pooled=True)

    def _remove(self, buffer: int) -> int:
        _, size = key = self._by_age.pop(buffer)
        self._idle[key].remove(buffer)
        self._idle_bytes -= size
        return size
