"""A comparison in the explorer's terms: run b is the run that it shows, and run a stands where the CPU's would."""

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

_GRAVITY = ("same", "rounding", "inherited", "random", "unchecked", "parts")


def two_runs(
    a: ComparedRun, b: ComparedRun, outcome: DivergenceReport, headline: str, notes: Sequence[str]
) -> ViewModel:
    if not b.record.steps:
        raise InputError("The explorer needs a graph. Give compare the model, with model=.")
    judgements = {
        step.node.name: _judgement(step, [outcome.rows[name] for name in step.node.outputs if name in outcome.rows])
        for step in b.record.steps
    }
    given, first_tensors = [], {}
    for parting in outcome.partings:
        step = b.step_of(parting.tensor)
        name = parting.node if parting.node in judgements else step and step.node.name
        if not name:
            given += [] if parting.nodes else [_given(parting, b, outcome.rows[parting.tensor], judgements)]
            continue
        done = judgements[name]
        done.verdict, done.reason, done.message = (
            "mismatch",
            "",
            "\n".join(filter(None, [done.message, parting.message])),
        )
        done.group = tuple(parting.nodes) if len(parting.nodes) > 1 else ()
        if parting.wrong == "b" and b.judgements and name in b.judgements:
            _show_evidence(done, b.judgements[name])
        if not done.together and b.record.has(parting.tensor):
            first_tensors[name] = parting.tensor
    shared = [name for name in outcome.shared if name in judgements and judgements[name].verdict not in CULPRITS]
    for name in shared:
        _mark_shared(judgements[name], a, b)
    shown = [*given, *judgements.values()]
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


def _given(parting: Parting, b: ComparedRun, row: TensorRow, taken: Container[str]) -> NodeVerdict:
    """An input or a weight that differs is shown as a node, so that it can be selected and searched for."""
    kind = "Input" if parting.tensor in b.record.feeds else "Weight"
    node = Node(unused_name(parting.tensor, taken), kind, "", (), (parting.tensor,), {}, b.record.steps[0].node.imports)
    return NodeVerdict(NodeRecord(node, "host"), "mismatch", message=parting.message, total_error=row.error)


def _show_evidence(done: NodeVerdict, recorded: NodeVerdict) -> None:
    done.together, done.wrong_together, done.evidence = recorded.together, recorded.wrong_together, recorded.evidence


def _mark_shared(done: NodeVerdict, a: ComparedRun, b: ComparedRun) -> None:
    name = done.step.node.name
    recorded = (side.judgements.get(name) for side in (b, a) if side.judgements)
    found = next((each for each in recorded if each and each.verdict in CULPRITS), None)
    done.verdict, done.reason = found.verdict if found else "error" if done.step.failed else "mismatch", ""
    told = found.message if found else failure_message(done.step) if done.step.failed else ""
    done.message = f"Both runs have this fault, so they do not part here.\n{told}".strip()
    if found and found.step is done.step:
        done.own_error, done.bound_ratio, done.mismatches = found.own_error, found.bound_ratio, found.mismatches
        _show_evidence(done, found)


def _judgement(step: NodeRecord, rows: Sequence[TensorRow]) -> NodeVerdict:
    if not rows:
        return NodeVerdict(step, reason="one of the runs does not hold its result")
    row = max(rows, key=lambda row: _GRAVITY.index(row.verdict))
    done = NodeVerdict(step, total_error=max(row.error for row in rows))
    if row.verdict in ("same", "rounding"):
        done.verdict = "ok"
    elif row.verdict in ("inherited", "parts"):  # the node of the parting itself is marked afterwards
        done.verdict = "inherited"
    else:
        done.reason = row.reason
    if row.standings and list((own := row.standings[1]).nodes[-1:]) == [step.node]:
        done.own_error, done.bound_ratio, done.mismatches = own.error, own.bound_ratio, own.mismatches
    return done
