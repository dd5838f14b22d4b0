"""Gives each node its verdict, keeping a CPU reference run in step with the provider's."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from gpuonnx.analysis.diff import reference_run as pure_run
from gpuonnx.analysis.diff.impact import measure_impacts, planted_faults, replay_faults
from gpuonnx.analysis.diff.nonfinite import is_caused_by_nonfinite_inputs
from gpuonnx.analysis.diff.threads import Threads, cores, start
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict, mismatch_cause
from gpuonnx.analysis.numerics.compare import Mismatch, Tolerance
from gpuonnx.analysis.numerics.high_precision import Float32Run
from gpuonnx.analysis.numerics.messages import overflow_message, sanitizer_message
from gpuonnx.analysis.numerics.operators.table import permitted
from gpuonnx.analysis.numerics.overflow import Overflow, at_limit, harmful
from gpuonnx.analysis.numerics.precision.allowed import allowed
from gpuonnx.analysis.numerics.precision.formats import number_format
from gpuonnx.analysis.numerics.precision.probing import Prober
from gpuonnx.analysis.numerics.recompute import LocalCheck, check_node
from gpuonnx.errors import Cause
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, describe, is_float, is_half, same
from gpuonnx.runtime.messages import failure_message
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord

Evidence = TypeVar("Evidence", Mismatch, Overflow)

_MIN_FOR_A_THREAD = 128 << 10  # bytes that a node reads and writes
_MAX_AHEAD = 192 << 20  # bytes of results that await their verdict; the work on them takes several times that


@dataclass(frozen=True)
class _PendingCheck:
    """The work on one step, which may be under way."""

    judgement: NodeVerdict
    own: Future[LocalCheck]
    cpu_run: Future[tuple[bool, Future[float]]]  # whether the reference run computed the node, and the total error
    wide: Future[None]  # the float32 run's step
    recheck: Callable[[], LocalCheck | None] | None  # for a node that was checked before the provider had been probed
    nbytes: int
    last_uses: Sequence[str]


class Judge:
    def __init__(
        self,
        record: RunRecord,
        reference: Reference,
        tolerance: Tolerance,
        forgets: bool = False,
        prober: Prober | None = None,
    ) -> None:
        """`record` holds only the feeds so far. The run goes on to fill it.

        A judge that `forgets` drops what the record's `capture` leaves out, as soon as no verdict can need it.
        With a `prober`, it finds out the provider's arithmetic as soon as a node is beyond that of its type.
        """
        self._record = record
        self._reference = reference
        self._tolerance = tolerance
        self._forgets = forgets
        self._prober = prober
        self._overflows: list[Overflow] = []
        self._suspects: dict[str, str] = {}  # for each tensor downstream of a mismatch, that node's name
        self._unverified: dict[str, str] = {}  # the same for a kernel with no reference
        self.replaced: set[str] = set()
        self._replacements: dict[str, str] = {}  # for each tensor that follows from a replaced one, that one's name
        # Never dropped: what another run would not give again, and the conditions that a Loop's last step reads.
        self._held: set[str] = set()
        self._threads: Threads | None = None
        self._turns: deque[_PendingCheck] = deque()
        self._bytes_ahead = 0
        self._has_halves = False  # until it does, the float32 run has nothing to do
        self._evidence = record.new_store()
        self.cpu_run = RunRecord(record.graph, "cpu", reference.device, record.seed, budget=record.budget)
        self.cpu_run.probed = record.probed
        self.cpu_run.tensors = record.new_store("pure")
        self.cpu_run.tensors.update(record.tensors)
        self.float32_run = Float32Run(record, reference)
        self.judgements: list[NodeVerdict] = []
        self.with_faults: dict[str, Value] = {}  # the reference run's outputs that the planted wrong elements change

    @contextmanager
    def overlapped(self) -> Iterator[None]:
        """Within this, nodes are judged on other threads, and a judgement is complete only after `settle`."""
        self._threads = Threads() if self._reference.is_thread_safe and cores() > 1 else None
        try:
            yield
            self.settle()
        finally:
            threads, self._threads = self._threads, None
            self._turns.clear()  # after an exception, these stay unchecked
            if threads:
                threads.close()
            self._record.budget.tidy()

    def observe(self, step: NodeRecord, last_uses: Sequence[str] = ()) -> NodeVerdict:
        """Judge the step that the record has just gained. `conclude` may revise what depends on later ones."""
        judgement = NodeVerdict(step, reason=step.reason, evidence=step.originals)
        step.replaced_reads = frozenset(self.replaced.intersection(step.node.reads))
        self.judgements.append(judgement)
        node, record = step.node, self._record
        self._held.update(node.outputs if step.patched else (), step.control_deps)
        made = _nbytes([record.tensors.get(name) for name in node.outputs])
        is_large = False
        if step.reached and all(map(record.has, node.reads + node.outputs)):
            inputs, got = self._values(node.reads), self._values(node.outputs)
            is_large = made + _nbytes(inputs) >= _MIN_FOR_A_THREAD
            if not (is_cpus := not (_is_providers(step) or step.patched)):
                declared = [getattr(record.graph.declared.get(name), "dtype", None) for name in node.outputs]
                actual = [getattr(value, "dtype", None) for value in got]
                self._reference.expect(node, [b if a is None else a for a, b in zip(declared, actual, strict=True)])
            check, recheck = self._checks(node, inputs, got, is_cpus)
        else:
            check, recheck = LocalCheck, None
        threads = self._threads if is_large else None
        own = start(threads.unordered if threads else None, check)
        in_order = self._threads if is_large or self._turns else None
        cpu_run = start(in_order.ordered if in_order else None, self._advance_reference_run, step, own, threads)
        self._has_halves |= any(is_half(record.tensors.get(name)) for name in node.outputs)
        wide = start(
            in_order.wide if in_order and self._has_halves else None, self.float32_run.advance, step, last_uses
        )
        self._turns.append(_PendingCheck(judgement, own, cpu_run, wide, recheck, made, last_uses))
        self._bytes_ahead += made
        self.settle(min(_MAX_AHEAD, record.budget.limit * 0.4))
        return judgement

    def _checks(
        self, node: Node, inputs: Sequence[Value], got: Sequence[Value], is_cpus: bool
    ) -> tuple[Callable[[], LocalCheck], Callable[[], LocalCheck | None] | None]:
        """The check, and what to do if it fails. Probing waits for that, since most providers never need it."""
        check, prober = partial(check_node, node, inputs, got, self._reference, self._tolerance, is_cpus), self._prober
        if prober is None or self._tolerance or prober.covers(node, inputs):
            return partial(check, allowed(node, inputs, self._record.probed)), None

        def recheck() -> LocalCheck | None:
            prober.cover(node, inputs)
            lowerings = allowed(node, inputs, self._record.probed)
            return check(lowerings) if lowerings != permitted(node) else None

        return partial(check, permitted(node)), recheck

    def _advance_reference_run(
        self, step: NodeRecord, own: Future[LocalCheck], threads: Threads | None
    ) -> tuple[bool, Future[float]]:
        is_computed = pure_run.advance(self.cpu_run, self._record, step, self._reference, own)
        got, want = self._record.tensors, self.cpu_run.tensors
        pairs = [(got[name], want[name]) for name in step.node.outputs if name in got and name in want]
        if threads:
            start(threads.unordered, self._record.budget.spill_ahead)
        return is_computed, start(threads.unordered if threads else None, pure_run.total_error, pairs)

    def settle(self, most_ahead: float = -1) -> None:
        """Complete the judgements in order: those that are ready, and more until only so many bytes await theirs."""
        while self._turns:
            turn = self._turns[0]
            is_ready = turn.own.done() and turn.wide.done() and turn.cpu_run.done() and turn.cpu_run.result()[1].done()
            if not is_ready and self._bytes_ahead <= most_ahead:
                return
            own, (is_computed, total_error) = turn.own.result(), turn.cpu_run.result()
            turn.wide.result()
            if turn.recheck and own.comparison and any(wrong.wrong is not None for wrong in own.comparison.mismatches):
                own = start(None, turn.recheck).result() or own
            judgement = turn.judgement
            judgement.is_adopted, judgement.total_error = not is_computed, total_error.result()
            self._decide(judgement, own)
            self._turns.popleft()
            self._bytes_ahead -= turn.nbytes
            # What comes before the first trouble cannot be changed by it, and so is never replayed.
            self._forgets &= judgement.verdict not in CULPRITS and not self._overflows
            if judgement.is_adopted:
                self._held.update(judgement.step.node.outputs)
            if self._forgets:
                for record in (self._record, self.cpu_run):
                    record.forget(self._record.unwanted.intersection(turn.last_uses) - self._held)

    def _decide(self, judgement: NodeVerdict, own: LocalCheck) -> None:
        step, node = judgement.step, judgement.step.node
        checked, made = self._take(judgement, own), [name for name in node.outputs if name]
        suspect = _origin(self._suspects, step.control_deps + node.reads)
        replacement = _origin(self._replacements, step.control_deps + node.reads)
        if checked.cause == Cause.HOST_MEMORY:
            judgement.cause, judgement.reason = checked.cause, str(checked.cpu_failure or checked.failure)
        elif checked.failed and suspect and self._is_victim(judgement, checked):
            judgement.reason = f"its inputs were made invalid by the fault at {suspect!r}"
        elif replacement and (checked.cpu_rejects or judgement.is_vacuous):
            what = "made invalid" if checked.cpu_rejects else "left empty or NaN"
            judgement.cause = Cause.REPLACEMENT
            judgement.reason = f"its inputs were {what} by the replacement of {replacement!r} in the stepper"
        elif checked.failed:
            judgement.cpu_rejects = checked.cpu_rejects or not checked.failure
            judgement.cause, judgement.failure = checked.cause, checked.failure
            doubts = self._doubts(node) if checked.cpu_rejects else []
            judgement.verdict, judgement.message = "error", "\n".join([failure_message(checked), *doubts])
        elif step.kernel_log.faults:
            judgement.verdict, judgement.message = "mismatch", sanitizer_message(step, judgement.message)
            judgement.cause = Cause.SANITIZER
        elif suspect and judgement.mismatches:
            healthy = {name: self.cpu_run.value(name) for name in node.reads if name and self.cpu_run.has(name)}
            wrong = judgement.mismatches
            self._excuse_nonfinite_inputs(judgement, healthy, f"the fault at {suspect!r}")
            if judgement.has_nonfinite_cause:
                culprit = next(done for done in self.judgements if done.step.node.name == suspect)
                culprit.fallout = (*culprit.fallout, *wrong)
        if spots := " ".join(step.kernel_log.blind_spots):
            judgement.reason = ". ".join(filter(None, [judgement.reason, f"Sanitizer: {spots}"]))
        if replacement:
            self._replacements.update(dict.fromkeys(made, replacement))
            judgement.message += self.replacement_remark(node) if judgement.message else ""
        if suspect or judgement.mismatches:
            self._suspects.update(dict.fromkeys(made, suspect or node.name))
        if source := _origin(self._unverified, node.reads):
            self._unverified.update(dict.fromkeys(made, source))

    def _take(self, judgement: NodeVerdict, own: LocalCheck) -> NodeRecord:
        """Enter what the check found. Returns the step with any rejection added."""
        step, node, comparison = judgement.step, judgement.step.node, own.comparison
        if own.is_random:
            judgement.reason = "; ".join(filter(None, [step.reason, "random, so the reference adopts its draws"]))
        elif own.cpu_failure and own.cpu_failure.cause == Cause.UNSUPPORTED:
            self._unverified.update(dict.fromkeys(filter(None, node.outputs), node.name))
            judgement.reason = f"no reference: {own.cpu_failure}. Give the kernel one with reference="
        elif own.cpu_failure:
            return replace(step, cpu_failure=own.cpu_failure, inputs=tuple(map(describe, self._values(node.reads))))
        elif comparison and own.is_vacuous and _is_providers(step):
            judgement.reason, judgement.is_vacuous = "it met only empty or all-NaN tensors, which prove nothing", True
        elif comparison and (comparison.mismatches or _is_providers(step)):
            judgement.verdict, judgement.message = "mismatch" if comparison.mismatches else "ok", own.message
            judgement.cause = mismatch_cause(comparison.mismatches) if comparison.mismatches else None
            judgement.mismatches = tuple(map(self._offloaded, comparison.mismatches))
            judgement.own_error, judgement.bound_ratio = comparison.error, comparison.bound_ratio
            judgement.lowerings = comparison.lowerings
            judgement.computed_in = number_format(comparison.lowerings, self._values(node.outputs + node.inputs))
        self._overflows += map(self._offloaded, own.overflows)
        return step

    def _offloaded(self, evidence: Evidence) -> Evidence:
        """A fault in every layer would otherwise keep most of the run in memory."""
        return replace(evidence, **{key: self._evidence.offloaded(value) for key, value in vars(evidence).items()})

    def _is_victim(self, judgement: NodeVerdict, checked: NodeRecord) -> bool:
        """Whether a node downstream of a culprit fails only because of it."""
        step, cpu_run = judgement.step, self.cpu_run
        control_deps = [name for name in step.control_deps if name in self._suspects and cpu_run.has(name)]
        if any(not same(self._record.value(name), cpu_run.value(name)) for name in control_deps):
            return True  # a healthy run would not have come here
        if judgement.is_adopted:
            return False  # it cannot be computed from healthy inputs either
        reads = filter(cpu_run.has, step.node.reads)
        is_misshapen = any(describe(self._record.value(name)) != describe(cpu_run.value(name)) for name in reads)
        return checked.cpu_rejects or is_misshapen

    def _excuse_nonfinite_inputs(self, judgement: NodeVerdict, healthy: Mapping[str, Value], cause: str) -> None:
        """Shaders may make anything of a NaN or an infinity, and a healthy run would not have met these."""
        node = judgement.step.node
        if is_caused_by_nonfinite_inputs(
            node, self._values(node.reads), healthy, judgement.mismatches, self._reference
        ):
            judgement.excuse(f"it differs from the CPU only where {cause} fed it NaN or Inf")
            judgement.has_nonfinite_cause = True

    def _doubts(self, node: Node) -> list[str]:
        """What else could have made a node's inputs invalid."""
        lines = []
        if source := _origin(self._unverified, node.reads):
            lines.append(f"Or else {source!r} is: its kernel's result leads here, and has no reference to check it.")
        if self._record.seed is not None:
            lines.append("The inputs were generated, and may not suit the model. Try real ones.")
        return lines

    def replace(self, name: str, value: Value) -> None:
        """Put the user's value into both records. No fault passes through it."""
        for done in self.judgements if name not in self.replaced else ():
            if done.verdict in CULPRITS and name in done.step.node.outputs:
                done.message += f"\n{name!r} was then replaced in the stepper, so later nodes do not get this result."
        for record in (self._record, self.cpu_run):
            record.replace_value(name, value)
        self.replaced.add(name)
        self._replacements[name] = name
        self._held.add(name)
        self.float32_run.tensors.pop(name, None)
        self._suspects.pop(name, None)

    def replacement_remark(self, node: Node) -> str:
        """A line for a finding, if what the node made follows from a replaced tensor."""
        sources = {self._replacements.get(name, name) for name in node.outputs if name} - set(node.outputs)
        return f"\nIts inputs follow from {min(sources)!r}, which was replaced in the stepper." if sources else ""

    def conclude(self) -> list[NodeVerdict]:
        """Add the verdicts that depend on what came later in the run."""
        with np.errstate(all="ignore"):
            affected = self._mark_inherited()
            # What overflows only because a culprit fed it too much is not the model's fault.
            own = [
                found for found in self._overflows if found.tensor not in affected or self._reference_overflows(found)
            ]
            judgements = {judgement.step.node: judgement for judgement in self.judgements}
            rejected = [node for node, done in judgements.items() if done.verdict == "error" and done.cpu_rejects]
            for harm in harmful(own, self._record, self._reference, rejected):
                node = harm.overflow.node
                if judgements[node].verdict not in CULPRITS:
                    judgements[node].verdict, judgements[node].cause = "overflow", Cause.OVERFLOW
                    judgements[node].impacts = harm.impacts
                    judgements[node].message = overflow_message(harm, self._values(node.inputs))
                    judgements[node].message += self.replacement_remark(node)
                for victim in harm.broken:
                    judgements[victim].excuse(f"its inputs were made invalid by the overflow at {node.name!r}")
                for done in (done for done in self.judgements if done.mismatches and not done.step.kernel_log.faults):
                    self._excuse_nonfinite_inputs(
                        done, harm.healed(done.step.node.reads), f"the overflow at {node.name!r}"
                    )
        return self.judgements

    def add_impacts(self) -> None:
        """For a finished run: measure what each culprit that is new does to the outputs."""
        with np.errstate(all="ignore"):
            for done in (done for done in self.judgements if done.together and not done.impacts):
                pairs = [
                    (got, self.cpu_run.value(name)) for name, got in done.together.items() if self.cpu_run.has(name)
                ]
                done.total_error = pure_run.total_error(pairs)
            measure_impacts(self.judgements, self._record, self.cpu_run, self._reference, self.with_faults)

    def _mark_inherited(self) -> set[str]:
        """Plant the wrong elements in the reference run. A threshold could not tell their effect from rounding."""
        edits = planted_faults(self.judgements, self._record)
        affected, self.with_faults = replay_faults(self.cpu_run, self._reference, edits)
        for judgement in self.judgements:
            is_off = judgement.total_error > 0 and not affected.isdisjoint(judgement.step.node.outputs)
            if judgement.verdict == "ok" and is_off:
                judgement.verdict = "inherited"
        return affected

    def _reference_overflows(self, overflow: Overflow) -> bool:
        value: Value = self.cpu_run.tensors.get(overflow.tensor)
        return is_float(value) and value.shape == overflow.where.shape and bool(at_limit(value)[overflow.where].any())

    def _values(self, names: Sequence[str]) -> list[Value]:
        return [self._record.value(name) for name in names]


def _is_providers(step: NodeRecord) -> bool:
    return step.placement == "gpu" and not step.failure


def _nbytes(values: Sequence[Value]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values)


def _origin(origins: Mapping[str, str], names: Sequence[str]) -> str | None:
    return next((origins[name] for name in names if name in origins), None)
