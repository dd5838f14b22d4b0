"""Gives each node its verdict, keeping a CPU reference run in step with the provider's."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from gpuonnx.analysis.diff import reference_run
from gpuonnx.analysis.diff.impact import measure_impacts, planted_faults, replay_faults
from gpuonnx.analysis.diff.nonfinite import is_caused_by_nonfinite_inputs
from gpuonnx.analysis.diff.threads import MIN_FOR_A_THREAD, Threads, cores, one_blas_thread, start
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict, mismatch_cause
from gpuonnx.analysis.numerics.compare import Mismatch, Tolerance
from gpuonnx.analysis.numerics.messages import overflow_message, sanitizer_message
from gpuonnx.analysis.numerics.operators.table import permitted
from gpuonnx.analysis.numerics.overflow import Harm, Overflow, at_limit, harmful
from gpuonnx.analysis.numerics.precision.formats import number_format
from gpuonnx.analysis.numerics.precision.probing import Prober, allowed
from gpuonnx.analysis.numerics.recompute import LocalCheck, check_node
from gpuonnx.analysis.numerics.replay import Float32Run
from gpuonnx.errors import Cause
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, describe, is_float, is_half, same
from gpuonnx.runtime.messages import failure_message
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord

Evidence = TypeVar("Evidence", Mismatch, Overflow)

_MAX_AHEAD = 192 << 20  # bytes of results that await their verdict; the work on them takes several times that


Recheck = Callable[[], LocalCheck | None]


@dataclass(frozen=True)
class _PendingCheck:
    """The work on one step, which may still be running."""

    judgement: NodeVerdict
    own: Future[LocalCheck]
    cpu_run: Future[tuple[bool, Future[float]]]  # whether the reference run computed the node, and the total error
    float32_run: Future[None]
    recheck: Recheck | None  # for a node that was checked before the provider had been probed
    nbytes: int
    last_uses: Sequence[str]

    @property
    def is_ready(self) -> bool:
        return self.own.done() and self.float32_run.done() and self.cpu_run.done() and self.cpu_run.result()[1].done()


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
        With a `prober`, it probes the provider's precision the first time that a node exceeds its type's bound.
        """
        self.record, self.reference, self.tolerance = record, reference, tolerance
        self._forgets, self._prober = forgets, prober
        self._overflows: list[Overflow] = []
        self._suspects: dict[str, str] = {}  # for each tensor downstream of a mismatch, that node's name
        self._unverified: dict[str, str] = {}  # the same for a kernel with no reference
        self.replaced: set[str] = set()
        self._replacements: dict[str, str] = {}  # for each tensor computed from a replaced one, that one's name
        # Never dropped: what another run would not give again, and the conditions that a Loop's last step reads.
        self._kept: set[str] = set()
        self._threads: Threads | None = None
        self._pending: deque[_PendingCheck] = deque()
        self._bytes_ahead = 0
        self._has_halves = False  # until it does, the float32 run has nothing to do
        self._evidence = record.new_store()
        self.cpu_run = RunRecord(record.graph, "cpu", reference.device, record.seed, budget=record.budget)
        self.cpu_run.probed = record.probed
        self.cpu_run.tensors = record.new_store("reference")
        self.cpu_run.tensors.update(record.tensors)
        self.float32_run = Float32Run(record, reference)
        self.judgements: list[NodeVerdict] = []
        self.by_name: dict[str, NodeVerdict] = {}
        self.with_faults: dict[str, Value] = {}  # the reference run's outputs that all wrong elements together change

    @property
    def culprits(self) -> list[NodeVerdict]:
        return [judgement for judgement in self.judgements if judgement.verdict in CULPRITS]

    @contextmanager
    def overlapped(self) -> Iterator[None]:
        """Within this, nodes are judged on other threads, and a judgement is complete only after `settle`."""
        self._threads = Threads() if self.reference.is_thread_safe and cores() > 1 else None
        try:
            with one_blas_thread:
                yield
                self.settle()
        finally:
            threads, self._threads = self._threads, None
            self._pending.clear()  # after an exception, these stay unchecked
            if threads:
                threads.close()
            self.record.budget.tidy()

    def observe(self, step: NodeRecord, last_uses: Sequence[str] = ()) -> NodeVerdict:
        """Judge the step that the record has just gained. `conclude` may revise what depends on later ones."""
        judgement = NodeVerdict(step, reason=step.reason, evidence=step.originals)
        step.replaced_reads = frozenset(self.replaced.intersection(step.node.reads))
        self.judgements.append(judgement)
        node, record = step.node, self.record
        self.by_name[node.name] = judgement
        self._kept.update(node.outputs if step.patched else (), step.control_deps)
        outputs = [record.tensors.get(name) for name in node.outputs]
        self._has_halves |= any(map(is_half, outputs))

        has_run = step.reached and all(map(record.has, node.reads + node.outputs))
        inputs = self._values(node.reads) if has_run else []
        check, recheck = self._checks(step, inputs) if has_run else (LocalCheck, None)
        # Large inputs with a small result are mostly weights, which are read once and never compared.
        is_large = has_run and 2 * _nbytes(outputs) + _nbytes(inputs) / 16 >= MIN_FOR_A_THREAD
        threads = self._threads if is_large else None
        in_order = self._threads if is_large or self._pending else None  # a CPU run's steps must not overtake
        own = start(threads.unordered if threads else None, check)
        cpu_run = start(in_order.ordered if in_order else None, self._advance_reference_run, step, own, threads)
        pool = in_order.float32 if in_order and self._has_halves else None
        float32_run = start(pool, self.float32_run.advance, step, last_uses)

        self._pending.append(_PendingCheck(judgement, own, cpu_run, float32_run, recheck, _nbytes(outputs), last_uses))
        self._bytes_ahead += _nbytes(outputs)
        self.settle(min(_MAX_AHEAD, record.budget.limit * 0.4))
        return judgement

    def _checks(self, step: NodeRecord, inputs: list[Value]) -> tuple[Callable[[], LocalCheck], Recheck | None]:
        """The check, and what to do if it fails. Most probing waits for that, since it is seldom needed."""
        node, got, is_cpus = step.node, self._values(step.node.outputs), not (_is_providers(step) or step.patched)
        if not is_cpus:
            declared = [getattr(self.record.graph.declared.get(name), "dtype", None) for name in node.outputs]
            actual = [getattr(value, "dtype", None) for value in got]
            self.reference.expect(node, [b if a is None else a for a, b in zip(declared, actual, strict=True)])
        check, prober = partial(check_node, node, inputs, got, self.reference, self.tolerance, is_cpus), self._prober
        if prober and not self.tolerance and step.placement == "gpu":
            prober.cover_if_likely(node, inputs)
        if prober is None or self.tolerance or prober.covers(node, inputs):
            return partial(check, allowed(node, inputs, self.record.probed)), None

        def recheck() -> LocalCheck | None:
            prober.cover(node, inputs)
            lowerings = allowed(node, inputs, self.record.probed)
            return check(lowerings) if lowerings != permitted(node) else None

        return partial(check, permitted(node)), recheck

    def _advance_reference_run(
        self, step: NodeRecord, own: Future[LocalCheck], threads: Threads | None
    ) -> tuple[bool, Future[float]]:
        is_computed = reference_run.advance(self.cpu_run, self.record, step, self.reference, own)
        got, want = self.record.tensors, self.cpu_run.tensors
        pairs = [(got[name], want[name]) for name in step.node.outputs if name in got and name in want]
        if threads:
            start(threads.unordered, self.record.budget.spill_ahead)
        return is_computed, start(threads.unordered if threads else None, reference_run.total_error, pairs)

    def settle(self, max_ahead: float = -1) -> None:
        """Complete the verdicts in order: those that are ready, and more until at most `max_ahead` bytes await one."""
        while self._pending and (self._pending[0].is_ready or self._bytes_ahead > max_ahead):
            self._complete(self._pending[0])
            pending = self._pending.popleft()
            self._bytes_ahead -= pending.nbytes
            # A tensor from before the first fault cannot be changed by it, and so is never replayed.
            self._forgets &= pending.judgement.verdict not in CULPRITS and not self._overflows
            for record in (self.record, self.cpu_run) if self._forgets else ():
                record.forget(self.record.unwanted.intersection(pending.last_uses) - self._kept)

    def _complete(self, pending: _PendingCheck) -> None:
        judgement, step, node = pending.judgement, pending.judgement.step, pending.judgement.step.node
        own, (is_computed, total_error) = pending.own.result(), pending.cpu_run.result()
        pending.float32_run.result()
        if pending.recheck and own.comparison and own.comparison.has_wrong_elements:
            own = start(None, pending.recheck).result() or own
        judgement.is_adopted, judgement.total_error = not is_computed, total_error.result()
        self._kept.update(node.outputs if judgement.is_adopted else ())

        suspect = _origin(self._suspects, step.control_deps + node.reads)
        replacement = _origin(self._replacements, step.control_deps + node.reads)
        self._assign_cause(judgement, self._apply_check(judgement, own), suspect, replacement)
        if spots := " ".join(step.kernel_log.blind_spots):
            judgement.reason = ". ".join(filter(None, [judgement.reason, f"Sanitizer: {spots}"]))

        _pass_on(self._replacements, node, replacement)
        _pass_on(self._suspects, node, suspect or (node.name if judgement.mismatches else None))
        _pass_on(self._unverified, node, _origin(self._unverified, node.reads))
        if replacement and judgement.message:
            judgement.message += self.replacement_remark(node)

    def _assign_cause(
        self, judgement: NodeVerdict, checked: NodeRecord, suspect: str | None, replacement: str | None
    ) -> None:
        """Blame a failure or mismatch on the node itself, on the `suspect` upstream, or on a replaced tensor."""
        step, node = judgement.step, judgement.step.node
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
            doubts = self._other_causes(node) if checked.cpu_rejects else []
            judgement.verdict, judgement.message = "error", "\n".join([failure_message(checked), *doubts])
        elif step.kernel_log.faults:
            judgement.verdict, judgement.message = "mismatch", sanitizer_message(step, judgement.message)
            judgement.cause = Cause.SANITIZER
        elif suspect and judgement.mismatches:
            healthy = {name: self.cpu_run.value(name) for name in node.reads if name and self.cpu_run.has(name)}
            wrong = judgement.mismatches
            self._excuse_nonfinite_inputs(judgement, healthy, f"the fault at {suspect!r}")
            if judgement.has_nonfinite_cause:
                self.by_name[suspect].fallout = (*self.by_name[suspect].fallout, *wrong)

    def _apply_check(self, judgement: NodeVerdict, own: LocalCheck) -> NodeRecord:
        """Copy the check's result into the verdict. Returns the step, with the CPU's rejection if there is one."""
        step, node, comparison = judgement.step, judgement.step.node, own.comparison
        if own.is_random:
            judgement.reason = "; ".join(filter(None, [step.reason, "random, so the reference adopts its draws"]))
        elif own.cpu_failure and own.cpu_failure.cause == Cause.UNSUPPORTED:
            _pass_on(self._unverified, node, node.name)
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
        if any(not same(self.record.value(name), cpu_run.value(name)) for name in control_deps):
            return True  # a healthy run would not have come here
        if judgement.is_adopted:
            return False  # it cannot be computed from healthy inputs either
        reads = filter(cpu_run.has, step.node.reads)
        is_misshapen = any(describe(self.record.value(name)) != describe(cpu_run.value(name)) for name in reads)
        return checked.cpu_rejects or is_misshapen

    def _excuse_nonfinite_inputs(self, judgement: NodeVerdict, healthy: Mapping[str, Value], cause: str) -> None:
        """Ignore mismatches caused by upstream NaN or Inf, on which a shader may return anything."""
        node, inputs = judgement.step.node, self._values(judgement.step.node.reads)
        if is_caused_by_nonfinite_inputs(node, inputs, healthy, judgement.mismatches, self.reference):
            judgement.excuse(f"it differs from the CPU only where {cause} fed it NaN or Inf")
            judgement.has_nonfinite_cause = True

    def _other_causes(self, node: Node) -> list[str]:
        """What else could have made a node's inputs invalid."""
        lines = []
        if source := _origin(self._unverified, node.reads):
            lines.append(f"Or else {source!r} is: its kernel's result leads here, and has no reference to check it.")
        if self.record.seed is not None:
            lines.append("The inputs were generated, and may not suit the model. Try real ones.")
        return lines

    def replace(self, name: str, value: Value) -> None:
        """Put the user's value into both records. No fault passes through it."""
        for done in self.judgements if name not in self.replaced else ():
            if done.verdict in CULPRITS and name in done.step.node.outputs:
                done.message += f"\n{name!r} was then replaced in the stepper, so later nodes do not get this result."
        for record in (self.record, self.cpu_run):
            record.replace_value(name, value)
        self.replaced.add(name)
        self._replacements[name] = name
        self._kept.add(name)
        self.float32_run.tensors.pop(name, None)
        self._suspects.pop(name, None)

    def replacement_remark(self, node: Node) -> str:
        """A line for a finding, if the node's outputs depend on a replaced tensor."""
        sources = {self._replacements.get(name, name) for name in node.outputs if name} - set(node.outputs)
        return f"\nIts inputs follow from {min(sources)!r}, which was replaced in the stepper." if sources else ""

    def conclude(self) -> list[NodeVerdict]:
        """Add the verdicts that depend on what came later in the run."""
        with np.errstate(all="ignore"):
            affected = self._mark_inherited()
            # What overflows only because a culprit fed it too much is not the model's fault.
            own = [each for each in self._overflows if each.tensor not in affected or self._reference_overflows(each)]
            rejected = [done.step.node for done in self.judgements if done.verdict == "error" and done.cpu_rejects]
            for harm in harmful(own, self.record, self.reference, rejected):
                self._report_overflow(harm)
        return self.judgements

    def _report_overflow(self, harm: Harm) -> None:
        """Blame the node that overflows, and clear the later ones that fail only because of it."""
        node = harm.overflow.node
        judgement, cause = self.by_name[node.name], f"the overflow at {node.name!r}"
        if judgement.verdict not in CULPRITS:
            judgement.verdict, judgement.cause, judgement.impacts = "overflow", Cause.OVERFLOW, harm.impacts
            judgement.message = overflow_message(harm, self._values(node.inputs)) + self.replacement_remark(node)
        for victim in harm.broken:
            self.by_name[victim.name].excuse(f"its inputs were made invalid by {cause}")
        for done in self.judgements:
            if done.mismatches and not done.step.kernel_log.faults:
                self._excuse_nonfinite_inputs(done, harm.without_overflow(done.step.node.reads), cause)

    def add_impacts(self) -> None:
        """For a finished run: measure each new culprit's effect on the outputs."""
        with np.errstate(all="ignore"):
            for done in (done for done in self.judgements if done.together and not done.impacts):
                names = filter(self.cpu_run.has, done.together)
                done.total_error = reference_run.total_error([(done.together[n], self.cpu_run.value(n)) for n in names])
            measure_impacts(self.judgements, self.record, self.cpu_run, self.reference, self.with_faults)

    def _mark_inherited(self) -> set[str]:
        """Inject the wrong elements into the reference run. No threshold could separate their effect from rounding."""
        edits = planted_faults(self.judgements, self.record)
        affected, self.with_faults = replay_faults(self.cpu_run, self.reference, edits)
        for judgement in self.judgements:
            is_off = judgement.total_error > 0 and not affected.isdisjoint(judgement.step.node.outputs)
            if judgement.verdict == "ok" and is_off:
                judgement.verdict = "inherited"
        return affected

    def _reference_overflows(self, overflow: Overflow) -> bool:
        value: Value = self.cpu_run.tensors.get(overflow.tensor)
        return is_float(value) and value.shape == overflow.where.shape and bool(at_limit(value)[overflow.where].any())

    def _values(self, names: Sequence[str]) -> list[Value]:
        return [self.record.value(name) for name in names]


def _is_providers(step: NodeRecord) -> bool:
    return step.placement == "gpu" and not step.failure


def _nbytes(values: Sequence[Value]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values)


def _origin(origins: Mapping[str, str], names: Sequence[str]) -> str | None:
    return next((origins[name] for name in names if name in origins), None)


def _pass_on(origins: dict[str, str], node: Node, origin: str | None) -> None:
    if origin:
        origins.update(dict.fromkeys(filter(None, node.outputs), origin))
