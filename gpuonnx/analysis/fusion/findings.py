"""The finding for nodes that fail only when they run as one model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.fusion.bisect import EarlierRun, Group, Symptom
from gpuonnx.analysis.fusion.bodies import flattened
from gpuonnx.analysis.numerics.messages import number
from gpuonnx.analysis.numerics.metrics import furthest, is_numeric
from gpuonnx.errors import ANY_CPU_NODE, Cause
from gpuonnx.graph.values import Value, describe
from gpuonnx.runtime.provider.abilities import Switch
from gpuonnx.text import count, listing, shape_text

Verdicts = Mapping[str, NodeVerdict]  # by node name
_CPU_REJECTS = "onnxruntime's CPU provider refuses it too, so the model is at fault, not the provider."


@dataclass(frozen=True)
class CleanSettings:
    """The settings under which a fault does not show. It is true if there are any."""

    level: str | None  # the highest optimization level
    switch: Switch | None

    def __bool__(self) -> bool:
        return bool(self.level or self.switch)

    def __str__(self) -> str:
        lines = [_without(self.switch)] if self.switch else []
        lines += [f"The highest optimization level that is clean is {self.level!r}."] if self.level else []
        return "\n".join(lines) or "No optimization level is clean."


def _without(switch: Switch) -> str:
    return f"It is right without {switch.feature}: {switch}."


def report_group(
    group: Group,
    symptom: Symptom,
    judgements: Verdicts,
    clean: CleanSettings,
    cpu_rejects: bool,
    operators: Sequence[str] | None,
) -> None:
    """`operators` are what the optimizer made of the group."""
    names = _data_nodes(group, judgements)
    subject = f"The group of {count(len(names), 'node')} {listing(names, most=12)}"
    lines = [f"{subject} shows no fault node by node, but run as one model it {_what(symptom, group)}"]
    lines += [_CPU_REJECTS] if cpu_rejects else [_fusion(operators), str(clean)]
    blamed = _blame(group, symptom, judgements, _cause(symptom, cpu_rejects, False), lines)
    blamed.cpu_rejects, carrier = cpu_rejects, blamed.step.node.name
    for member in (judgements[name] for name in names if name != carrier):
        member.reason = "; ".join(filter(None, [member.reason, f"in the group that fails at {carrier!r}"]))


def report_whole(group: Group, symptom: Symptom, judgements: Verdicts, clean: CleanSettings, cpu_rejects: bool) -> None:
    lines = [f"The whole model {_what(symptom, group)}", "No node is at fault alone, and no smaller group shows it."]
    lines.append(_CPU_REJECTS if cpu_rejects else str(clean))
    _blame(group, symptom, judgements, _cause(symptom, cpu_rejects, not clean), lines).cpu_rejects = cpu_rejects


def report_earlier_run(group: Group, found: EarlierRun, judgements: Verdicts, how: str, switch: Switch | None) -> None:
    """`how` the kept session ran, if not in the plain way; and the `switch` that makes the same runs right."""
    subject = f"the whole model, run {how}," if how else "the whole model"
    lines = [
        f"In a session that an earlier run has used, {subject} {_what(found.symptom, group)}",
        f"A new session gets these inputs right, at the same optimization level. {found.explanation}",
        *([_without(switch)] if switch else []),
    ]
    judgement = _blame(group, found.symptom, judgements, Cause.EARLIER_RUN, lines)
    judgement.earlier_feeds = [past.feeds for past in found.setup]


def report_intermittent(group: Group, symptom: Symptom, judgements: Verdicts, uses_engine_cache: bool) -> None:
    causes = "a stale entry in your engine cache, which new sessions do not use, or else to " * uses_engine_cache
    lines = [
        f"In one run, the whole model {_what(symptom, group)}",
        f"A new session at the same optimization level does not show it, which points to {causes}a race or to unset "
        "memory.",
    ]
    _blame(group, symptom, judgements, _cause(symptom, False, True), lines)


def report_unexplained(group: Group, symptom: Symptom, judgements: Verdicts) -> NodeVerdict:
    lines = [f"The whole model {_what(symptom, group)}", "Neither a culprit nor rounding explains that much."]
    return _blame(group, symptom, judgements, Cause.VALUES, lines)


def _data_nodes(group: Group, judgements: Verdicts) -> list[str]:
    data = [node for node in group.nodes if node.bodies or judgements[node.name].step.placement != "host"]
    return [node.name for node in data or group.nodes]


def _what(symptom: Symptom, group: Group) -> str:
    return f"fails: {symptom.failure}" if symptom.failure else f"is wrong: {_difference(symptom, group)}"


def _blame(group: Group, symptom: Symptom, judgements: Verdicts, cause: Cause, lines: Sequence[str]) -> NodeVerdict:
    """The finding goes to the node that the provider's error points to, or else to the last that has none yet."""
    names = _data_nodes(group, judgements)
    named, remark = _named_in_error(symptom.failure.node if symptom.failure else "", names, judgements)
    free = [name for name in names if judgements[name].verdict not in CULPRITS]
    judgement = judgements[named if named in free else (free or names)[-1]]
    judgement.verdict, judgement.cause = "error" if symptom.failure else "mismatch", cause
    judgement.message = "\n".join([*lines, *filter(None, [group.remark, judgement.message, remark])])
    judgement.group, judgement.failure, judgement.impacts = tuple(names), symptom.failure, {}
    if not symptom.failure:
        symptoms = [symptom, *group.repeats]
        judgement.together = {each.tensor: each.got for each in symptoms}
        judgement.wrong_together = {each.tensor: each.wrong for each in symptoms if each.wrong is not None}
        judgement.own_error, judgement.bound_ratio = symptom.error, symptom.bound_ratio
        judgement.seen_impacts = symptom.output_errors
    return judgement


