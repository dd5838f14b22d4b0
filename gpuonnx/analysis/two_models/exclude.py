"""Finds a few layers to leave unquantized, by running mixes of the two models."""

import bisect
import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gpuonnx.analysis.minimize import minimize
from gpuonnx.analysis.outputs.metrics import AccuracyGoal, Outputs
from gpuonnx.analysis.two_models.layers import Layer
from gpuonnx.analysis.two_models.measure import Measurements
from gpuonnx.analysis.two_models.model_run import ModelRun, data_reads
from gpuonnx.analysis.two_models.noise import with_nans_of
from gpuonnx.analysis.two_models.sample import BothRuns
from gpuonnx.errors import InputError, InvalidNode, Unsupported
from gpuonnx.graph.quantization import is_quantized_on_load, name_to_exclude
from gpuonnx.graph.values import Value
from gpuonnx.runtime.tensor_store.store import SpillConfig, Store
from gpuonnx.text import listing

_MAX_TRIALS = 48  # to drop layers from the first set that is enough; each runs every sample


class ExclusionSearch:
    """Layers are given by their keys."""

    def __init__(self, measured: Measurements, goal: AccuracyGoal) -> None:
        self._measured, self._models, self._goal = measured, measured.models, goal
        self._layers = {key: tally.layer for key, tally in measured.tallies.items()}
        self._scores: dict[frozenset[str], float] = {}
        self._constants = Store(SpillConfig(None, None).budget(is_diff=True))  # the candidate's, shared by all samples
        self._reference_constants = Store(self._constants.budget)
        self._samples = [self._lean(feeds) for feeds in measured.feeds.values()]

    def run(self) -> dict[str, str]:
        """For each node's name in the run, the name that the quantizer knows. The most harmful come first."""
        tallies = self._measured.tallies
        lossy = [key for key, layer in self._layers.items() if layer.is_lossy]
        ranked = sorted(lossy, key=lambda key: (-_known(tallies[key].impact), -tallies[key].own.error))
        if self._suffices([]):
            return {}
        if not self._suffices(ranked):
            faults = [tally.layer.node.name for tally in tallies.values() if tally.fault]
            cause = f" The models also differ at {listing(faults)}, where nothing is quantized." if faults else ""
            score = f"{self._goal.label} is {self._score(ranked):.9g}, below {self._goal.at_least:.9g}"
            raise InputError(f"With no layer quantized at all, the {score}.{cause}")
        enough = bisect.bisect_left(range(len(ranked)), True, 1, key=lambda number: self._suffices(ranked[:number]))
        chosen = self._with_neighbours(minimize(ranked[:enough], self._suffices, _MAX_TRIALS)[0])
        return dict(names for key in ranked if key in chosen for names in _names(self._layers[key]))

    def _suffices(self, excluded: Sequence[str]) -> bool:
        return self._goal.is_met(self._score(excluded))

    def _score(self, chosen: Sequence[str]) -> float:
        if (excluded := self._with_neighbours(chosen)) not in self._scores:
            self._scores[excluded] = self._goal.score(self._mixed(*sample, excluded) for sample in self._samples)
        return self._scores[excluded]

    def _with_neighbours(self, chosen: Sequence[str]) -> frozenset[str]:
        """onnxruntime quantizes some float nodes that lie between two QDQ pairs, so one of the pairs must go too."""
        excluded = set(chosen)
        for layer in (self._layers[key] for key in chosen if is_quantized_on_load(self._layers[key].node)):
            sides = [
                {key for key, other in self._layers.items() if key not in excluded and not other.needs.isdisjoint(side)}
                for side in (layer.results.values(), layer.sources.values())
            ]
            excluded |= min(sides, key=len)
        return frozenset(excluded)

    def _mixed(self, runs: BothRuns, layers: Sequence[Layer], excluded: Collection[str]) -> tuple[Outputs, Outputs]:
        """The outputs of the candidate with the reference's nodes in the excluded layers, and the reference's."""
        rounded = {name for layer in layers if layer.key not in excluded for name in layer.needs}
        outputs = self._models.outputs
        last_reads = {name: layer for layer in layers for name in (*layer.sources.values(), *layer.reference_sources)}
        values: dict[str, Value] = dict(runs.reference.record.feeds)
        for layer in layers:
            try:
                if layer.key in excluded:
                    given = {its: values.get(its, runs.reference.value(its)) for its in layer.reference_sources}
                    copies = {its: name for name, its in layer.sources.items() if name in runs.known.copies}
                    given |= {its: runs.rounded(copies[its], given[its]) for its in given.keys() & copies & rounded}
                    names = layer.results.values()
                    values |= runs.reference.results(layer.reference_steps, given, names, self._models.cpu.execute)
                else:
                    values |= runs.run(layer, values, rounded)
            except (InvalidNode, Unsupported) as error:
                raise InputError(f"The two models cannot be mixed at {layer.node.name!r}: {error}.") from error
            for name in (*layer.sources.values(), *layer.reference_sources):
                if last_reads[name] is layer and name not in outputs.values():
                    values.pop(name, None)
        expected = {its: runs.reference.value(its) for its in outputs.values()}
        got = {its: values.get(its, expected[its]) for its in expected}
        copied = {its: name for name, its in outputs.items() if name in runs.known.copies and its in rounded}
        got |= {its: runs.rounded(name, got[its]) for its, name in copied.items()}
        return {its: with_nans_of(expected[its], value) for its, value in got.items()}, expected

    def _lean(self, feeds: Mapping[str, Value]) -> tuple[BothRuns, Sequence[Layer]]:
        """A sample's runs without their data: a mix needs only constants, shapes and the reference's outputs."""
        runs, alignment = self._models.run(feeds)
        reference = _outline(runs.reference, self._reference_constants, self._models.outputs.values())
        candidate = _outline(runs.candidate, self._constants, ())
        return replace(runs, reference=reference, candidate=candidate), alignment.layers


def _outline(run: ModelRun, constants: Store, outputs: Collection[str]) -> ModelRun:
    """The other tensors that are computed from the inputs' values keep their type and shape alone."""
    record, kept, hollow = run.record, Store(constants.budget), {}
    fed = {declared.name for declared in record.graph.required_inputs}
    for name in run.data:
        if fed.isdisjoint(data_reads(run.producers[name].node)):
            continue
        fed.add(name)
        if name not in outputs and isinstance(value := run.value(name), np.ndarray):
            hollow[name] = np.broadcast_to(np.zeros((), value.dtype), value.shape)
    for name in record.tensors.keys() - hollow.keys():
        (constants if name in run.constants else kept).setdefault(name, run.value(name))
    return ModelRun(replace(record, tensors=ChainMap(hollow, kept, constants), budget=constants.budget))


def _known(impact: float) -> float:
    return 0.0 if math.isnan(impact) else impact


def _names(layer: Layer) -> Iterator[tuple[str, str]]:
    replacements = [step.node for step in layer.steps]
    nodes = (step.node for step in layer.reference_steps if not step.node.exit)
    return ((node.name, name_to_exclude(node, replacements)) for node in nodes)
