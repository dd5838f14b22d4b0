"""Decides whether a layer that is not meant to lose precision differs from the reference by more than rounding."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.metrics import widened
from gpuonnx.analysis.numerics.output_error import FAR
from gpuonnx.analysis.two_models.counterparts import converted
from gpuonnx.analysis.two_models.layers import Layer
from gpuonnx.analysis.two_models.model_run import ModelRun, ReferenceModel, data_reads
from gpuonnx.analysis.two_models.noise import ROUNDING, Noise, noise_of
from gpuonnx.analysis.two_models.sample import BothRuns
from gpuonnx.analysis.two_runs.tensor_check import Subgraph, check_tensor
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, is_float
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord

Fault = Literal["model", "provider"]

_MARGIN = 4  # times the candidate's own rounding, which its folded constants may add once more


@dataclass(frozen=True, eq=False)
class LayerJudge:
    model: ReferenceModel
    runs: BothRuns
    cpu: Reference

    def fault(self, layer: Layer, own: Mapping[str, Value]) -> Fault | None:
        """`own` holds the layer's results on the reference's inputs. Raises if the CPU cannot compute the layer."""
        runs = self.runs
        if (error := runs.noise(own).error) <= ROUNDING:
            return None
        if any(step.placement == "gpu" for step in layer.steps):
            results = {name: runs.as_candidates(name, own[its]) for name, its in layer.results.items()}
            if self._is_beyond_bound(runs.candidate, layer.steps, runs.inputs(layer, {}, ()), results):
                return "provider"
            runs = replace(runs, compute=self.cpu.execute)
            own = runs.own(layer)
            if (error := runs.noise(own).error) <= ROUNDING:
                return None
        with suppress(InvalidNode, Unsupported):
            return "model" if self._differs_in_float64(layer, error) else None
        # Either model's result may be the less exact one.
        rights = {name: runs.as_candidates(name, runs.reference.value(its)) for name, its in layer.results.items()}
        is_wrong = self._is_beyond_bound(runs.candidate, layer.steps, runs.inputs(layer, {}, ()), rights)
        if is_wrong and self.model.is_onnx:
            is_wrong = self._is_beyond_bound(runs.reference, layer.reference_steps, {}, own)
        return "model" if is_wrong else None

    def _differs_in_float64(self, layer: Layer, error: float) -> bool:
        """Rounding vanishes in float64 and a real difference stays, so this sees far below any bound."""
        runs, candidate = self.runs, self.runs.candidate
        exact = self.model.in_float64(
            runs.reference, layer.reference_steps, {*layer.sources.values(), *layer.results.values()}
        )
        narrow = runs.inputs(layer, exact, ())
        wide = {
            name: widened(exact[its]).reshape(narrow[name].shape) if is_float(narrow[name]) else narrow[name]
            for name, its in layer.sources.items()
        }
        recorded = {name: candidate.value(name) for step in layer.steps for name in data_reads(step.node)}
        precise = candidate.results(layer.steps, recorded | wide, layer.results, self._in_float64)
        rounded = candidate.results(layer.steps, narrow, layer.results, self.cpu.execute)
        if any(is_float(exact[its]) and exact[its].dtype != np.float64 for its in layer.results.values()):
            raise Unsupported("the reference has no float64 form of this layer")
        gap = sum(
            (noise_of(converted(precise[n], exact[its]), exact[its]) for n, its in layer.results.items()), Noise()
        )
        rounding = sum((noise_of(rounded[name], precise[name]) for name in layer.results), Noise()).error
        # A candidate that overflows, or cancels all its digits, is wrong even if its formula is right.
        return min(gap.error, error) > max(ROUNDING, _MARGIN * rounding) or (
            error > FAR and rounding > error / _MARGIN and self._is_stable(layer, exact)
        )

    def _is_stable(self, layer: Layer, exact: Mapping[str, Value]) -> bool:
        return all(
            noise_of(self.runs.reference.value(its), exact[its]).error < FAR / 100 for its in layer.results.values()
        )

    def _in_float64(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        results = self.cpu.execute_fp64(node, inputs)
        if any(map(is_float, inputs)) and any(is_float(value) and value.dtype != np.float64 for value in results):
            raise Unsupported(f"the CPU has no float64 form of {node.operator}")
        return results

    def _is_beyond_bound(
        self, run: ModelRun, steps: Sequence[NodeRecord], inputs: Mapping[str, Value], results: Mapping[str, Value]
    ) -> bool:
        """Judge the results as a diff would, had the steps given them on these inputs."""
        made = {name for step in steps for name in step.node.outputs}
        sources = list(dict.fromkeys(name for step in steps for name in step.node.reads if name and name not in made))
        subgraph = Subgraph(steps, sources, [step.node for step in steps])
        record = run.record.with_values({**inputs, **results})
        is_alone = len(steps) == 1 and made - {""} == results.keys()
        checks = (check_tensor(record, subgraph, name, is_alone, self.cpu, Tolerance()) for name in results)
        return any(check.state == "wrong" for check in checks)
