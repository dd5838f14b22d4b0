"""Runs the reference and the candidate on a sample, and pairs their inputs and outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from gpuonnx.analysis.numerics.replay import Compute
from gpuonnx.analysis.two_models.alignment.aligner import Aligner, Alignment
from gpuonnx.analysis.two_models.alignment.by_label import Proposal
from gpuonnx.analysis.two_models.model_run import ModelRun, ReferenceModel
from gpuonnx.analysis.two_models.noise import noise_of
from gpuonnx.analysis.two_models.sample import BothRuns
from gpuonnx.errors import InputError
from gpuonnx.graph.values import Value, describe
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import listing


@dataclass(eq=False)
class TwoModels:
    reference: ReferenceModel
    trace: Callable[[Mapping[str, Value]], RunRecord]  # runs the candidate on the reference's feeds
    compute: Compute  # of the candidate's nodes
    cpu: Reference
    inputs: Mapping[str, str]  # the reference's name for each of the candidate's
    outputs: Mapping[str, str] = field(default_factory=dict)  # likewise, from the first run on
    refuted: set[tuple[str, str]] = field(default_factory=set)
    alignments: dict[object, Alignment] = field(default_factory=dict)  # for each way through the models' branches

    def run(self, feeds: Mapping[str, Value]) -> tuple[BothRuns, Alignment]:
        reference, candidate = self.reference.run(feeds), ModelRun(self.trace(feeds))
        self.outputs = self.outputs or _paired_outputs(reference, candidate)
        if (path := (reference.path, candidate.path)) not in self.alignments:
            ends: list[Proposal] = [(name, other, "input") for name, other in self.inputs.items()]
            ends += [(name, other, "output") for name, other in self.outputs.items()]
            aligner = Aligner(reference, candidate, self.compute, self.reference.is_onnx, self.refuted)
            self.alignments[path] = aligner.align(ends)
        alignment = self.alignments[path]
        return BothRuns(reference, candidate, alignment.known, self.compute), alignment


def paired_names(ours: Sequence[str], theirs: Sequence[str]) -> tuple[dict[str, str], list[str], list[str]]:
    """The names that both have, and the rest of each."""
    pairs = {name: name for name in ours if name in theirs}
    return pairs, [name for name in ours if name not in pairs], [name for name in theirs if name not in pairs]


def _paired_outputs(reference: ModelRun, candidate: ModelRun) -> dict[str, str]:
    """By name, and the rest in order. If one model has more of them, those of the same shape are paired."""
    theirs = reference.record.graph.outputs
    pairs, rest, others = paired_names(candidate.record.graph.outputs, theirs)
    if len(rest) == len(others):
        pairs |= dict(zip(rest[::-1], others[::-1], strict=True))  # an output that is listed twice gets the first
    for name in rest if len(rest) != len(others) else ():
        shape = getattr(candidate.value(name), "shape", None)
        if alike := [other for other in others if getattr(reference.value(other), "shape", None) == shape]:
            pairs[name] = min(alike, key=lambda other: noise_of(candidate.value(name), reference.value(other)).error)
            others.remove(pairs[name])
    if not pairs:
        ours, its = ([describe(run.value(name)) for name in run.record.graph.outputs] for run in (candidate, reference))
        raise InputError(f"No outputs match: the reference gives {listing(its)}, and the candidate {listing(ours)}.")
    return dict(sorted(pairs.items(), key=lambda pair: theirs.index(pair[1])))
