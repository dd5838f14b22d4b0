"""Concludes a decoding's steps in order: what each adds to the log, and what is kept of its diff."""

import math
from dataclasses import replace

from gpuonnx.analysis.decoding.divergence import JumpDetector
from gpuonnx.analysis.decoding.evidence import StepEvidence
from gpuonnx.analysis.decoding.log import DecodeLog, StepLog, with_step_error
from gpuonnx.analysis.decoding.repeat import RepeatCheck, random_tensors
from gpuonnx.analysis.diff.verdict import CULPRITS
from gpuonnx.analysis.numerics.output_error import FAR
from gpuonnx.analysis.numerics.unspecified import with_recorded_choices
from gpuonnx.errors import Cause
from gpuonnx.graph.decoding.wiring import Wiring
from gpuonnx.results.diff import Diff
from gpuonnx.runtime.messages import node_title
from gpuonnx.runtime.tensor_store.store import Budget
from gpuonnx.session.decoding.step import DecodeStep

_NO_FAULT = Cause.OUT_OF_MEMORY, Cause.DEVICE_LOST, Cause.UNSUPPORTED  # as reasons to give up a replayed run


class Conclusions:
    def __init__(self, wiring: Wiring, log: DecodeLog, steps: int, budget: Budget, quick: bool) -> None:
        self._wiring, self.log, self._count = wiring, log, steps
        self.jumps = JumpDetector() if quick else None
        self.evidence = StepEvidence(wiring.cache, budget)
        self.declined: set[str] = set()  # the nodes that a diff has shown to run on the CPU
        self.is_damaged = False  # whether a fault has left the cache far from the CPU's
        self._has_fault = False  # whether a step so far had a culprit or a doubt

    def conclude(self, step: DecodeStep, diff: Diff) -> None:
        """Log the step, and decide what to keep of its diff."""
        assert step.entry
        entry = with_step_error(step.entry, step.logits(step.outputs), step.logits(step.recorded(diff._cpu_run)))
        random = random_tensors(diff._record, diff._judgements).intersection(self._wiring.outputs)
        entry = replace(entry, doubt=self._doubt(step, diff, entry, random))
        self.log.is_random |= bool(random)
        self.declined.update(each.node.name for each in diff._record.steps if each.declined)
        is_first_doubt = bool(entry.doubt) and self.log.first_doubt is None
        is_first_divergence = entry.differs and not any(earlier.differs for earlier in self.log.steps)
        # The step that a clean result opens on.
        is_last = step.number in (self._count - 1, *[1] * bool(self.jumps)) or bool(self.log.stop_reason)
        is_kept = self.evidence.wants_in_full(diff._judgements) or is_first_doubt or is_first_divergence or is_last
        self._has_fault |= bool(self.evidence.blamed or entry.doubt)
        if is_kept:
            self.evidence.keep_in_full(diff._record, diff._cpu_run)
        else:
            self.evidence.keep_outline(diff._record, diff._cpu_run, diff._judgements, step.feeds, step.outputs)
        if self.jumps:
            self.jumps.add_diff(entry)
        if self.log.stop_reason:
            self.log.steps.append(entry)
        else:
            self.log_step(step, entry, is_kept)

    def _doubt(self, step: DecodeStep, diff: Diff, entry: StepLog, random: set[str]) -> str:
        """What went wrong in this step although its diff does not show it, as a clause."""
        record, failed = diff._record, step.run.failed
        if failed and failed.failure and not any(s.failure for s in record.steps if s.node.name == failed.node.name):
            return f"the {node_title(failed.node)} failed once, and not when it was run again: {failed.failure}"
        if (late := step.late_failure) and late.cause not in _NO_FAULT and not any(s.failure for s in record.steps):
            return f"it failed once, and not when it was run again: {late}"
        if self.is_damaged or any(done.verdict in CULPRITS for done in diff._judgements):
            return ""
        runs = with_recorded_choices(step.run.outputs, record), step.recorded(record), step.recorded(diff._cpu_run)
        used, recorded, on_cpu = map(step.taken, runs)
        if used and recorded and on_cpu:
            before = {present: step.cache[past] for past, present in self._wiring.cache.items()}
            check = RepeatCheck(before, recorded, on_cpu, random)
            if doubt := (
                check.of_whole_model(used, diff._output_errors, diff._judgements)
                if self.log.is_whole
                else check.of_quick_run(used, record)
            ):
                return doubt
        rows = (row for row in diff._output_errors if row.output == self._wiring.logits)
        is_right = any(row.is_against_float64 and not row.is_far for row in rows)  # it is the CPU that overflows
        is_lost = math.isinf(entry.error) and not (is_right or self._has_fault)
        return "the error of the logits is not finite" if is_lost else ""

    def log_step(self, step: DecodeStep, entry: StepLog, is_kept: bool) -> None:
        self.log.steps.append(entry)
        self.evidence.advance(step.cache, step.next_caches()[0], is_kept)
        self.is_damaged |= self._has_fault and entry.cache_error > FAR
