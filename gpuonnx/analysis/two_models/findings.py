"""Turns the measurements into verdicts on a graph of layers, which the explorer shows and a file holds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpuonnx.analysis.diff.branches import unvisited
from gpuonnx.analysis.diff.impact import FAIR_SHARE
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.numerics.output_error import OutputError
from gpuonnx.analysis.two_models.measure import LayerTally, Measurements, SampleName
from gpuonnx.analysis.two_models.noise import sqnr
from gpuonnx.errors import Cause
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.from_ir import unused_name
from gpuonnx.graph.node import Imports, Node, Origin
from gpuonnx.graph.values import Declared, Value, Weights
from gpuonnx.runtime.record import NodeRecord, Placement, RunRecord
from gpuonnx.text import count, listing

_PROBLEMS = {
    "model": "differs from the reference by more than rounding",
    "provider": "is computed wrongly by the provider, which a diff of the candidate should show",
}


@dataclass(frozen=True)
class LayerFacts:
    nodes: list[str]  # the reference's
    candidate_nodes: list[str]
    aligned_by: str
    is_lossy: bool


@dataclass(frozen=True, eq=False)
class LayerReport:
    """The records hold the worst sample's tensors by the reference's names. Errors are norms over all samples."""

    candidate: RunRecord  # a step for each layer
    reference: RunRecord
    verdicts: Sequence[NodeVerdict]  # `evidence` holds a layer's results on the reference's inputs
    facts: Sequence[LayerFacts]
    outputs: Mapping[SampleName, Sequence[OutputError]]
    sample: SampleName
    tolerance: float
    unaligned: list[str]  # the reference's nodes
    missing_outputs: list[str]  # the reference's
    extra_outputs: list[str]  # the candidate's
    is_onnx: bool  # the reference
    impact_samples: int
    blank_outputs: list[str]  # the reference's that were NaN or empty in every sample
    unvisited: list[str]  # the candidate's branches that no sample ran

    @property
    def error(self) -> float:
        return max(row.error for rows in self.outputs.values() for row in rows)


def layer_report(measured: Measurements, tolerance: float, impact_samples: int | None) -> LayerReport:
    """The caller fills in the records' providers and devices."""
    models, kept, tallies = measured.models, measured.worst, list(measured.tallies.values())
    assert kept is not None
    harms, samples = _harms(measured, tolerance), len(measured.outputs)
    least = _least_harm(harms, kept.error, tolerance)
    verdicts = []
    tainted: set[str] = set()
    overflowed: set[str] = set()
    for tally, node, harm in zip(tallies, _nodes(tallies), harms, strict=True):
        # The reference's input is beyond the layer's type too, but it is the earlier layer that must change.
        is_excused = not overflowed.isdisjoint(node.inputs)
        done = _verdict(tally, node, harm, math.nan if is_excused else least)
        overflowed.update(node.outputs if math.isinf(done.own_error) and tally.layer.is_lossy else ())
        done.evidence = _Subset(kept.own, [name for name in node.outputs if name in kept.own])
        is_mostly_inherited = is_excused or done.total_error > 2 * done.own_error
        if done.verdict == "ok" and not tainted.isdisjoint(node.inputs) and is_mostly_inherited:
            done.verdict = "inherited"
        if done.verdict in CULPRITS or not tainted.isdisjoint(node.inputs):
            tainted.update(node.outputs)
        verdicts.append(done)
    steps = [done.step for done in verdicts]
    inputs, outputs = (
        [Declared(name, None, None) for name in ends.values()] for ends in (models.inputs, models.outputs)
    )
    graph = Graph("layers", [step.node for step in steps], inputs, outputs, Weights({}), {})
    bases = {its: each.known.bases[n] for each in models.alignments.values() for n, its in each.known.pairs.items()}
    return LayerReport(
        RunRecord(graph, "", "", steps=steps, tensors=kept.total),
        RunRecord(graph, "", "", steps=steps, tensors=kept.reference),
        verdicts,
        [LayerFacts(*_node_names(tally), bases[tally.layer.key], tally.layer.is_lossy) for tally in tallies],
        measured.outputs,
        kept.sample,
        tolerance,
        list(measured.unaligned),
        *measured.unpaired,
        models.reference.is_onnx,
        min(impact_samples or samples, samples),
        measured.blank.names,
        list(map(str, unvisited(measured.paths.values()))),
    )


