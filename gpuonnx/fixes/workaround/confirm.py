"""Whether a changed model's outputs are right."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from gpuonnx.analysis.fusion.bisect import Group
from gpuonnx.analysis.numerics.metrics import relative_error
from gpuonnx.analysis.numerics.output_error import error_of
from gpuonnx.analysis.numerics.unspecified import with_recorded_choices
from gpuonnx.analysis.outputs.instability import InstabilityFinder
from gpuonnx.errors import Failure
from gpuonnx.graph.values import Value


@dataclass(frozen=True)
class Attempt:
    """The result of running a changed model."""

    is_right: bool
    error: float
    failure: Failure | None = None

    def __str__(self) -> str:
        if self.failure or math.isnan(self.error):
            return f"it fails: {self.failure}" if self.failure else "it runs"
        return f"the outputs are off by up to {self.error:.2g}{', which rounding explains' if self.is_right else ''}"


class RightOutputs:
    """The right outputs of one sample: the CPU's, or a float64 run's for those that were `unstable`."""

    def __init__(self, group: Group, unstable: Collection[str]) -> None:
        self._group, self._unstable = group, unstable

    @cached_property
    def _finder(self) -> InstabilityFinder:
        return InstabilityFinder(self._group.record, self._group.reference, self._group.tolerance)

    def result(self, got: Mapping[str, Value]) -> Attempt:
        got = with_recorded_choices(got, self._group.record)
        stable = {name: value for name, value in got.items() if name not in self._unstable}
        is_far = any(self._finder.is_far(name, got[name]) for name in self._unstable)
        errors = [relative_error(value, self._group.record.value(name)) for name, value in stable.items()]
        errors += [error_of(got[name], self._finder.truth.value(name)) for name in self._unstable]
        return Attempt(not (is_far or self._group.wrong(stable)), max(errors))
