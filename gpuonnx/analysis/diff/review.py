"""What a diff does once its last node has been judged: the whole model, the impacts, and the outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.precision_note import precision_note
from gpuonnx.analysis.diff.verdict import CULPRITS
from gpuonnx.analysis.fusion import review as ort_session
from gpuonnx.analysis.fusion.unaltered_run import adopt_group_findings
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.output_error import OutputError
from gpuonnx.analysis.numerics.precision.probing import Prober
from gpuonnx.analysis.outputs.check import OutputCheck
from gpuonnx.graph.values import Value
from gpuonnx.providers.ort.precision_switches import full_precision_switch
from gpuonnx.providers.ort.provider import OrtProvider
from gpuonnx.results.diff import Diff
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord


@dataclass(frozen=True, eq=False)
class Review:
    record: RunRecord
    judge: Judge
    reference: Reference
    tolerance: Tolerance
    prober: Prober | None
    ort: OrtProvider | None  # set if the provider is one of ONNX Runtime's that does not run on the CPU
    new_run: Callable[[RunRecord], Executor]  # on the same feeds, to fill that record
    plain_diff: Callable[[Mapping[str, Value]], Diff]  # of these feeds, with no patch

    def run(self) -> list[OutputError]:
        """Adds findings and notes. Returns a row for each output."""
        record, judge = self.record, self.judge
        judge.add_impacts()
        shipped: Mapping[str, Value] = {}
        if self.ort:
            is_replaced = any(step.originals for step in record.steps) or bool(judge.replaced - record.feeds.keys())
            is_altered = is_replaced or any(step.patched for step in record.steps)
            # A patch is a planted fault, and one that was found needs no second run to fail the diff.
            if is_replaced or (is_altered and not any(done.verdict in CULPRITS for done in judge.judgements)):
                plain = self.plain_diff(record.original_feeds)
                adopt_group_findings(judge.judgements, record, plain._judgements, plain._record)
            shipped = ort_session.review(
                self.ort, record, judge, self.reference, self.tolerance, is_altered, self._probe
            )
            judge.add_impacts()
        with np.errstate(all="ignore"):
            rows = OutputCheck(record, judge, self.reference, self.tolerance, shipped, self._with_all_tensors).run()
            right = {name: judge.pure.value(name) for name in record.graph.outputs if judge.pure.has(name)}
            switch = full_precision_switch(record.provider)
            record.notes[:0] = precision_note(judge.judgements, record, right | judge.with_faults, switch)
        if self.ort and any(done.verdict in CULPRITS for done in judge.judgements):
            self._probe()  # a reproducer or a workaround judges other runs by what is in the record
        return rows

    def _probe(self) -> None:
        if self.prober and not self.tolerance:
            self.prober.cover_run(self.record)

    def _with_all_tensors(self) -> RunRecord:
        """Where `capture` has dropped tensors, the provider computes them again."""
        record = self.record
        if not record.uncaptured:
            return record
        again = replace(record, steps=[], tensors=record.new_store(), capture=None, notes=[])
        run = self.new_run(again)
        for step in run:
            for name in (name for name in (*step.node.outputs, *step.node.reads) if name in record.tensors):
                run.replace(name, record.tensors[name])
        return replace(again, steps=record.steps)
