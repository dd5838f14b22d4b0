"""What a file holds for one set of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gpuonnx.analysis.decoding.log import DecodeLog
from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.numerics.output_error import OutputError
from gpuonnx.runtime.record import RunRecord

SampleName: TypeAlias = int | str


@dataclass(frozen=True, eq=False)
class Sample:
    record: RunRecord
    cpu_run: RunRecord | None = None  # None for a trace
    judgements: Sequence[NodeVerdict] = ()
    replaced: frozenset[str] = frozenset()
    name: SampleName | None = None
    outputs: Sequence[OutputError] = ()
    decoding: DecodeLog | None = None  # in the first sample, if the samples are the steps of a decoding loop
