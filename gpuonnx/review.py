"""What a diff does once its last node has been judged: the whole model, the impacts, and the outputs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gpuonnx import ort_session
from gpuonnx.analysis.compare import Tolerance
from gpuonnx.analysis.judge import Judge
from gpuonnx.analysis.judgement import CULPRITS
from gpuonnx.analysis.output_check import OutputCheck
from gpuonnx.analysis.outputs import OutputError
from gpuonnx.analysis.precision_note import precision_note
from gpuonnx.analysis.probing import Prober
from gpuonnx.analysis.reference import Reference
from gpuonnx.graph.values import Value
from gpuonnx.providers.ort.precision_switches import full_precision_switch
from gpuonnx.providers.ort.provider import OrtProvider
from gpuonnx.runtime.loop import Run
from gpuonnx.runtime.record import Record


@dataclass(frozen=True, eq=False)
class Review:
    record: Record
    judge: Judge
    reference: Reference
    tolerance: Tolerance
    prober: Prober | None
    ort: OrtProvider | None  # set if the provider is one of ONNX Runtime's that does not run on the CPU
    new_run: Callable[[Record], Run]  # on the same feeds, to fill that record

    def run(self, altered: Collection[str]) -> list[OutputError]:
        """Adds findings and notes, given the tensors that were patched or replaced. Returns a row for each output."""
        record, judge = self.record, self.judge
        judge.add_impacts()
        shipped: Mapping[str, Value] = {}
        if self.ort:
            shipped = ort_session.review(self.ort, record, judge, self.reference, self.tolerance, altered, self._probe)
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

    def _with_all_tensors(self) -> Record:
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
