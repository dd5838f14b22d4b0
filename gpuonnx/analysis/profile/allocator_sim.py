"""GPU memory along a run: as measured, or replayed under another allocator's rules."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpuonnx.analysis.profile.arena import SimulatedArena
from gpuonnx.analysis.profile.usage import Usage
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
    is_arena: bool = False  # it carves requests out of large regions, and has no buckets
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
        Policy("ort:cuda", int, int, is_arena=True, round_weights=True),
        Policy("exact", int, int, pooling=False),
    ]
}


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
    if policy == _own_policy(runs[0]):
        changed = runs[0].allocator_switches | changed
    label = ", ".join([policy, *(f"{name}={value}" for name, value in changed.items())])
    rules = replace(POLICIES[policy], **changed)
    pool = (
        SimulatedArena(doubles=rules.round_activations, holds_weights=rules.round_weights)
        if rules.is_arena and rules.pooling
        else _SimulatedPool(rules, runs[0].idle_limit if rules.has_idle_limit else math.inf)
    )
    return [pool.replay(run, f"{label} (simulated)") for run in runs]


def side_by_side(runs: Sequence[Measurement], **switches: bool | None) -> list[list[Usage]]:
    """What was measured, or else the provider's own policy, and then the others."""
    is_measured = runs[0].has_pool_log
    is_repeat = is_measured and all(value is None for value in switches.values())
    names = sorted(POLICIES, key=lambda name: name != _own_policy(runs[0]))
    others = [usages(runs, name, **switches) for name in names if not (name == runs[0].allocator and is_repeat)]
    return [usages(runs), *others] if is_measured else others


def _own_policy(run: Measurement) -> str:
    if run.allocator in POLICIES:
        return run.allocator
    return "ort:cuda" if run.arena else "exact"


class _SimulatedPool:
    def __init__(self, policy: Policy, idle_limit: float) -> None:
        self._policy, self._idle_limit = policy, idle_limit
        self._idle: dict[tuple[bool, int], list[int]] = defaultdict(list)  # a mappable buffer serves no shader
        self._by_age: dict[int, tuple[bool, int]] = {}
        self._numbers = itertools.count()
        self._idle_bytes = 0

    def replay(self, run: Measurement, label: str) -> Usage:
        results, evictions, idle_before = list(run.allocations), [], self._idle_bytes
        for tick, at in run.buffer_events():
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