class _Subset(Mapping[str, Value]):
    """Some of a store's tensors, which may be on disk."""

    def __init__(self, store: Mapping[str, Value], names: Sequence[str]) -> None:
        self._store, self._names = store, names

    def __getitem__(self, name: str) -> Value:
        if name not in self._names:
            raise KeyError(name)
        return self._store[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _harms(measured: Measurements, tolerance: float) -> list[float]:
    """Each layer's impact in the samples beyond the tolerance. Many good samples would hide what harms a rare one."""
    failing = [name for name, rows in measured.outputs.items() if any(row.error > tolerance for row in rows)]
    tallies = measured.tallies.values()
    return [tally.impact if math.isnan(harm := tally.impact_in(failing)) else harm for tally in tallies]


def _least_harm(harms: Sequence[float], error: float, tolerance: float) -> float:
    """The impact from which a lossy layer is a culprit; NaN if none is. `error` is the worst output's.

    The worst layers are blamed until the others together would be within the tolerance, or are each of little account.
    """
    impacts = sorted((harm for harm in harms if harm > 0), reverse=True)
    if error <= tolerance or not impacts or (together := math.hypot(*impacts)) < FAIR_SHARE * min(error, 1):
        return math.nan
    scale = error / together if math.isfinite(error + together) else 1
    enough = next(at for at in range(len(impacts)) if math.hypot(*impacts[at + 1 :]) * scale <= tolerance)
    return max(impacts[enough], min(FAIR_SHARE * min(together, 1), impacts[0] / 2))


def _nodes(tallies: Sequence[LayerTally]) -> list[Node]:
    """A node for each layer, with a name and results that no other has."""
    nodes: dict[str, Node] = {}
    made: set[str] = set()
    for tally in tallies:
        layer = tally.layer
        own, other = layer.node.origin, layer.steps[-1].node.origin
        origin = Origin(other.module if own.module is None else own.module, own.source or other.source)
        name = unused_name(layer.node.name, nodes)
        inputs, outputs = (
            tuple(dict.fromkeys(layer.sources.values())),
            tuple(n for n in layer.results.values() if n not in made),
        )
        made.update(outputs)
        attributes = {} if layer.node.bodies or layer.node.exit else layer.node.source
        imports = Imports(layer.node.imports.opsets, {})
        nodes[name] = Node(
            name, layer.node.op_type, layer.node.domain, inputs, outputs, attributes, imports, origin=origin
        )
    return list(nodes.values())


def _node_names(tally: LayerTally) -> tuple[list[str], list[str]]:
    return [step.node.name for step in tally.layer.reference_steps], [step.node.name for step in tally.layer.steps]


def _verdict(tally: LayerTally, node: Node, harm: float, least_harm: float) -> NodeVerdict:
    layer = tally.layer
    placement: Placement = "gpu" if any(step.placement == "gpu" for step in layer.steps) else "cpu"
    done = NodeVerdict(NodeRecord(node, placement), total_error=tally.total.error)
    done.impacts = {"": tally.impact} if tally.impacts else {}
    if tally.own.signal or tally.own.noise or not tally.problem:
        done.own_error = tally.own.error
    if tally.shapes:
        done.verdict, done.cause = "mismatch", Cause.SHAPE
        problem = "gives {}, where the reference gives {}".format(*tally.shapes)
    elif tally.fault:
        done.verdict, done.cause = "mismatch", Cause.VALUES
        problem = _PROBLEMS[tally.fault]
    elif layer.is_lossy and harm >= least_harm:
        is_lost = math.isinf(done.own_error)
        done.verdict, done.cause = ("overflow", Cause.OVERFLOW) if is_lost else ("mismatch", Cause.ROUNDING)
        problem = "gives NaN or Inf in lower precision" if is_lost else "is too far off in lower precision"
    else:
        done.verdict, done.reason = ("unchecked", tally.problem) if tally.problem else ("ok", "")
        return done
    nodes, candidates = _node_names(tally)
    kind = f"layer {node.name!r} ({node.op_type})"
    lines = [f"The {kind} {problem}."]
    if math.isfinite(done.own_error):
        lines[0] += f" On the reference's inputs its SQNR is {sqnr(done.own_error):.1f} dB."
    if tally.impact == math.inf:
        lines.append("Alone, it ruins an output.")
    elif harm > 2 * tally.impact:
        lines.append(f"Alone, it puts the outputs off by {harm:.2g} in the samples that are beyond the tolerance.")
    elif tally.impacts:
        lines.append(
            f"Alone, it puts the outputs off by {tally.impact:.2g}." if tally.impact else "It changes no output."
        )
    if len(nodes) > 1:
        lines.append(f"No tensor within it could be aligned, so the cause lies among {listing(nodes)}.")
    last = f"{count(len(candidates), 'node')}, ending at " * (len(candidates) > 1)
    lines.append(f"In the candidate it is {last}{candidates[-1]!r}.")
    done.message = "\n".join(lines)
    return done
