"""Aligns the tensors of two models.

Labels and values only propose a pair. The test is what the next layers make of it: if they come much closer to the
reference from the candidate's value than from the reference's, the two tensors are not the same thing.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpuonnx.analysis.numerics.output_error import FAR
from gpuonnx.analysis.numerics.replay import Compute
from gpuonnx.analysis.two_models.by_label import Proposal, labelled_pairs
from gpuonnx.analysis.two_models.by_value import Distances, realigned_run, same_nodes, sketches_of
from gpuonnx.analysis.two_models.counterparts import Counterparts
from gpuonnx.analysis.two_models.layers import Layer, cut
from gpuonnx.analysis.two_models.model_run import ModelRun
from gpuonnx.analysis.two_models.noise import ROUNDING
from gpuonnx.analysis.two_models.sample import BothRuns
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.values import Value

_MAX_PASSES = 12  # each costs about three runs, and gets past at least one more large fault
_CLOSER = 4
_ENDS = ("input", "output")


@dataclass(frozen=True, eq=False)
class Alignment:
    known: Counterparts
    layers: Sequence[Layer]


class Aligner:
    def __init__(
        self, reference: ModelRun, candidate: ModelRun, compute: Compute, is_onnx: bool, refuted: set[tuple[str, str]]
    ) -> None:
        """`refuted` holds the pairs that are known to be false, and gains those that are found to be."""
        self._reference, self._candidate, self._is_onnx, self._refuted = reference, candidate, is_onnx, refuted
        self._known = Counterparts.of(reference, candidate)
        self._runs = BothRuns(reference, candidate, self._known, compute)

    def align(self, ends: Iterable[Proposal]) -> Alignment:
        """`ends` pairs the inputs and the outputs."""
        reference, candidate, known = self._reference, self._candidate, self._known
        self._accept([*ends, *labelled_pairs(reference, candidate, known)])
        theirs = sketches_of((name, reference.value(name)) for name in reference.data)
        tensors: Iterable[tuple[str, Value]] = ((name, candidate.value(name)) for name in candidate.data)
        for number in range(_MAX_PASSES):
            before = dict(known.pairs)
            distances = Distances(sketches_of((n, known.dequantized(n, v)) for n, v in tensors), theirs, known)
            for name in [name for name in known.pairs if self._may_go(name) and distances.is_contradicted(name)]:
                known.remove(name)
            self._accept((name, other, "value") for name, other in distances.nearest(reference, candidate))
            if number and self._is_onnx and known.pairs == before:
                self._accept((name, other, "value") for name, other in same_nodes(reference, candidate, known))
            layers = self._tested()
            if set(known.pairs.values()).issuperset(reference.data) or (number and known.pairs == before):
                break
            tensors = realigned_run(self._runs)
        return Alignment(known, layers)

    def _accept(self, proposals: Iterable[Proposal]) -> None:
        known, taken = self._known, set(self._known.pairs.values())
        for name, other, basis in proposals:
            name = known.original(name)
            if name not in known.pairs and other not in taken and (name, other) not in self._refuted:
                known.add(name, other, basis)
                taken.add(other)

    def _may_go(self, name: str) -> bool:
        return self._known.bases[name] not in _ENDS

    def _tested(self) -> list[Layer]:
        """The layers, once no false pair is left."""
        while True:
            layers = cut(self._reference, self._candidate, self._known, self._is_onnx)
            if not (false := list(filter(self._may_go, false_pairs(self._runs, layers, self._own(layers), _CLOSER)))):
                return layers
            for name in false:
                self._refuted.add((name, self._known.pairs[name]))
                self._known.remove(name)

    def _own(self, layers: Sequence[Layer]) -> Mapping[str, Value]:
        found = self._reference.record.new_store("own")
        for layer in layers:
            with suppress(InvalidNode, Unsupported):
                found.update(self._runs.own(layer))
        return found


def false_pairs(runs: BothRuns, layers: Sequence[Layer], own: Mapping[str, Value], factor: float) -> list[str]:
    """The candidate's tensors whose replacement by the reference's makes a later layer `factor` times worse.

    So too those that were paired by a distant value, and whose replacement makes no later layer better.
    """
    known = runs.known
    errors = {name: runs.noise({name: value}).error for name, value in own.items()}
    doubtful = {name for name, its in known.pairs.items() if known.bases[name] == "value" and errors.get(its, 0) > FAR}
    false: dict[str, None] = {}

    def total_error(name: str) -> float:
        copy = runs.first_copies.get(name, name)
        return runs.noise({known.pairs[name]: runs.as_references(copy, runs.candidate.value(copy))}).error

    def error_from(layer: Layer, names: Iterable[str]) -> float:
        with suppress(InvalidNode, Unsupported):
            return runs.noise(runs.own(layer, {known.pairs[name]: own[known.pairs[name]] for name in names})).error
        return float("inf")

    for layer in layers:
        if layer.key not in own:
            continue
        error = max(errors[its] for its in layer.results.values())
        sources = [name for name in dict.fromkeys(map(known.original, layer.sources)) if known.pairs[name] in own]
        doubtful -= {name for name in sources if name in doubtful and error_from(layer, [name]) > 2 * error}
        if error <= ROUNDING or not sources:
            continue
        inexact = [name for name in sources if errors[known.pairs[name]] > ROUNDING]
        choices = [[name] for name in inexact] + [inexact] * (len(inexact) > 1)
        if found := next((names for names in choices if error_from(layer, names) * factor < error), None):
            false |= dict.fromkeys(found)
        elif (total := runs.noise(runs.total(layer)).error) * factor < error:
            # The difference began further back, as where a scale was moved from one layer to another.
            furthest = max(sources, key=total_error)
            false |= {furthest: None} if total_error(furthest) > total else {}
    return [*false, *sorted(doubtful - false.keys())]
