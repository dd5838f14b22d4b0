"""Reads runs and their verdicts. Tensors stay in the file until they are asked for."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.numerics.compare import Mismatch
from gpuonnx.analysis.numerics.output_error import OutputError
from gpuonnx.errors import Failure
from gpuonnx.results.file import format_1, schema
from gpuonnx.results.file.archive import INDEX, Reader
from gpuonnx.results.file.decoding import read_decoding
from gpuonnx.results.file.model import pick, read_model
from gpuonnx.results.file.sample import Sample
from gpuonnx.results.file.values import SavedValues
from gpuonnx.runtime.provider.kernel_log import KernelLog, Pass, Scratch
from gpuonnx.runtime.record import NodeRecord, RunRecord


def read_samples(path: str | os.PathLike[str]) -> list[Sample]:
    """One sample without a name, or the named samples of a diff."""
    reader = Reader(path)
    try:
        index = msgspec.convert(reader.document(INDEX), schema.IndexEntry)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise reader.damaged(f"its index breaks the format: {error}") from error
    named = {entry.name for entry in index.samples if entry.check and entry.name is not None}
    if len(named) != len(index.samples) and [entry.name for entry in index.samples] != [None]:
        raise reader.damaged("its samples are not diffs with a name each")
    if reader.format == 1:
        format_1.migrate(index)
    loader = _Loader(reader, index)
    first, *others = (loader.sample(entry) for entry in index.samples)
    if decoding := index.samples[0].decoding:
        first = replace(first, decoding=read_decoding(reader, decoding, [entry.name for entry in index.samples]))
    return [first, *others]


class _Loader:
    def __init__(self, reader: Reader, index: schema.IndexEntry) -> None:
        self._reader = reader
        self._shaders = index.shaders
        self._graph, self._nodes = read_model(reader, index.model)

    def sample(self, entry: schema.SampleEntry) -> Sample:
        reader, check = self._reader, entry.check
        tensors = SavedValues(reader, entry.run.tensors)
        record = self._record(entry.run, tensors)
        if check is None:
            return Sample(record)
        if len(check.judgements) != len(record.steps):
            raise reader.damaged("it has not one verdict for each node")
        if not all(name in tensors and name in check.reference.tensors for name in check.shared):
            raise reader.damaged("it lacks a tensor that both runs share")
        references = SavedValues(reader, check.reference.tensors)
        references.share(tensors, check.shared)
        judgements = list(map(self._judgement, record.steps, check.judgements))
        cpu_run = self._record(check.reference, references)
        outputs = list(map(output_error, check.outputs))
        return Sample(record, cpu_run, judgements, frozenset(check.replaced), entry.name, outputs)

    def _record(self, run: schema.RunEntry, tensors: Any) -> RunRecord:
        steps = [self._step(step) for step in run.steps]
        made = [name for step in steps for name in step.node.outputs if name]
        if len(set(made)) < len(made):
            raise self._reader.damaged("two of its nodes make the same tensor")
        if not all(given.name in tensors or given.name in run.uncaptured for given in self._graph.required_inputs):
            raise self._reader.damaged("it lacks an input of the model")
        return RunRecord(
            self._graph,
            run.provider,
            run.device,
            seed=run.seed,
            steps=steps,
            tensors=tensors,
            uncaptured=set(run.uncaptured),
            notes=run.notes,
            environment=run.environment,
            settings=run.settings,
            probed={name: list(shown) for name, shown in run.probed.items()},
        )

    def _step(self, entry: schema.StepEntry) -> NodeRecord:
        kernel_log = KernelLog(
            sanitize=entry.sanitized,
            shaders=[pick(self._reader, self._shaders, position) for position in entry.shaders],
            passes=[
                Pass(each.op_type, each.shader, tuple(each.workgroups), each.reads, each.writes)
                for each in entry.passes
            ],
            scratch=[
                Scratch(each.name, each.op_type, each.dtype, tuple(each.shape), each.nbytes) for each in entry.scratch
            ],
            faults=entry.faults,
            blind_spots=entry.blind_spots,
        )
        return NodeRecord(
            node=pick(self._reader, self._nodes, entry.node),
            placement=entry.placement,
            reason=entry.reason,
            declined=entry.declined,
            reached=not entry.unreached,
            control_deps=tuple(entry.steering),
            inputs=tuple(entry.inputs),
            failure=_failure(entry.provider_failure),
            cpu_failure=_failure(entry.cpu_failure),
            kernel_log=kernel_log,
            patched=tuple(entry.patched),
        )

    def _judgement(self, step: NodeRecord, entry: schema.VerdictEntry) -> NodeVerdict:
        if entry.verdict in CULPRITS and entry.cause is None:
            raise self._reader.damaged(f"the verdict on {step.node.name!r} has no cause")
        for name, wrong in entry.wrong_together.items():
            if wrong.dtype != "bool" or not _fit(wrong.shape, [0] * len(wrong.shape), [entry.together.get(name)]):
                raise self._reader.damaged(f"the wrong elements of {name!r} do not fit that tensor")
        return NodeVerdict(
            step=step,
            verdict=entry.verdict,
            reason=entry.reason,
            message=entry.message,
            cause=entry.cause,
            failure=_failure(entry.failure),
            own_error=_number(entry.own_error),
            total_error=_number(entry.total_error),
            bound_ratio=_number(entry.bound_ratio),
            mismatches=tuple(_SavedMismatch(self._reader, mismatch) for mismatch in entry.mismatches),
            cpu_rejects=entry.cpu_rejects,
            group=tuple(entry.group),
            together=SavedValues(self._reader, entry.together) if entry.together else {},
            wrong_together=SavedValues(self._reader, entry.wrong_together),
            evidence=SavedValues(self._reader, entry.evidence),
            is_adopted=entry.adopted,
            is_vacuous=entry.vacuous,
            computed_in=entry.computed_in,
            lowerings=tuple(entry.lowerings),
            impacts={name: _number(impact) for name, impact in entry.impacts.items()},
            path=tuple(entry.path),
            earlier_feeds=[SavedValues(self._reader, feeds) for feeds in entry.earlier_feeds],
        )


class _SavedMismatch(Mismatch):
    _values: SavedValues

    def __init__(self, reader: Reader, entry: schema.MismatchEntry) -> None:
        wrong = entry.wrong
        if wrong and not (wrong.dtype == "bool" and _fit(wrong.shape, entry.worst, [entry.got, entry.expected])):
            raise reader.damaged(f"the wrong elements of {entry.tensor!r} do not fit that tensor")
        values = SavedValues(reader, {"got": entry.got, "expected": entry.expected, "wrong": wrong})
        vars(self).update(tensor=entry.tensor, worst=tuple(entry.worst), bound=_number(entry.bound), _values=values)

    got: Any = property(lambda self: self._values["got"])
    expected: Any = property(lambda self: self._values["expected"])
    wrong: Any = property(lambda self: self._values["wrong"])


def _fit(shape: Sequence[int], index: Sequence[int], values: Sequence[schema.Value]) -> bool:
    """Whether the index lies within the shape, and every value is a tensor of that shape."""
    is_within = len(index) == len(shape) and all(at < size for at, size in zip(index, shape, strict=True))
    return is_within and all(isinstance(value, schema.TensorEntry) and value.shape == shape for value in values)


def output_error(row: schema.OutputEntry) -> OutputError:
    error, cosine = _number(row.error), _number(row.cosine)
    return OutputError(row.output, error, cosine, row.nonfinite, row.against_float64, row.excuse)


def _failure(entry: schema.FailureEntry | None) -> Failure | None:
    return None if entry is None else Failure(entry.cause, entry.detail, entry.while_loading, entry.node)


def _number(measure: schema.Measure) -> float:
    return float("nan" if measure is None else measure)
