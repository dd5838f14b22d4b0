"""Decides what is kept of each step's diff, so that memory does not grow with the steps."""

import math
from collections import ChainMap, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, TypeVar, cast

from gpuonnx.analysis.decoding.cache import extends, start_of
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.numerics.compare import Mismatch
from gpuonnx.graph.values import Value, same
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.runtime.tensor_store.store import Budget, Store

T = TypeVar("T")

_MAX_REPEATS = 3  # failing steps that are kept in full although they blame no new node
_MAX_REPEATED_BYTES = 128 << 20  # of the culprits' tensors in the other failing steps
_MAX_RECENT = 8
_NO_TENSORS: Mapping[str, Value] = MappingProxyType({})


class StepEvidence:
    """A step that is kept in full has all its tensors. Any other has its inputs, its outputs and its culprits'.

    All of them go to disk. A cache that only grows is not copied: each step gets a view of a later step's.
    """

    def __init__(self, cache: Mapping[str, str], budget: Budget) -> None:
        """`cache` maps the cache's inputs to their outputs."""
        self._cache = cache
        self._budget = Budget(0 if math.isfinite(budget.limit) else math.inf, budget.folder)
        self.blamed: set[str] = set()
        self._repeats = self._repeated_bytes = 0
        # For each cache input, where its views will go, under what name and in what shape.
        self._waiting: dict[str, list[tuple[dict[str, Value], str, tuple[int, ...]]]] = {name: [] for name in cache}
        self._steps: dict[tuple[str, str], NodeRecord] = {}
        self._recent: deque[Any] = deque(maxlen=_MAX_RECENT)

    def wants_in_full(self, judgements: Sequence[NodeVerdict]) -> bool:
        """Call once for each diff."""
        names = {done.step.node.name for done in judgements if done.verdict in CULPRITS}
        is_new = not names <= self.blamed
        self.blamed |= names
        self._repeats += bool(names) and not is_new
        return is_new or (bool(names) and self._repeats <= _MAX_REPEATS)

    def keep_in_full(self, record: RunRecord, cpu_run: RunRecord) -> None:
        for run in (record, cpu_run):
            run.tensors = self._stored(run.tensors)

    def keep_outline(
        self,
        record: RunRecord,
        cpu_run: RunRecord,
        judgements: Sequence[NodeVerdict],
        feeds: Mapping[str, Value],
        fed_back: Mapping[str, Value],
    ) -> None:
        """`feeds` are the arrays themselves, so that one that every step reads is stored once."""
        views: dict[str, Value] = {}
        for past, present in self._cache.items():
            self._waiting[past].append((views, past, getattr(feeds[past], "shape", ())))
            value: Value = record.tensors.get(present)
            if getattr(value, "size", 0) and same(value, fed_back[present]) and extends(feeds[past], value):
                self._waiting[past].append((views, present, value.shape))
        inputs = {name: value for name, value in feeds.items() if name not in self._cache}
        outputs = [name for name in record.graph.outputs if name not in self._cache.values()]
        blamed = self._culprit_tensors(record, judgements)
        for run in (record, cpu_run):
            kept = {name: run.tensors[name] for name in (*blamed, *outputs) if name in run.tensors} | inputs
            run.uncaptured = self._once(run.tensors.keys() - kept.keys())
            run.tensors, run.budget = self._stored(kept), self._budget
            run.steps = [self._shared(run.provider, step) for step in run.steps]
        record.tensors = ChainMap(record.tensors, views)
        record.environment = self._once(record.environment)
        for done, step in zip(judgements, record.steps, strict=True):
            done.step, done.evidence = step, step.originals
            done.fallout = ()
            if blamed and done.verdict in CULPRITS:
                done.mismatches = [_StoredMismatch(each, self._stored(vars(each))) for each in done.mismatches]
                done.earlier_feeds = list(map(self._stored, done.earlier_feeds))
                done.together, done.wrong_together = self._stored(done.together), self._stored(done.wrong_together)
            else:
                done.mismatches = done.earlier_feeds = ()
                done.together = done.wrong_together = _NO_TENSORS

    def _culprit_tensors(self, record: RunRecord, judgements: Sequence[NodeVerdict]) -> list[str]:
        """What the culprits read and wrote, while there is room. A fault may repeat at thousands of steps."""
        culprits = [done for done in judgements if done.verdict in CULPRITS]
        blamed = {name for done in culprits for name in (done.step.node.name, *done.group, *done.path)}
        nodes = (step.node for step in record.steps if step.node.name in blamed)
        names = [
            name
            for name in dict.fromkeys(n for node in nodes for n in node.reads + node.outputs)
            if name in record.tensors
        ]
        self._repeated_bytes += sum(getattr(record.tensors[name], "nbytes", 0) for name in names)
        return names if self._repeated_bytes <= _MAX_REPEATED_BYTES else []

    def advance(self, before: Mapping[str, Value], after: Mapping[str, Value], is_kept: bool) -> None:
        """Call for each step. Where it has rewritten a cache tensor, earlier steps lose that, unless it is kept."""
        for name, waiting in self._waiting.items():
            if waiting and not extends(before[name], after[name]):
                self.share({name: before[name]} if is_kept else {})
                waiting.clear()

    def share(self, cache: Mapping[str, Value]) -> None:
        """Give the steps so far their views of this cache."""
        for line, value in cache.items():
            for views, name, shape in self._waiting[line] if hasattr(value, "shape") else ():
                views[name] = start_of(value, shape)

    def _stored(self, tensors: Mapping[str, Value]) -> Store:
        store = Store(self._budget)
        store.update(tensors)
        return store

    def _shared(self, provider: str, step: NodeRecord) -> NodeRecord:
        """Most nodes have the same record at every step. Those of a branch are copied anew for each visit."""
        known, node = self._steps.setdefault(key := (provider, step.node.name), step), step.node
        if (
            node.source is not None
            and not node.exit
            and known.node.source is node.source
            and known.node.reads == node.reads
        ):
            step = replace(step, node=known.node)
        self._steps[key] = known if known == step else step
        return self._steps[key]

    def _once(self, value: T) -> T:
        """An equal value of a recent step, or else this one."""
        if value not in self._recent:
            self._recent.append(value)
        return cast(T, self._recent[self._recent.index(value)])


class _StoredMismatch(Mismatch):
    _values: Store

    def __init__(self, mismatch: Mismatch, values: Store) -> None:
        vars(self).update(tensor=mismatch.tensor, worst=mismatch.worst, bound=mismatch.bound, _values=values)

    got: Any = property(lambda self: self._values["got"])
    expected: Any = property(lambda self: self._values["expected"])
    wrong: Any = property(lambda self: self._values["wrong"])


def without_views(record: RunRecord) -> RunRecord:
    """For a file or a page, which would hold each view as a copy."""
    return replace(record, tensors=record.tensors.maps[0]) if isinstance(record.tensors, ChainMap) else record
