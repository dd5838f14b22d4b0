"""Both models' runs on one sample, and the candidate's layers run on other inputs than their own."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property

from gpuonnx.analysis.numerics.replay import Compute
from gpuonnx.analysis.two_models.counterparts import Counterparts, converted
from gpuonnx.analysis.two_models.layers import Layer
from gpuonnx.analysis.two_models.model_run import ModelRun
from gpuonnx.analysis.two_models.noise import Noise, finite_noise_of, noise_of
from gpuonnx.graph.values import Value


@dataclass(eq=False)
class BothRuns:
    """Results are by the reference's names, in its types and shapes. Computing raises InvalidNode or Unsupported."""

    reference: ModelRun
    candidate: ModelRun
    known: Counterparts
    compute: Compute  # of the candidate's nodes

    @cached_property
    def first_copies(self) -> dict[str, str]:
        return {trip.source: name for name, trip in reversed(list(self.known.copies.items()))}

    def as_candidates(self, name: str, value: Value, is_rounded: bool = False) -> Value:
        """A value of the reference's as the candidate's tensor. A copy may be spared its round trip."""
        if is_rounded and (trip := self.known.copies.get(name)):
            given = {trip.source: self.as_candidates(trip.source, value)}
            return self.candidate.results(trip.steps, given, [name], self.compute)[name]
        return self.known.quantized(name, value, self.candidate.value(name))

    def as_references(self, name: str, value: Value) -> Value:
        like = self.reference.value(self.known.pairs[self.known.original(name)])
        return converted(self.known.dequantized(name, value), like)

    def rounded(self, name: str, value: Value) -> Value:
        """The value after the QDQ pair that the candidate has on its tensor `name`."""
        copy = name if name in self.known.copies else self.first_copies[name]
        return self.as_references(copy, self.as_candidates(copy, value, is_rounded=True))

    def inputs(self, layer: Layer, values: Mapping[str, Value], rounded: Container[str]) -> dict[str, Value]:
        """The candidate's inputs from `values`, or else from the reference's run."""
        return {
            name: self.as_candidates(name, values[its] if its in values else self.reference.value(its), its in rounded)
            for name, its in layer.sources.items()
        }

    def run(self, layer: Layer, values: Mapping[str, Value], rounded: Container[str]) -> dict[str, Value]:
        results = self.candidate.results(layer.steps, self.inputs(layer, values, rounded), layer.results, self.compute)
        return {layer.results[name]: self.as_references(name, value) for name, value in results.items()}

    def own(self, layer: Layer, instead: Mapping[str, Value] | None = None) -> dict[str, Value]:
        """The layer's results on the reference's inputs, some of which may be given `instead`."""
        results = self.run(layer, instead or {}, layer.charged)
        charged = {its: self.rounded(name, results[its]) for name, its in layer.results.items() if its in layer.charged}
        return results | charged

    def total(self, layer: Layer) -> dict[str, Value]:
        """The layer's results in the candidate's own run."""
        names = {self.first_copies[name] if its in layer.needs else name: its for name, its in layer.results.items()}
        return {its: self.as_references(name, self.candidate.value(name)) for name, its in names.items()}

    def noise(self, results: Mapping[str, Value], is_lossy: bool = False) -> Noise:
        measure = finite_noise_of if is_lossy else noise_of
        return sum((measure(value, self.reference.value(name)) for name, value in results.items()), Noise())
