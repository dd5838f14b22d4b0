"""Measures each layer's own error, total error and impact, one sample at a time."""

import math
from collections.abc import Collection, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from gpuonnx.analysis.numerics.output_error import OutputError, error_of, measure
from gpuonnx.analysis.outputs.blank import BlankOutputs
from gpuonnx.analysis.two_models.alignment.aligner import Alignment
from gpuonnx.analysis.two_models.alignment.by_trial import Trials
from gpuonnx.analysis.two_models.judge import Fault, LayerJudge
from gpuonnx.analysis.two_models.layers import Layer
from gpuonnx.analysis.two_models.noise import Noise, with_nans_of
from gpuonnx.analysis.two_models.pair_of_models import TwoModels
from gpuonnx.analysis.two_models.sample import BothRuns
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.values import Value, describe
from gpuonnx.runtime.record import RunRecord
from gpuonnx.runtime.tensor_store.store import Budget, SpillConfig, Store

SampleName = int | str

_FEEDS_IN_MEMORY = 32 << 20  # bytes
_CLOSER = 16  # more than on the first sample, since among many samples a small tensor comes close by chance


@dataclass(eq=False)
class LayerTally:
    layer: Layer
    own: Noise = field(default_factory=Noise)
    total: Noise = field(default_factory=Noise)
    impacts: dict[SampleName, float] = field(default_factory=dict)  # the worst output's error, where measured
    fault: Fault | None = None
    problem: str = ""  # why its own error is unknown
    shapes: tuple[str, str] | None = None  # the candidate's and the reference's, if they differ

    @property
    def impact(self) -> float:
        """The root mean square over the samples."""
        return self.impact_in(self.impacts)

    def impact_in(self, samples: Collection[SampleName]) -> float:
        impacts = [self.impacts[sample] for sample in samples if sample in self.impacts]
        return math.hypot(*impacts) / math.sqrt(len(impacts)) if impacts else math.nan


@dataclass(eq=False)
class KeptTensors:
    """The aligned tensors of one sample, by the reference's names."""

    sample: SampleName
    error: float
    reference: Store
    own: Store
    total: Store


