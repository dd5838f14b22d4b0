"""Whether a float32 model survives float16, and the fewest nodes that must stay in float32 if it does not."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gpuonnx.analysis.minimize import minimize
from gpuonnx.analysis.numerics.metrics import relative_error
from gpuonnx.errors import InputError
from gpuonnx.fixes.float16.convert import Converter
from gpuonnx.fixes.float16.ranges import Range, ranges
from gpuonnx.fixes.rerun import Rerunner, RunResult, unrepeatable
from gpuonnx.graph.io.save import editable, graph_of
from gpuonnx.graph.op_traits import host_nodes
from gpuonnx.graph.values import Value, is_float, same
from gpuonnx.runtime.messages import node_error
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import listing

_MAX_CPU_TRIALS, _MAX_PROVIDER_TRIALS = 200, 40


@dataclass(frozen=True)
class Fp16Trial:
    """The outputs' errors against the float32 model's: infinite for a failure, NaN if they cannot be compared."""

    on_cpu: float
    on_provider: float
    failure: str = ""

    @property
    def error(self) -> float:
        return max(self.on_cpu, self.on_provider)


@dataclass(frozen=True)
class MixedPrecisionResult:
    ranges: list[Range]
    tolerance: float
    converted: list[str]  # the nodes that can be converted
    unconverted: list[str]
    all_float16: Fp16Trial
    keep: list[str] | None  # None if no set was found
    mixed: Fp16Trial  # with `keep` in float32, or every node if no set was found
    is_minimal: bool
    incomparable: str  # why the outputs cannot be compared
    model: ir.Model | None


class MixedPrecisionSearch:
    def __init__(self, origin: RunRecord, rerunner: Rerunner, tolerance: float) -> None:
        """`origin` holds the model and its feeds."""
        if not (isinstance(tolerance, int | float | np.number) and 0 < tolerance < math.inf):
            raise InputError(f"tolerance is {tolerance!r}, but must be a number above 0.")
        self._rerunner, self._tolerance = rerunner, float(tolerance)
        self._graph, self._feeds = origin.graph, origin.feeds
        self._record = rerunner.record(self._graph, self._feeds)
        if failed := next((step for step in self._record.steps if step.failed), None):
            raise node_error(failed)
        self._converter = Converter(self._record, rerunner.reference, np.float32, np.float16)
        host = host_nodes(self._graph)  # shape arithmetic stays: float16 holds integers exactly only up to 2,048
        floating = [node for node in self._graph.nodes if node not in host and self._converter.touches(node)]
        self._nodes = [node.name for node in floating if self._converter.can_convert(node)]
        self._unconverted = [node.name for node in floating if not self._converter.can_convert(node)]
        if not floating:
            raise InputError("No node of the model computes in float32. For a float16 model, use diff().workaround().")
        if not self._nodes:
            raise InputError(
                f"None of the model's float32 nodes can be converted ({listing(self._unconverted)}): they have "
                "subgraphs, call functions or do not take float16."
            )
        self._incomparable = unrepeatable(self._record)
        self._errors: dict[tuple[bool, frozenset[str]], tuple[float, str]] = {}

    def model(self, keep: Collection[str]) -> ir.Model:
        return self._converter.convert(editable(self._graph), set(self._nodes).difference(keep))

    def run(self, culprits: Collection[str]) -> MixedPrecisionResult:
        """`culprits` are the nodes that a diff blames in the all-float16 model."""
        measured, all_float16 = ranges(self._record), self._trial([])
        keep, is_minimal = (None, False) if self._incomparable else self._search(measured, culprits)
        mixed = all_float16 if self._incomparable else self._trial(self._nodes if keep is None else keep)
        model = None if keep is None else self.model(keep)
        facts = self._nodes, self._unconverted, all_float16, keep, mixed, is_minimal, self._incomparable, model
        return MixedPrecisionResult(measured, self._tolerance, *facts)

    def _search(self, measured: Sequence[Range], culprits: Collection[str]) -> tuple[list[str] | None, bool]:
        """Search on the CPU first, which is fast and holds for any provider. Then add what this provider needs."""
        unfit = {each.tensor for each in measured if each.status != "fits"}
        suspects = {node.name for node in self._graph.nodes if not unfit.isdisjoint(node.reads + node.outputs)}
        suspects |= set(culprits)
        keep, is_minimal = self._fewest([set(), suspects], self._passes_on_cpu, _MAX_CPU_TRIALS)
        if keep is None or self._passes(keep):
            return keep, is_minimal
        return self._fewest([{*keep, *culprits}, {*keep, *suspects}], self._passes, _MAX_PROVIDER_TRIALS)

    def _fewest(
        self, starts: Sequence[set[str]], passes: Callable[[Sequence[str]], bool], max_trials: int
    ) -> tuple[list[str] | None, bool]:
        ordered = ([name for name in self._nodes if name in start] for start in [*starts, set(self._nodes)])
        start = next(filter(passes, ordered), None)
        return (None, False) if start is None else minimize(start, passes, max_trials)

    def _passes_on_cpu(self, keep: Sequence[str]) -> bool:
        return self._error(keep, on_provider=False)[0] <= self._tolerance

    def _passes(self, keep: Sequence[str]) -> bool:
        return self._passes_on_cpu(keep) and self._error(keep, on_provider=True)[0] <= self._tolerance

    def _trial(self, keep: Sequence[str]) -> Fp16Trial:
        (on_cpu, rejection), (on_provider, failure) = (self._error(keep, where) for where in (False, True))
        return Fp16Trial(on_cpu, on_provider, failure or rejection)

    def _error(self, keep: Sequence[str], on_provider: bool) -> tuple[float, str]:
        key = on_provider, frozenset(keep)
        if key not in self._errors:
            graph, rerunner = graph_of(self.model(keep)), self._rerunner
            if on_provider:
                on_cpu = () if rerunner.runs_whole_models else rerunner.settings.on_cpu
                outcome = rerunner.run(graph, self._feeds, on_cpu=on_cpu)
            else:
                outcome = rerunner.run_on_cpu(graph, self._feeds)
            self._errors[key] = self._measured(outcome), str(outcome.failure or "")
        return self._errors[key]

    def _measured(self, outcome: RunResult) -> float:
        if outcome.failure or self._incomparable:
            return math.inf if outcome.failure else math.nan
        return _largest_error(outcome.outputs, self._record)


def _largest_error(outputs: Mapping[str, Value], record: RunRecord) -> float:
    def error(got: Value, want: Value) -> float:
        # An index or a label that is off by one is simply wrong. A pixel is not.
        is_exact = isinstance(want, np.ndarray) and not is_float(want) and want.dtype not in (np.uint8, np.int8)
        return (0.0 if same(got, want) else math.inf) if is_exact else relative_error(got, want)

    return max(error(got, record.value(name)) for name, got in outputs.items())
