"""The view model of a comparison: the explorer shows run b, with run a in place of the reference run."""

from collections.abc import Container, Sequence

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.two_runs.compared_run import ComparedRun
from gpuonnx.analysis.two_runs.divergence import DivergenceReport, Parting, TensorRow
from gpuonnx.errors import InputError
from gpuonnx.graph.io.from_ir import unused_name
from gpuonnx.graph.node import Node
from gpuonnx.runtime.messages import failure_message
from gpuonnx.runtime.record import NodeRecord
from gpuonnx.viz.views.view_model import ViewModel

_SEVERITY = ("same", "rounding", "inherited", "random", "unchecked", "parts")


def two_runs(
    a: ComparedRun, b: ComparedRun, outcome: DivergenceReport, headline: str, notes: Sequence[str]
) -> ViewModel:
    if not b.record.steps:
        raise InputError("The explorer needs a graph. Give compare the model, with model=.")
    judgements = {
        step.node.name: _judgement(step, [outcome.rows[name] for name in step.node.outputs if name in outcome.rows])
        for step in b.record.steps
    }
    inputs, first_tensors = [], {}
    for parting in outcome.partings:
        step = b.step_of(parting.tensor)
        name = parting.node if parting.node in judgements else step and step.node.name
        if not name:
            inputs += [] if parting.nodes else [_input_node(parting, b, outcome.rows[parting.tensor], judgements)]
            continue
        judged = judgements[name]
        judged.verdict, judged.reason = "mismatch", ""
        judged.message = "\n".join(filter(None, [judged.message, parting.message]))
        judged.group = tuple(parting.nodes) if len(parting.nodes) > 1 else ()
        if parting.wrong == "b" and b.judgements and name in b.judgements:
            _copy_evidence(judged, b.judgements[name])
        if not judged.together and b.record.has(parting.tensor):
            first_tensors[name] = parting.tensor
    shared = [name for name in outcome.shared if name in judgements and judgements[name].verdict not in CULPRITS]
    for name in shared:
        _mark_shared(judgements[name], a, b)
    shown = [*inputs, *judgements.values()]
    return ViewModel(
        b.record,
        shown,
        headline,
        notes,
        a.record,
        is_two_runs=True,
        shared=frozenset(shared),
        first_tensors=first_tensors,
    )


def _input_node(parting: Parting, b: ComparedRun, row: TensorRow, taken: Container[str]) -> NodeVerdict:
    """An input or a weight that differs is shown as a node, so that it can be selected and searched for."""
    kind = "Input" if parting.tensor in b.record.feeds else "Weight"
    node = Node(unused_name(parting.tensor, taken), kind, "", (), (parting.tensor,), {}, b.record.steps[0].node.imports)
    return NodeVerdict(NodeRecord(node, "host"), "mismatch", message=parting.message, total_error=row.error)


def _copy_evidence(judged: NodeVerdict, recorded: NodeVerdict) -> None:
    judged.together, judged.wrong_together, judged.evidence = (
        recorded.together,
        recorded.wrong_together,
        recorded.evidence,
    )


def _mark_shared(judged: NodeVerdict, a: ComparedRun, b: ComparedRun) -> None:
    name = judged.step.node.name
    recorded = (run.judgements.get(name) for run in (b, a) if run.judgements)
    found = next((each for each in recorded if each and each.verdict in CULPRITS), None)
    judged.verdict, judged.reason = found.verdict if found else "error" if judged.step.failed else "mismatch", ""
    details = found.message if found else failure_message(judged.step) if judged.step.failed else ""
    judged.message = f"Both runs have this fault, so they do not part here.\n{details}".strip()
    if found and found.step is judged.step:
        judged.own_error, judged.bound_ratio, judged.mismatches = found.own_error, found.bound_ratio, found.mismatches
        _copy_evidence(judged, found)


def _judgement(step: NodeRecord, rows: Sequence[TensorRow]) -> NodeVerdict:
    if not rows:
        return NodeVerdict(step, reason="one of the runs does not hold its result")
    row = max(rows, key=lambda row: _SEVERITY.index(row.verdict))
    judged = NodeVerdict(step, total_error=max(row.error for row in rows))
    if row.verdict in ("same", "rounding"):
        judged.verdict = "ok"
    elif row.verdict in ("inherited", "parts"):  # the node of the parting itself is marked afterwards
        judged.verdict = "inherited"
    else:
        judged.reason = row.reason
    if row.checks and list((own := row.checks[1]).nodes[-1:]) == [step.node]:
        judged.own_error, judged.bound_ratio, judged.mismatches = own.error, own.bound_ratio, own.mismatches
    return judged
