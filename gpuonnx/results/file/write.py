"""Writes runs and their verdicts, one tensor at a time."""

import math
import os
from collections.abc import Mapping, Sequence

import msgspec

from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.numerics.compare import Mismatch
from gpuonnx.analysis.numerics.output_error import OutputError
from gpuonnx.analysis.numerics.precision.formats import Lowering
from gpuonnx.errors import Failure
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.values import Value
from gpuonnx.results.file import schema
from gpuonnx.results.file.archive import INDEX, Writer, writing
from gpuonnx.results.file.decoding import decoding_entry
from gpuonnx.results.file.model import ModelWriter
from gpuonnx.results.file.sample import Sample
from gpuonnx.results.file.values import write_tensor, write_value
from gpuonnx.runtime.record import NodeRecord, RunRecord


def write_samples(
    path: str | os.PathLike[str], samples: Sequence[Sample], documents: Mapping[str, object] = {}
) -> None:
    """The samples are runs of one graph. `documents` are more members of the archive."""
    with writing(path) as writer:
        saver = _Saver(writer, samples[0].record.graph)
        entries = [saver.sample(sample) for sample in samples]
        for name, content in documents.items():
            writer.document(name, content)
        writer.document(INDEX, msgspec.to_builtins(schema.IndexEntry(saver.model.entry, entries, list(saver.shaders))))


class _Saver:
    def __init__(self, writer: Writer, graph: Graph) -> None:
        self._writer = writer
        self.model = ModelWriter(writer, graph)
        self.shaders: dict[str, int] = {}

    def sample(self, sample: Sample) -> schema.SampleEntry:
        record, cpu_run = sample.record, sample.cpu_run
        run = self._run(record, {})
        if cpu_run is None:
            return schema.SampleEntry(run)
        shared = {name: run.tensors[name] for name in cpu_run.tensors if _is_shared(name, record, cpu_run)}
        judgements = [self._judgement(judgement) for judgement in sample.judgements]
        reference, outputs = self._run(cpu_run, shared), list(map(output_entry, sample.outputs))
        check = schema.CheckEntry(reference, judgements, list(shared), sorted(sample.replaced), outputs)
        return schema.SampleEntry(run, check, sample.name, decoding_entry(sample.decoding) if sample.decoding else None)

    def _run(self, record: RunRecord, written: Mapping[str, schema.Value]) -> schema.RunEntry:
        return schema.RunEntry(
            provider=record.provider,
            device=record.device,
            steps=[self._step(step) for step in record.steps],
            tensors={
                name: written[name] if name in written else write_value(self._writer, record.tensors[name])
                for name in record.tensors
            },
            seed=None if record.seed is None else int(record.seed),
            uncaptured=sorted(record.uncaptured),
            notes=list(record.notes),
            environment=record.environment,
            settings=record.settings,
            probed={name: list(map(Lowering, shown)) for name, shown in record.probed.items()},
        )

    def _step(self, step: NodeRecord) -> schema.StepEntry:
        kernel_log = step.kernel_log
        return schema.StepEntry(
            node=self.model.position(step.node),
            placement=step.placement,
            reason=step.reason,
            declined=bool(step.declined),
            unreached=not step.reached,
            steering=list(step.control_deps),
            inputs=list(step.inputs),
            provider_failure=_failure(step.failure),
            cpu_failure=_failure(step.cpu_failure),
            sanitized=bool(kernel_log.sanitize),
            shaders=[self.shaders.setdefault(source, len(self.shaders)) for source in kernel_log.shaders],
            passes=[
                schema.PassEntry(each.op_type, each.shader, _ints(each.workgroups), each.reads, each.writes)
                for each in kernel_log.passes
            ],
            scratch=[
                schema.ScratchEntry(each.name, each.op_type, each.dtype, _ints(each.shape), int(each.nbytes))
                for each in kernel_log.scratch
            ],
            faults=list(kernel_log.faults),
            blind_spots=list(kernel_log.blind_spots),
            patched=list(step.patched),
        )

    def _judgement(self, judgement: NodeVerdict) -> schema.VerdictEntry:
        return schema.VerdictEntry(
            verdict=judgement.verdict,
            reason=judgement.reason,
            message=judgement.message,
            cause=judgement.cause,
            failure=_failure(judgement.failure),
            own_error=_measure(judgement.own_error),
            total_error=_measure(judgement.total_error),
            bound_ratio=_measure(judgement.bound_ratio),
            mismatches=[self._mismatch(mismatch) for mismatch in judgement.mismatches],
            cpu_rejects=bool(judgement.cpu_rejects),
            group=list(judgement.group),
            together=self._values(judgement.together),
            wrong_together={name: write_tensor(self._writer, mask) for name, mask in judgement.wrong_together.items()},
            evidence=self._values(judgement.evidence),
            adopted=bool(judgement.is_adopted),
            vacuous=judgement.is_vacuous,
            computed_in=judgement.computed_in,
            lowerings=list(judgement.lowerings),
            impacts={name: _measure(impact) for name, impact in judgement.impacts.items()},
            path=list(judgement.path),
            earlier_feeds=list(map(self._values, judgement.earlier_feeds)),
        )

    def _values(self, values: Mapping[str, Value]) -> dict[str, schema.Value]:
        return {name: write_value(self._writer, value) for name, value in values.items()}

    def _mismatch(self, mismatch: Mismatch) -> schema.MismatchEntry:
        wrong = mismatch.wrong
        return schema.MismatchEntry(
            tensor=mismatch.tensor,
            got=write_value(self._writer, mismatch.got),
            expected=write_value(self._writer, mismatch.expected),
            wrong=None if wrong is None else write_tensor(self._writer, wrong),
            worst=_ints(mismatch.worst),
            bound=_measure(mismatch.bound),
        )


def _is_shared(name: str, record: RunRecord, cpu_run: RunRecord) -> bool:
    return name in record.tensors and cpu_run.tensors[name] is record.tensors[name]


def output_entry(row: OutputError) -> schema.OutputEntry:
    cosine = None if math.isnan(row.cosine) else row.cosine
    return schema.OutputEntry(
        row.output, _measure(row.error), cosine, row.nonfinite, row.is_against_float64, row.excuse
    )


def _failure(failure: Failure | None) -> schema.FailureEntry | None:
    return None if failure is None else schema.FailureEntry(**vars(failure))


def _ints(numbers: Sequence[int]) -> list[int]:
    """A kernel may have given numpy's integers."""
    return [int(number) for number in numbers]


def _measure(value: float) -> schema.Measure:
    return None if math.isnan(value) else "inf" if math.isinf(value) else float(value)
