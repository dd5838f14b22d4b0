"""One step of a decoding: what it is fed, what its runs gave, and how those compare."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from gpuonnx.analysis.decoding.cache import misshapen, written_error
from gpuonnx.analysis.decoding.log import StepLog, compare_logits
from gpuonnx.errors import Failure, InputError
from gpuonnx.graph.decoding.feeds import Cache, StepFeeds
from gpuonnx.graph.decoding.wiring import Wiring
from gpuonnx.graph.values import Value, describe
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.patch import Patch, apply_patch
from gpuonnx.runtime.provider.abilities import Feeds, KeptRuns, RunsAhead
from gpuonnx.runtime.provider.base import Provider
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.runtime.run_setup import RunSetup

Outputs = Mapping[str, Value]  # empty if any is missing


@dataclass
class UnjudgedRun:
    outputs: Outputs = field(default_factory=dict)
    declined: set[str] = field(default_factory=set)  # the nodes that the provider passed to the CPU
    failed: NodeRecord | None = None


def run_unjudged(setup: RunSetup, provider: Provider, feeds: Feeds, names: list[str], patch: Patch) -> UnjudgedRun:
    """Run node by node for the named outputs."""
    executor = Executor(setup.graph, setup.plan, provider, setup.reference, feeds)
    executor.kept.update(names)
    declined = set()
    for step in executor:
        if step.failed:
            return UnjudgedRun(failed=step)
        if step.declined:
            declined.add(step.node.name)
        apply_patch(executor, step, patch)
    return UnjudgedRun(executor.values(names), declined)


class DecodeStep:
    """It may be judged after later steps have run, so it keeps its own view of the loop's state."""

    def __init__(self, wiring: Wiring, source: StepFeeds, cache: Cache, cpu_cache: Cache) -> None:
        self._wiring, self._source = wiring, copy.copy(source)
        self.number, self.label = source.step, f"step {source.step}"
        self.cache, self.cpu_cache = cache, cpu_cache
        shared = source.feeds()
        self.feeds, self.cpu_feeds = shared | cache, shared | cpu_cache
        self.run = UnjudgedRun()  # the whole model's or the quick one, if there is either
        self.late_failure: Failure | None = None  # why a replayed run was given up
        self.kept: KeptRuns | None = None
        # Those that decoding goes on from, and how they compare.
        self.outputs: Outputs = {}
        self.cpu_outputs: Outputs = {}
        self.entry: StepLog | None = None

    def run_whole_model(self, provider: RunsAhead, names: list[str], times: int) -> None:
        self.kept = provider.run_ahead(self.feeds, times)
        results = self.kept.outputs
        self.run = UnjudgedRun({} if results is None else dict(zip(names, results, strict=True)))

    def recalled(self, provider: RunsAhead | None) -> AbstractContextManager[None]:
        """Within this, a diff judges the runs of the whole model that this step has made."""
        return provider.recalling(self.kept) if provider and self.kept else nullcontext()

    def recorded(self, record: RunRecord) -> Outputs:
        names = self._wiring.outputs
        return {name: record.value(name) for name in names} if all(map(record.has, names)) else {}

    def logits(self, outputs: Outputs) -> Value:
        return self._source.last_logits(outputs.get(self._wiring.logits))

    def taken(self, outputs: Outputs) -> Outputs:
        """What decoding takes from each output."""
        if not outputs:
            return {}
        cache = self._source.next_cache(self.cache, outputs)
        presents = {present: cache[past] for past, present in self._wiring.cache.items()}
        return {self._wiring.logits: self.logits(outputs), **presents}

    def next_caches(self) -> tuple[Cache, Cache]:
        next_cache = self._source.next_cache
        return next_cache(self.cache, self.outputs), next_cache(self.cpu_cache, self.cpu_outputs)

    def compare(self) -> StepLog:
        entry = compare_logits(self.logits(self.outputs), self.logits(self.cpu_outputs))
        if not entry.choices:
            return entry
        cache, cpu_cache = self.next_caches()
        return replace(entry, cache_error=written_error((self.cache, cache), (self.cpu_cache, cpu_cache)))

    def obstacle(self) -> str:
        """Why decoding cannot go on from its outputs; empty if it can."""
        outputs, cpu_outputs, name = self.outputs, self.cpu_outputs, self._wiring.logits
        if not (outputs and cpu_outputs):
            return "its outputs were not computed"
        if self.logits(cpu_outputs) is None:
            raise InputError(f"The output {name!r}, {describe(cpu_outputs[name])}, holds no logits for the next token.")
        cache, cpu_cache = self.next_caches()
        got, want = {name: outputs[name]}, {name: cpu_outputs[name]}
        for past, present in self._wiring.cache.items():
            got[present], want[present] = cache[past], cpu_cache[past]
        wrong = misshapen(got, want)
        return f"{wrong!r} is {describe(got[wrong])}, and not {describe(want[wrong])}" if wrong else ""
