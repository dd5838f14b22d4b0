"""The overview of a run that the front end starts from: a few facts for each node, in columns."""

import math
from typing import Any

from gpuonnx.graph.node import Node
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.text import printable
from gpuonnx.viz.views.view_model import ViewModel

Json = dict[str, Any]


def overview(subject: ViewModel) -> Json:
    record, judgements, producers = subject.record, subject.judgements, subject.producers
    nodes = [judged.step.node for judged in judgements]
    reasons = {reason: at for at, reason in enumerate(dict.fromkeys(judged.reason for judged in judgements))}
    lines = {line: at for at, line in enumerate(dict.fromkeys(node.origin.source for node in nodes))}
    feeds = [
        given.name for given in record.graph.inputs if given.name in record.tensors and given.name not in producers
    ]
    readers: dict[str, list[int]] = {name: [] for name in feeds}
    for at, node in enumerate(nodes):
        for name in readers.keys() & _drawn_reads(node):
            readers[name].append(at)

    def described(name: str) -> str:
        return record.describe(name) if name in record.tensors else ""

    return {
        "headline": subject.headline,
        "outputsLine": subject.outputs,
        "likeCulprits": subject.like_culprits,
        "notes": [printable(note) for note in subject.notes],
        "compared": subject.cpu_run is not None,
        "twoModels": subject.layers is not None,
        "twoRuns": subject.is_two_runs,
        "shared": [at for at, node in enumerate(nodes) if node.name in subject.shared],
        "samples": [label for label, _ in subject.samples],
        "sample": subject.sample,
        **({"timeline": subject.timeline} if subject.timeline else {}),
        "elsewhere": _culprits_elsewhere(subject),
        "opening": subject.opening,
        "reasons": list(reasons),
        "sourceLines": list(lines),
        "nodes": {
            "name": [node.name for node in nodes],
            "module": [node.origin.module for node in nodes],
            "sourceLine": [lines[node.origin.source] for node in nodes],
            "op": [node.op_type for node in nodes],
            "result": [described(node.outputs[0]) if node.outputs else "" for node in nodes],
            "sources": [
                sorted({producers[name] for name in _drawn_reads(node) if name in producers}) for node in nodes
            ],
            "isExit": [node.exit is not None for node in nodes],
            "groupSize": [len(judged.group) for judged in judgements],
            "placement": [_placement(judged.step, record) for judged in judgements],
            "verdict": [judged.verdict for judged in judgements],
            "reason": [reasons[judged.reason] for judged in judgements],
            "computedIn": [judged.computed_in if judged.lowerings else "" for judged in judgements],
            "impact": [number(judged.impact, 4) for judged in judgements],
            "own": [number(judged.own_error, 4) for judged in judgements],
            "total": [number(judged.total_error, 4) for judged in judgements],
            "ratio": [number(judged.bound_ratio, 4) for judged in judgements],
        },
        "inputs": [{"tensor": name, "result": described(name), "nodes": readers[name]} for name in feeds],
        "outputs": [
            {"tensor": name, "result": described(name), "nodes": [producers[name]]}
            for name in record.graph.outputs
            if name in producers
        ],
    }


def _culprits_elsewhere(subject: ViewModel) -> list[tuple[str, int]]:
    """The name of each culprit in the other samples, with that sample's position."""
    others = (
        (position, other)
        for position, (_, other) in enumerate(subject.samples)
        if position != subject.sample and not other.is_outline
    )
    return [(other.judgements[at].step.node.name, position) for position, other in others for at in other.culprits]


def _placement(step: NodeRecord, record: RunRecord) -> str:
    """A run built from another program's tensors has no provider, so its placements are unknown."""
    if not step.reached:
        return "none"
    return step.placement if record.provider or step.placement == "host" else "?"


def _drawn_reads(node: Node) -> tuple[str, ...]:
    """The inputs to draw edges for. A node whose subgraph has run only passes on that subgraph's outputs."""
    return node.inputs[: len(node.outputs)] if node.exit else node.reads


def number(value: float, digits: int = 17) -> float | str | None:
    """JSON has neither NaN nor infinity. JavaScript's Number() reads these strings."""
    if math.isfinite(value):
        return float(f"{value:.{digits}g}")
    return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