class Measurements:
    """It keeps each sample's feeds, on disk beyond a few megabytes, and the tensors of the worst sample alone."""

    def __init__(self, models: TwoModels, impact_samples: int | None) -> None:
        self.models, self._impact_samples = models, impact_samples
        self.feeds: dict[SampleName, MutableMapping[str, Value]] = {}
        self._feeds_budget = Budget(_FEEDS_IN_MEMORY)
        self._reset()

    def _reset(self) -> None:
        self.tallies: dict[str, LayerTally] = {}
        self.outputs: dict[SampleName, list[OutputError]] = {}
        self.worst: KeptTensors | None = None
        self.unaligned: dict[str, None] = {}  # the reference's nodes
        self.unpaired: tuple[list[str], list[str]] = [], []  # the reference's outputs, and the candidate's
        self.blank = BlankOutputs()
        self.paths: dict[object, RunRecord] = {}  # the candidate's steps, for each way through its branches

    def add(self, name: SampleName, feeds: Mapping[str, Value]) -> None:
        self.feeds[name] = Store(self._feeds_budget)
        self.feeds[name].update(feeds)
        due = [name]
        while due:
            if not self._measure(due.pop(0)):
                # Earlier samples could not tell two tensors apart. Align on this one, and start again.
                self.models.alignments.clear()
                self.models.run(feeds)
                self._reset()
                due = list(self.feeds)

    def _measure(self, sample: SampleName) -> bool:
        """False if the sample shows that a pair is false."""
        models, is_aligned = self.models, len(self.models.alignments)
        runs, alignment = models.run(self.feeds[sample])
        budget = SpillConfig(None, None).budget(is_diff=True)
        kept = KeptTensors(sample, 0, Store(budget), Store(budget), Store(budget))
        for layer in alignment.layers:
            tally = self.tallies.setdefault(layer.key, LayerTally(layer))
            try:
                kept.own.update(runs.own(layer))
            except (InvalidNode, Unsupported) as error:
                tally.problem = str(error)
        if is_aligned == len(models.alignments) and self._refute_guesses(runs, alignment, kept.own):
            return False
        has_lossy_layer = any(layer.is_lossy for layer in alignment.layers)
        with_impact = self._impact_samples is None or len(self.outputs) < self._impact_samples
        for layer in alignment.layers:
            self._tally(layer, runs, kept, with_impact, has_lossy_layer)
        self.outputs[sample] = [_output_error(runs, *names, has_lossy_layer) for names in models.outputs.items()]
        kept.error = max(row.error for row in self.outputs[sample])
        if self.worst is None or kept.error > self.worst.error:
            kept.reference.update({name: runs.reference.value(name) for name in alignment.known.pairs.values()})
            kept.total.update(
                {its: runs.as_references(name, runs.candidate.value(name)) for name, its in models.inputs.items()}
            )
            self.worst = kept
        self._note_unaligned(runs, alignment)
        self.blank.add({name: runs.reference.value(name) for name in models.outputs.values()})
        record = runs.candidate.record
        self.paths.setdefault(runs.candidate.path, RunRecord(record.graph, "", "", steps=record.steps))
        return True

    def _refute_guesses(self, runs: BothRuns, alignment: Alignment, own: Mapping[str, Value]) -> bool:
        known = alignment.known
        guessed = {name for name, basis in known.bases.items() if basis in ("metadata", "value")}
        false = Trials(runs, alignment.layers, own).false_pairs(_CLOSER, guessed) if guessed else []
        self.models.refuted.update((name, known.pairs[name]) for name in false)
        return bool(false)

    def _tally(self, layer: Layer, runs: BothRuns, kept: KeptTensors, with_impact: bool, has_lossy_layer: bool) -> None:
        tally, total = self.tallies[layer.key], runs.total(layer)
        kept.total.update(total)
        tally.total += runs.noise(total, has_lossy_layer)
        if layer.key not in kept.own:
            return
        own = {name: kept.own[name] for name in layer.results.values()}
        noise = runs.noise(own)
        tally.own += runs.noise(own, is_lossy=True) if layer.is_lossy and math.isinf(noise.noise) else noise
        is_new_fault = False
        if not layer.is_lossy and not tally.fault:
            try:
                tally.fault = LayerJudge(self.models.reference, runs, self.models.cpu).fault(layer, own)
            except (InvalidNode, Unsupported) as error:
                tally.problem = str(error)
            is_new_fault = bool(tally.fault)
        for name, its in layer.results.items():
            # Within the model, another shape of the same values is no fault.
            value = runs.candidate.value(name) if runs.known.bases[name] == "output" else own[its]
            if getattr(value, "shape", None) != getattr(right := runs.reference.value(its), "shape", None):
                tally.shapes = describe(value), describe(right)
                tally.impacts[kept.sample] = math.inf
                return
        if is_new_fault or (with_impact and (layer.is_lossy or tally.fault or not noise.noise)):
            with suppress(InvalidNode, Unsupported):
                tally.impacts[kept.sample] = self._impact(layer, runs, own) if noise.noise else 0.0

    def _impact(self, layer: Layer, runs: BothRuns, own: Mapping[str, Value]) -> float:
        """The worst output's error if this layer alone is the candidate's. Every reader sees the pairs before it."""
        right, outputs = runs.reference.value, self.models.outputs.values()
        before = {its: runs.rounded(name, right(its)) for name, its in layer.sources.items() if its in layer.charged}
        changed = self.models.reference.outputs_with(runs.reference, before | dict(own))
        if layer.is_lossy:
            changed = {name: with_nans_of(right(name), changed[name]) for name in changed.keys() & outputs}
        errors = (error_of(changed[name], right(name)) for name in outputs if name in changed)
        return max(errors, default=0.0)

    def _note_unaligned(self, runs: BothRuns, alignment: Alignment) -> None:
        reference, paired = runs.reference, set(alignment.known.pairs.values())
        nodes = (reference.producers[name].node for name in reference.data)
        self.unaligned |= {node.name: None for node in nodes if paired.isdisjoint(node.outputs)}
        self.unpaired = (
            [name for name in reference.record.graph.outputs if name not in self.models.outputs.values()],
            [name for name in runs.candidate.record.graph.outputs if name not in self.models.outputs],
        )


def _output_error(runs: BothRuns, name: str, its: str, has_lossy_layer: bool) -> OutputError:
    got, want = runs.candidate.value(name), runs.reference.value(its)
    compared = with_nans_of(want, got) if has_lossy_layer else got
    return replace(measure(its, compared, want), excuse="" if compared is got else "the reference has NaN there")
