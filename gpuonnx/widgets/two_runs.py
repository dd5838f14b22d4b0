"""A comparison in the explorer's terms: run b is the run that it shows, and run a stands where the CPU's would."""

from collections.abc import Sequence

from gpuonnx.analysis.judgement import Judgement
from gpuonnx.analysis.parting import Outcome, Row
from gpuonnx.analysis.side import Side
from gpuonnx.errors import InputError
from gpuonnx.runtime.record import Step
from gpuonnx.widgets.subject import Subject

_GRAVITY = ("same", "rounding", "inherited", "random", "unchecked", "parts")


def two_runs(a: Side, b: Side, outcome: Outcome, headline: str, notes: Sequence[str]) -> Subject:
    if not b.record.steps:
        raise InputError("The explorer needs a graph. Give compare the model, with model=.")
    judgements = {
        step.node.name: _judgement(step, [outcome.rows[name] for name in step.node.outputs if name in outcome.rows])
        for step in b.record.steps
    }
    for parting in outcome.partings:
        # An input or a weight is shown on the first node that reads it.
        readers = (step.node.name for step in b.record.steps if parting.tensor in step.node.reads)
        name = parting.node or next(readers, "")
        if parting.nodes and name not in judgements and (step := b.step_of(parting.tensor)):
            name = step.node.name
        if name not in judgements:
            continue
        done = judgements[name]
        done.message = "\n".join(filter(None, [done.message, parting.message]))
        if parting.nodes:
            done.verdict, done.reason = "mismatch", ""
            done.group = tuple(parting.nodes) if len(parting.nodes) > 1 else ()
        if parting.wrong == "b" and b.judgements and b.judgements[name].together:
            done.together = b.judgements[name].together
        elif parting.tensor not in done.step.node.outputs and b.record.has(parting.tensor):
            done.together = {parting.tensor: b.record.value(parting.tensor)}  # so that the inspector opens on it
    return Subject(b.record, list(judgements.values()), headline, notes, a.record, is_two_runs=True)


def _judgement(step: Step, rows: Sequence[Row]) -> Judgement:
    if not rows:
        return Judgement(step, reason="one of the runs does not hold its result")
    row = max(rows, key=lambda row: _GRAVITY.index(row.verdict))
    done = Judgement(step, total_error=max(row.error for row in rows))
    if row.verdict in ("same", "rounding"):
        done.verdict = "ok"
    elif row.verdict in ("inherited", "parts"):  # the node of the parting itself is marked afterwards
        done.verdict = "inherited"
    else:
        done.reason = row.reason
    if row.standings and list((own := row.standings[1]).nodes[-1:]) == [step.node]:
        done.own_error, done.bound_ratio, done.mismatches = own.error, own.bound_ratio, own.mismatches
    return done
