"""What an explorer shows: a run as plain data, with or without its comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpuonnx.analysis.diff.verdict import NodeVerdict, ranked
from gpuonnx.analysis.numerics.compare import Mismatch
from gpuonnx.analysis.two_models.findings import LayerFacts
from gpuonnx.runtime.messages import failure_message
from gpuonnx.runtime.record import RunRecord


@dataclass(frozen=True, eq=False)
class ViewModel:
    record: RunRecord
    judgements: Sequence[NodeVerdict]
    headline: str
    notes: Sequence[str]
    cpu_run: RunRecord | None = None  # None for a trace
    replaced: frozenset[str] = field(default_factory=frozenset)  # the tensors that the user has set
    is_two_runs: bool = False  # whether this is run b of a comparison, and `cpu_run` is run a
    samples: Sequence[tuple[str, "ViewModel"]] = ()  # of a diff that has several, each with its label
    sample: int = 0  # which of them this is
    layers: Sequence[LayerFacts] | None = None  # if the nodes are the layers of two models, and `cpu_run` the reference
    outputs: str = ""  # a sentence on the error of the model's outputs
    shared: frozenset[str] = frozenset()  # of two runs, the nodes that are at fault in both
    first_tensors: Mapping[str, str] = field(default_factory=dict)  # for some nodes, the tensor to open on
    timeline: Mapping[str, object] | None = None  # of a decoding loop, in the step that it opens on
    is_outline: bool = False  # whether it is a step of one that kept few tensors, which other steps do not link to

    def of_sample(self, position: int) -> "ViewModel":
        return replace(self.samples[position][1], samples=self.samples, sample=position)

    @classmethod
    def of_trace(cls, record: RunRecord, headline: str, notes: Sequence[str]) -> "ViewModel":
        judgements = [
            NodeVerdict(step, "error", step.reason, failure_message(step))
            if step.failed
            else NodeVerdict(step, reason=step.reason)
            for step in record.steps
        ]
        return cls(record, judgements, headline, notes)

    @cached_property
    def like_culprits(self) -> list[list[int]]:
        """The culprits' positions, in groups of similar ones: by impact, or for two runs in running order."""
        positions = {id(judged): at for at, judged in enumerate(self.judgements)}
        groups = [[positions[id(judged)] for judged in group] for group in ranked(self.judgements)]
        return sorted([at] for group in groups for at in group) if self.is_two_runs else groups

    @cached_property
    def culprits(self) -> list[int]:
        return [at for group in self.like_culprits for at in group]

    @cached_property
    def producers(self) -> dict[str, int]:
        """The position of the node that made each tensor."""
        return {name: at for at, judged in enumerate(self.judgements) for name in judged.step.node.outputs if name}

    @cached_property
    def mismatches(self) -> dict[str, Mismatch]:
        return {wrong.tensor: wrong for judged in self.judgements for wrong in judged.mismatches}

    @cached_property
    def together(self) -> dict[str, NodeVerdict]:
        """The verdict on each group of nodes that is wrong only when it runs as one model, by its wrong tensor."""
        return {name: judged for judged in self.judgements for name in judged.together}

    @cached_property
    def opening(self) -> int | None:
        """The node to select first: the culprit with the most impact, or else the last data node."""
        data = [at for at, judged in enumerate(self.judgements) if judged.step.placement != "host"]
        if self.layers and (harmful := [at for at in data if self.judgements[at].impact > 0]):
            data.append(max(harmful, key=lambda at: self.judgements[at].impact))
        return next(iter(self.culprits or data[::-1] or range(len(self.judgements))), None)
