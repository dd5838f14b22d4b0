"""What a file holds for one set of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gpuonnx.analysis.diff.verdict import Judgement
from gpuonnx.analysis.numerics.output_error import OutputError
from gpuonnx.runtime.record import Record

SampleName: TypeAlias = int | str


@dataclass(frozen=True, eq=False)
class Sample:
    record: Record
    pure: Record | None = None  # None for a trace
    judgements: Sequence[Judgement] = ()
    replaced: frozenset[str] = frozenset()
    name: SampleName | None = None
    outputs: Sequence[OutputError] = ()
