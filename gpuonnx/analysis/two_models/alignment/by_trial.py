"""Tests pairs of tensors by what the next layers make of them.

From the reference's value of a true pair, the candidate's next layer comes at least as close to the reference as it
does from its own value. That holds however far apart the two values are.
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from gpuonnx.analysis.numerics.output_error import FAR
from gpuonnx.analysis.two_models.counterparts import are_alike, converted
from gpuonnx.analysis.two_models.layers import Layer
from gpuonnx.analysis.two_models.noise import ROUNDING
from gpuonnx.analysis.two_models.sample import BothRuns
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.values import Value, is_float, same

CLOSER = 4
EXACT = 10 * ROUNDING
_MAX_TENSORS = 6, 24  # of the reference and of the candidate, that are tried as pairs within one layer


class Trials:
    def __init__(self, runs: BothRuns, layers: Sequence[Layer], own: Mapping[str, Value]) -> None:
        """`own` holds the layers' results on the reference's inputs."""
        self._runs, self._known, self._own = runs, runs.known, own
        self._layers = [layer for layer in layers if layer.key in own]
        self._errors = {name: runs.noise({name: value}).error for name, value in own.items()}

    def false_pairs(self, factor: float = CLOSER, among: Container[str] | None = None) -> list[str]:
        """The candidate's tensors whose replacement by the reference's makes a later layer `factor` times worse."""
        false: dict[str, None] = {}
        for layer in self._layers:
            error, sources = (
                self._error(layer),
                [name for name in self._sources(layer) if among is None or name in among],
            )
            if error <= ROUNDING or not sources:
                continue
            inexact = [name for name in sources if self._errors[self._known.pairs[name]] > ROUNDING]
            choices = [[name] for name in inexact] + [inexact] * (len(inexact) > 1)
            if found := next((names for names in choices if self._error_without(layer, names) * factor < error), None):
                false |= dict.fromkeys(found)
            elif (total := self._runs.noise(self._runs.total(layer)).error) * factor < error:
                # The difference began further back, as where a scale was moved from one layer to another.
                furthest = max(sources, key=self._total_error)
                false |= {furthest: None} if self._total_error(furthest) > total else {}
        return list(false)

    def idle_pairs(self) -> list[str]:
        """Those that were paired by a value that is only near, and whose replacement puts no later layer right."""
        known = self._known
        doubted: dict[str, str] = {}  # each with the first of the tensors that hold the same values
        confirmed = set()
        for layer in self._layers:
            guessed = [name for name in layer.results if known.bases[name] == "value"]
            for source in filter(doubted.__contains__, self._sources(layer)):
                if guessed and self._only_copies(layer, source):  # which would confirm any pair
                    doubted |= dict.fromkeys(guessed, doubted[source])
                elif self._error_without(layer, [doubted[source]], source) > self._error(layer) * _proof(layer):
                    confirmed.add(doubted[source])
            if self._error(layer) > self._expected(layer) and not _are_twins(layer):
                doubted |= {name: name for name in guessed}
        return [name for name, first in doubted.items() if first not in confirmed]

    def crossed_pairs(self) -> list[str]:
        """Those that were paired by value, and come in the other order in the reference."""
        known = self._known
        crossed: dict[str, None] = {}
        partners = {its: name for name, its in known.pairs.items()}
        for layer in self._layers:
            inner = (name for step in layer.reference_steps[:-1] for name in step.node.outputs)
            for other in (partners[its] for its in inner if its in partners and partners[its] not in layer.results):
                guessed = [name for name in (*layer.results, other) if known.bases[name] == "value"]
                crossed |= dict.fromkeys(guessed[:1])
        return list(crossed)

    def inner_pairs(self) -> Iterator[tuple[str, str]]:
        """In each wrong layer that spans several nodes, the earliest pair whose replacement puts the layer right."""
        for layer in self._layers:
            if (error := self._error(layer)) <= self._expected(layer):
                continue
            for other in self._inner_tensors(layer):
                tried = {name: self._error_with(layer, name, other) for name in self._like(layer, other)}
                if (least := min(tried.values())) * _proof(layer) < error:
                    yield next(name for name in tried if tried[name] <= 1.5 * least), other
                    break

    def _expected(self, layer: Layer) -> float:
        return FAR if layer.is_lossy else EXACT

    def _error(self, layer: Layer) -> float:
        return max(self._errors[name] for name in layer.results.values())

    def _sources(self, layer: Layer) -> list[str]:
        names = dict.fromkeys(map(self._known.original, layer.sources))
        return [name for name in names if self._known.pairs[name] in self._own]

    def _total_error(self, name: str) -> float:
        runs, copy = self._runs, self._runs.first_copies.get(name, name)
        return runs.noise({self._known.pairs[name]: runs.as_references(copy, runs.candidate.value(copy))}).error

    def _only_copies(self, layer: Layer, source: str) -> bool:
        before, after = (self._runs.reference.value(name) for name in (self._known.pairs[source], layer.key))
        return same(converted(before, after), after)

    def _error_without(self, layer: Layer, names: Iterable[str], read_as: str = "") -> float:
        """The layer's error if these tensors are not replaced. It may read one of them under another name."""
        pairs = self._known.pairs
        with suppress(InvalidNode, Unsupported):
            kept = {pairs[read_as or name]: self._own[pairs[name]] for name in names}
            return self._worst(self._runs.own(layer, kept))
        return math.inf

    def _error_with(self, layer: Layer, name: str, other: str) -> float:
        """The layer's error if the candidate's tensor is replaced by the reference's `other`."""
        steps = [step for step in layer.steps if name not in step.node.outputs]
        sources = {**layer.sources} | {
            read: other for read in (*layer.sources, name) if self._known.original(read) == name
        }
        with suppress(InvalidNode, Unsupported):
            return self._worst(self._runs.own(replace(layer, steps=steps, sources=sources)))
        return math.inf

    def _worst(self, results: Mapping[str, Value]) -> float:
        return max(self._runs.noise({name: value}).error for name, value in results.items())

    def _inner_tensors(self, layer: Layer) -> list[str]:
        reference, taken = self._runs.reference, set(self._known.pairs.values())
        names = (name for step in layer.reference_steps for name in step.node.outputs if name and name not in taken)
        found = (name for name in names if name not in reference.constants and is_float(reference.value(name)))
        return [name for name in found if self._like(layer, name)][: _MAX_TENSORS[0]]

    def _like(self, layer: Layer, other: str) -> list[str]:
        """The candidate's tensors that may be the reference's `other`, the last first. A wrong source may be too."""
        known, candidate, value = self._known, self._runs.candidate, self._runs.reference.value(other)
        inner = (name for name in self._sources(layer) if known.bases[name] != "output")
        names = [name for name in inner if self._errors[known.pairs[name]] > EXACT]
        made = (name for step in layer.steps for name in step.node.outputs if name and name not in candidate.constants)
        names += [name for name in made if name not in known.pairs and name not in known.copies]
        alike = [name for name in names if are_alike(known.dequantized(name, candidate.value(name)), value)]
        return alike[: _MAX_TENSORS[1]][::-1]


def _proof(layer: Layer) -> float:
    """How many times better a replacement must make the layer. A true pair leaves only the layer's own rounding."""
    return CLOSER if layer.is_lossy else 100


def _are_twins(layer: Layer) -> bool:
    """Whether both models apply the same operators to the same tensors."""
    ours, theirs = ([step.node.operator for step in steps] for steps in (layer.steps, layer.reference_steps))
    return ours == theirs and set(layer.sources.values()) == set(layer.reference_sources)
