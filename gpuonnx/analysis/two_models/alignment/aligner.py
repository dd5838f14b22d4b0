"""Aligns the tensors of two models. Labels and values only propose a pair, and trials decide."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpuonnx.analysis.numerics.replay import Compute
from gpuonnx.analysis.two_models.alignment.by_label import Proposal, labelled_pairs
from gpuonnx.analysis.two_models.alignment.by_trial import EXACT, Trials
from gpuonnx.analysis.two_models.alignment.by_value import Distances, realigned_run, sketches_of
from gpuonnx.analysis.two_models.counterparts import Counterparts
from gpuonnx.analysis.two_models.layers import Layer, cut
from gpuonnx.analysis.two_models.model_run import ModelRun
from gpuonnx.analysis.two_models.sample import BothRuns
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.values import Value

_MAX_PASSES = 24  # each costs about three runs; two get past one more large fault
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
        self._idle: set[tuple[str, str]] = set()  # the pairs that nothing has confirmed so far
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
            nearest = distances.nearest(reference, candidate)
            self._accept(
                (*pair, "value") for pair in nearest if pair not in self._idle or distances.between(*pair) <= EXACT
            )
            layers, trials = self._tested()
            if set(known.pairs.values()).issuperset(reference.data):
                break
            if number and known.pairs == before:
                inner = [pair for pair in trials.inner_pairs() if pair not in self._refuted]
                for name in {name for name, _ in inner} & known.pairs.keys():
                    self._refuted.add((name, known.pairs[name]))
                    known.remove(name)
                self._accept((*pair, "value") for pair in inner)
                if known.pairs == before:
                    break
                layers = cut(reference, candidate, known, self._is_onnx)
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

    def _tested(self) -> tuple[list[Layer], Trials]:
        """The layers, once no false pair is left."""
        while True:
            layers = cut(self._reference, self._candidate, self._known, self._is_onnx)
            trials = Trials(self._runs, layers, self._own(layers))
            false = trials.crossed_pairs() or list(filter(self._may_go, trials.false_pairs()))
            if not (dropped := false or trials.idle_pairs()):
                return layers, trials
            for name in dropped:
                (self._refuted if false else self._idle).add((name, self._known.pairs[name]))
                self._known.remove(name)

    def _own(self, layers: Sequence[Layer]) -> Mapping[str, Value]:
        found = self._reference.record.new_store("own")
        for layer in layers:
            with suppress(InvalidNode, Unsupported):
                found.update(self._runs.own(layer))
        return found
