"""The smallest change that makes a model's outputs right."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.fusion.bisect import Group, owned_steps
from gpuonnx.analysis.minimize import minimize
from gpuonnx.errors import Cause, InputError
from gpuonnx.files_in_use import NEW_MODEL
from gpuonnx.fixes.float16.convert import Converter
from gpuonnx.fixes.repro.case import unstable_regions
from gpuonnx.fixes.rerun import Rerunner, unrepeatable
from gpuonnx.fixes.workaround.apply import Change, PatchedModel
from gpuonnx.fixes.workaround.confirm import Attempt, RightOutputs
from gpuonnx.fixes.workaround.upcast import NoWorkaround, overflow_region
from gpuonnx.graph.io.save import editable, graph_of, publish_model
from gpuonnx.graph.node import Node
from gpuonnx.runtime.provider.abilities import OPTIMIZATION_LEVELS, Switch
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, listing, printable

_MAX_TRIALS = 24
_NO_KEEPING_ON_CPU = (
    "Keeping a node on the CPU is unavailable, and was not tried: this onnxruntime ignores the setting for it."
)


@dataclass(frozen=True, repr=False)
class Workaround:
    """A change that was run and made the outputs right, or why there is none. It is true if one was found."""

    found: bool
    """False if there is none, or none is needed."""
    message: str
    """What to change and what that gave; or why there is no workaround, and what was tried."""
    code: str = ""
    """The lines to paste, which open `session` with the change. For an `ort` provider, these lines were run."""
    on_cpu: list[str] = field(default_factory=list)
    """The nodes to keep on the CPU."""
    optimization: str | None = None
    """The lower optimization level, if one is needed."""
    float32: list[str] = field(default_factory=list)
    """The nodes to keep in float32."""
    model: Path | None = None
    """The fixed model, if the change needs one. Its inputs and outputs keep their types."""
    error_before: float = math.nan
    """The outputs' largest relative error: infinite if the model failed, NaN if it was not measured."""
    error_after: float = math.nan
    """The same with the change."""
    session_config: dict[str, str] = field(default_factory=dict)
    """The session config entries to add, which turn off an optimization of the provider's own."""
    provider_options: dict[str, str] = field(default_factory=dict)
    """The provider options to add, which do the same."""

    def __bool__(self) -> bool:
        return self.found

    def __repr__(self) -> str:
        return printable(f"{self.message}\n\n{self.code}".strip())


@dataclass(frozen=True)
class _NodeFix:
    """The fix for one culprit."""

    on_cpu: tuple[str, ...] = ()
    float32: tuple[str, ...] = ()


def find_workaround(
    runs: Sequence[tuple[RunRecord, Sequence[NodeVerdict]]], path: str | os.PathLike[str] | None
) -> Workaround:
    """One change for all the runs, which are of one Session."""
    record = runs[0][0]
    if record.kernels is None:
        raise InputError(
            "A workaround is confirmed by running the model, and this result has no Session. Where the model and "
            "the provider are, use gpuonnx.Session(model, provider).diff(result.trace.feeds).workaround()."
        )
    if path is not None:
        record.graph.files.claim(path, NEW_MODEL)
    with Rerunner(record) as rerunner, np.errstate(all="ignore"):
        try:
            return _Search(runs, rerunner).workaround(path)
        except NoWorkaround as reason:
            return Workaround(False, f"No workaround was found: {reason}.")