def _named_in_error(named: str, names: Sequence[str], judgements: Verdicts) -> tuple[str, str]:
    """The node of the group that onnxruntime's error refers to, and a sentence that says so."""
    if named in names:
        return named, f"onnxruntime's error names the node {named!r}."
    on_cpu = [name for name in names if judgements[name].step.placement == "cpu"]
    if named == ANY_CPU_NODE:
        what = listing(on_cpu) if on_cpu else "its shape arithmetic"
        return next(iter(on_cpu), ""), f"These settings allow no node on the CPU, where onnxruntime places {what}."
    if named.startswith("Memcpy") and len(on_cpu) == 1:
        return on_cpu[0], f"onnxruntime's error names the copy that it inserts to run {on_cpu[0]!r} on the CPU."
    return "", ""


def _cause(symptom: Symptom, cpu_rejects: bool, is_unexplained: bool) -> Cause:
    if cpu_rejects:
        return Cause.INVALID_MODEL
    failure = symptom.failure
    if failure and (is_unexplained or failure.cause != Cause.PROVIDER_ERROR or failure.node == ANY_CPU_NODE):
        return failure.cause
    return Cause.VALUES if is_unexplained else Cause.FUSION


def _difference(symptom: Symptom, group: Group) -> str:
    got: Value = symptom.got
    want = group.record.value(symptom.tensor)
    if not is_numeric(got) or describe(got) != describe(want):
        return f"{symptom.tensor!r}, {describe(got)}, is not the {describe(want)} that it is node by node."
    at = furthest(got, want, symptom.wrong)
    return (
        f"{symptom.tensor!r}, {describe(got)}, is off by up to {symptom.error:.2g}, {symptom.bound_ratio:.3g} times "
        f"its bound.\nWorst at {shape_text(at)}: {number(got[at])}, not {number(want[at])}."
    )


def _fusion(operators: Sequence[str] | None) -> str:
    if operators is None:
        return "What onnxruntime makes of these nodes cannot be read."
    made = ", ".join(name if n == 1 else f"{n} × {name}" for name, n in Counter(operators).items())
    return f"onnxruntime makes them into: {made or 'a constant'}."


def adopt_group_findings(judge: Judge, unaltered: Judge) -> None:
    """Copy the findings on groups from a second run without patches or replacements, which would cut fusions."""
    record, others = unaltered.record, []
    for found in unaltered.culprits:
        done = judge.by_name.get(found.step.node.name)
        if done and found.group and done.verdict not in CULPRITS:
            steps = (*record.steps, *flattened(record).steps)  # a function's result has a name in each
            nodes = (step.node for step in steps if step.node.name in found.group)
            used = [*found.together, *(name for node in nodes for name in node.reads + node.outputs)]
            evidence = {name: record.value(name) for name in (*record.feeds, *used) if name and record.has(name)}
            vars(done).update(vars(found), step=done.step, evidence=evidence)
            done.message += "\nThis was found in a second run, in which nothing was patched or replaced."
        elif not (done and done.verdict in CULPRITS):
            others.append(found.step.node.name)
    note = "The whole model and its fusions were checked in a second run, in which nothing was patched or replaced."
    judge.record.notes.append(f"{note} That run also has a culprit at {listing(others)}." if others else note)