class _Search:
    def __init__(self, runs: Sequence[tuple[RunRecord, Sequence[NodeVerdict]]], rerunner: Rerunner) -> None:
        self._record, self._rerunner = runs[0][0], rerunner
        self._graph = self._record.graph
        self._records = [record for record, _ in runs]
        self._samples = [record.original_feeds for record in self._records]
        self._culprits = [done for _, judgements in runs for done in judgements if done.verdict in CULPRITS]
        self._unstable = [
            (record, done) for record, judgements in runs for done in judgements if done.verdict == "unstable"
        ]
        self._needs_new_sessions = any(done.cause == Cause.EARLIER_RUN for done in self._culprits)
        self._has_groups = any(done.group for done in self._culprits)
        self._results: dict[Change, Attempt] = {}

    def workaround(self, path: str | os.PathLike[str] | None) -> Workaround:
        if not self._culprits and not self._pinned:
            return Workaround(False, "There is nothing to work around: the diff found no culprit.")
        if rejected := next((done for done in self._culprits if done.cpu_rejects), None):
            raise NoWorkaround(f"the CPU cannot run {rejected.step.node.name!r} either, so the model must be fixed")
        as_shipped = Change(self._rerunner.settings.optimization)
        # A switch is one line, and keeps every node on the GPU.
        if self._rerunner.switches and not self._pinned and not (before := self._result(as_shipped)).is_right:
            for change in (replace(as_shipped, switch=switch) for switch in self._rerunner.switches):
                if self._result(change).is_right:
                    return self._found(change, before, path)
        unchanged = self._change(as_shipped.optimization, [])
        before = self._result(unchanged)
        if before.is_right and self._needs_new_sessions:
            return self._found(unchanged, before, path)
        if before.is_right:
            message = f"No workaround is needed for these inputs: as the model is shipped, {before}."
            return Workaround(False, message, error_before=before.error)
        is_unavailable = False
        for (level, fixes), switch in itertools.product(self._candidates(), [None, *self._rerunner.switches]):
            change = self._change(level, fixes, switch)
            if change.on_cpu and not self._rerunner.can_keep_on_cpu:
                is_unavailable = True
            elif (not switch or self._has_groups) and self._result(change).is_right:
                return self._found(self._reduced(level, fixes, switch), before, path)
        others = {change: result for change, result in self._results.items() if change not in (as_shipped, unchanged)}
        tried = [f"  {self._described(change)}: {result}" for change, result in others.items()]
        lines = [f"No workaround was found. As it is, {before}.", *(["Tried:", *tried] if tried else [])]
        return Workaround(False, "\n".join(lines + [_NO_KEEPING_ON_CPU] * is_unavailable), error_before=before.error)

    def _candidates(self) -> Iterator[tuple[str, list[_NodeFix]]]:
        """Levels and fixes, cheapest first. Float32 keeps a node on the GPU; a lower level slows the whole model."""
        current = self._rerunner.settings.optimization
        required = [_NodeFix(float32=tuple(self._region))] if self._region else []
        required += [_NodeFix(on_cpu=(name,)) for name in self._pinned]
        single = [done for done in self._culprits if not done.group and done.verdict in ("mismatch", "error")]
        on_cpu = [self._on_cpu(done.step.node) for done in single]
        upcast = [self._upcast_or_on_cpu(done) for done in single]
        groups = [self._group_on_cpu(done) for done in self._culprits if done.group and done.cause != Cause.EARLIER_RUN]
        lower = OPTIMIZATION_LEVELS[: OPTIMIZATION_LEVELS.index(current)] if self._rerunner.runs_whole_models else ()
        for level in reversed(lower if groups else (*lower, current)):
            for stabilizers, fixes in itertools.product(self._stabilizers(), (upcast, on_cpu)):
                yield level, list(dict.fromkeys(required + stabilizers + fixes))
        if any(self._graph.nodes_by_name.keys() - group.on_cpu for group in groups):
            for stabilizers in self._stabilizers():
                yield current, list(dict.fromkeys(required + stabilizers + on_cpu + groups))

    def _on_cpu(self, node: Node) -> _NodeFix:
        return _NodeFix(on_cpu=(self._own_name(node),))

    def _group_on_cpu(self, culprit: NodeVerdict) -> _NodeFix:
        nodes = {step.node.name: step.node for record in self._records for step in record.steps}
        return _NodeFix(on_cpu=tuple(self._own_name(nodes[name]) for name in culprit.group))

    def _upcast_or_on_cpu(self, culprit: NodeVerdict) -> _NodeFix:
        node = culprit.step.node
        can_upcast = culprit.mismatches and self._converter.can_convert(node)
        return _NodeFix(float32=(self._own_name(node),)) if can_upcast else self._on_cpu(node)

    def _stabilizers(self) -> list[list[_NodeFix]]:
        """Fixes for unstable nodes: float32, then the CPU; each from where the error began, then from the start."""
        if not self._unstable:
            return [[]]
        regions = [unstable_regions(record, done) for record, done in self._unstable]
        spans = [[step.node for each in regions for step in each[at] if step.placement != "host"] for at in (0, -1)]
        can_convert = self._converter.can_convert
        upcasts = [[_NodeFix(float32=(node.name,)) for node in filter(can_convert, span)] for span in spans]
        return [*filter(None, upcasts), *([self._on_cpu(node) for node in span] for span in spans)]

    def _reduced(self, level: str, fixes: Sequence[_NodeFix], switch: Switch | None) -> Change:
        def suffices(some: Sequence[_NodeFix]) -> bool:
            return self._result(self._change(level, some, switch)).is_right

        return self._change(level, [] if suffices([]) else minimize(fixes, suffices, _MAX_TRIALS)[0], switch)

    def _change(self, level: str, fixes: Sequence[_NodeFix], switch: Switch | None = None) -> Change:
        on_cpu = dict.fromkeys(name for fix in fixes for name in fix.on_cpu)
        float32 = dict.fromkeys(name for fix in fixes for name in fix.float32)
        return Change(level, tuple(on_cpu), tuple(float32), switch, self._needs_new_sessions)

    def _result(self, change: Change) -> Attempt:
        if change not in self._results:
            expected, changed = self._expected, self._changed(change)
            sessions = [[feeds] for feeds in self._samples] if change.new_sessions else [self._samples]
            outcomes = [outcome for samples in sessions for outcome in changed.run(samples)]
            if failure := next(filter(None, (outcome.failure for outcome in outcomes)), None):
                self._results[change] = Attempt(False, math.inf, failure)
            elif not expected:
                self._results[change] = Attempt(True, math.nan)
            else:
                each = [right.result(outcome.outputs) for right, outcome in zip(expected, outcomes, strict=True)]
                self._results[change] = Attempt(all(one.is_right for one in each), max(one.error for one in each))
        return self._results[change]

    def _changed(self, change: Change) -> PatchedModel:
        return PatchedModel(change, self._record, self._converter, self._rerunner)

    @cached_property
    def _expected(self) -> list[RightOutputs]:
        """For each sample, a CPU run in which nothing overflows. Empty if the outputs cannot be compared."""
        graph, rerunner = self._graph, self._rerunner
        if self._region:
            graph = graph_of(self._converter.convert(editable(graph), self._region))
        records = [rerunner.record(graph, feeds) for feeds in self._samples]
        if reason := next(filter(None, map(unrepeatable, records)), ""):
            if all(done.verdict == "error" for done in self._culprits):
                return []
            raise NoWorkaround(f"none could be confirmed, since {reason}")
        unstable = {output for _, done in self._unstable for output in done.impacts}
        return [
            RightOutputs(Group(graph.nodes, record, rerunner.reference, rerunner.settings.tolerance), unstable)
            for record in records
        ]

    @cached_property
    def _converter(self) -> Converter:
        record, rerunner = self._record, self._rerunner
        is_whole = all(record.has(name) for node in self._graph.nodes for name in node.outputs)
        types = record if is_whole else rerunner.record(self._graph, self._samples[0])
        return Converter(types, rerunner.reference, np.float16, np.float32)

    @cached_property
    def _region(self) -> list[str]:
        seeds = [done.step.node for done in self._culprits if done.verdict == "overflow"]
        return overflow_region(self._graph, self._samples, seeds, self._converter, self._rerunner) if seeds else []

    @cached_property
    def _pinned(self) -> list[str]:
        """The Session's on_cpu nodes. They may hide a culprit, and onnxruntime's whole model ignores on_cpu."""
        steps = [step for record in self._records for step in record.steps if self._rerunner.scripts]
        kept = (step.node for step in steps if step.is_pinned and self._rerunner.settings.on_cpu)
        return list(dict.fromkeys(map(self._own_name, kept)))

    def _own_name(self, node: Node) -> str:
        """A step within a body is named by its path, but the model knows the node by its own name."""
        if node.name in self._graph.nodes_by_name:
            return node.name
        original = next((each for each in self._graph.all_nodes() if each.source is node.source), None)
        owners = (owner for record in self._records for owner, step in owned_steps(record) if step.node is node)
        return (original or next(owners)).name

    def _described(self, change: Change) -> str:
        parts = ["open a new session for each run"] * change.new_sessions
        if change.switch:
            parts.append(f"turn off {change.switch.feature} ({change.switch})")
        if change.on_cpu:
            parts.append(f"keep {count(len(change.on_cpu), 'node')} on the CPU ({listing(change.on_cpu)})")
        if change.float32:
            parts.append(f"keep {count(len(change.float32), 'node')} in float32 ({listing(change.float32)})")
        if change.optimization != self._rerunner.settings.optimization:
            parts.append(f"lower the optimization level to {change.optimization!r}")
        return ", and ".join(parts)

    def _found(self, change: Change, before: Attempt, path: str | os.PathLike[str] | None) -> Workaround:
        settings, changed, after = self._rerunner.settings, self._changed(change), self._result(change)
        if change.new_sessions and before.is_right:  # that was measured with new sessions too
            before = Attempt(False, max(done.impact for done in self._culprits), self._culprits[0].failure)
        lines = [f"Workaround: {self._described(change)}.", f"Before, {before}.", f"After, {after}."]
        if not self._expected:
            lines.append("The outputs cannot be compared with the CPU's, so only the failure is known to be gone.")
        is_model_wide = change.switch or change.optimization != settings.optimization
        if not is_model_wide and (left := self._unfixed(change)):
            lines.append(
                f"Left as they are, since they do not make the outputs wrong for these inputs: {listing(left)}."
            )
        written = None
        if changed.is_edited:
            target = _unused_path(settings.model) if path is None else path
            written = publish_model(changed.model, target, self._graph.files)
            lines.append(f"The fixed model is {written}.")
        return Workaround(
            True,
            "\n".join(lines),
            changed.code(str(written or settings.model or "model.onnx")),
            list(change.on_cpu),
            None if change.optimization == settings.optimization else change.optimization,
            list(change.float32),
            written,
            before.error,
            after.error,
            dict(change.switch.session_config) if change.switch else {},
            dict(change.switch.provider_options) if change.switch else {},
        )

    def _unfixed(self, change: Change) -> list[str]:
        names = dict.fromkeys(
            self._own_name(done.step.node)
            for done in self._culprits
            if done.cause not in (Cause.ROUNDING, Cause.EARLIER_RUN)
        )
        return [name for name in names if name not in change.on_cpu + change.float32]


def _unused_path(source: str) -> Path:
    """A new file name for the fixed model, in the working folder."""
    stem = f"{Path(source).stem or 'model'}.mended"
    names = itertools.chain([f"{stem}.onnx"], (f"{stem}-{number}.onnx" for number in itertools.count(2)))
    return next(Path(name) for name in names if not (Path(name).exists() or Path(f"{name}.data").exists()))
