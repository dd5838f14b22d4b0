"""The finding for nodes that fail only when they run as one model."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.fusion.bisect import Group, Symptom
from gpuonnx.analysis.fusion.earlier_run import EarlierRun
from gpuonnx.analysis.numerics.messages import number
from gpuonnx.analysis.numerics.metrics import furthest, is_numeric
from gpuonnx.errors import Cause
from gpuonnx.graph.values import Value, describe
from gpuonnx.text import count, listing, shape_text


def report_group(
    group: Group,
    symptom: Symptom,
    judgements: Mapping[str, NodeVerdict],
    clean_level: str | None,
    cpu_rejects: bool,
    operators: Sequence[str] | None,
    is_whole: bool,
) -> None:
    """`operators` are what the optimizer made of the group."""
    names, what = _data_nodes(group, judgements), _what(symptom, group)
    if is_whole:
        lines = [f"The whole model {what}", "No node is at fault alone, and no smaller group shows it."]
    else:
        subject = f"The group of {count(len(names), 'node')} {listing(names, most=12)}"
        lines = [f"{subject} shows no fault node by node, but run as one model it {what}"]
    if cpu_rejects:
        lines.append("onnxruntime's CPU provider refuses it too, so the model is at fault, not the provider.")
    else:
        lines += [] if is_whole else [_fusion(operators)]
        level = f"The highest optimization level that is clean is {clean_level!r}."
        lines.append(level if clean_level else "No optimization level is clean.")
    judgement = _blame(names, symptom, judgements, _cause(symptom, cpu_rejects, is_whole and not clean_level), lines)
    judgement.cpu_rejects, carrier = cpu_rejects, judgement.step.node.name
    for member in (judgements[name] for name in names if name != carrier and not is_whole):
        member.reason = "; ".join(filter(None, [member.reason, f"in the group that fails at {carrier!r}"]))


def report_earlier_run(group: Group, found: EarlierRun, judgements: Mapping[str, NodeVerdict]) -> None:
    lines = [
        f"In a session that an earlier run has used, the whole model {_what(found.symptom, group)}",
        f"A new session gets these inputs right, at the same optimization level. {found.explanation}",
    ]
    judgement = _blame(_data_nodes(group, judgements), found.symptom, judgements, Cause.EARLIER_RUN, lines)
    judgement.earlier_feeds = [past.feeds for past in found.setup]


def report_intermittent(group: Group, symptom: Symptom, judgements: Mapping[str, NodeVerdict]) -> None:
    lines = [
        f"In one run, the whole model {_what(symptom, group)}",
        "A new session at the same optimization level does not show it, which points to a race or to unset memory.",
    ]
    _blame(_data_nodes(group, judgements), symptom, judgements, _cause(symptom, False, True), lines)


def report_unexplained(group: Group, symptom: Symptom, judgements: Mapping[str, NodeVerdict]) -> NodeVerdict:
    lines = [f"The whole model {_what(symptom, group)}", "Neither a culprit nor rounding explains that much."]
    return _blame(_data_nodes(group, judgements), symptom, judgements, Cause.VALUES, lines)


def _data_nodes(group: Group, judgements: Mapping[str, NodeVerdict]) -> list[str]:
    data = [node for node in group.nodes if node.bodies or judgements[node.name].step.placement != "host"]
    return [node.name for node in data or group.nodes]


def _what(symptom: Symptom, group: Group) -> str:
    return f"fails: {symptom.failure}" if symptom.failure else f"is wrong: {_difference(symptom, group)}"


def _blame(
    names: Sequence[str], symptom: Symptom, judgements: Mapping[str, NodeVerdict], cause: Cause, lines: Sequence[str]
) -> NodeVerdict:
    """The finding goes to the node that the provider's error points to, or else to the last that has none yet."""
    named, remark = _named_in_error(symptom.failure.node if symptom.failure else "", names, judgements)
    free = [name for name in names if judgements[name].verdict not in CULPRITS]
    judgement = judgements[named if named in free else (free or names)[-1]]
    judgement.verdict, judgement.cause = "error" if symptom.failure else "mismatch", cause
    judgement.message = "\n".join([*lines, *filter(None, [judgement.message, remark])])
    judgement.group, judgement.failure, judgement.impacts = tuple(names), symptom.failure, {}
    if not symptom.failure:
        judgement.together = {symptom.tensor: symptom.got}
        judgement.wrong_together = {} if symptom.wrong is None else {symptom.tensor: symptom.wrong}
        judgement.own_error, judgement.bound_ratio = symptom.error, symptom.bound_ratio
    return judgement


def _named_in_error(named: str, names: Sequence[str], judgements: Mapping[str, NodeVerdict]) -> tuple[str, str]:
    """The node of the group that stands for the one in onnxruntime's error, and a sentence that says so."""
    if named in names:
        return named, f"onnxruntime's error names the node {named!r}."
    on_cpu = [name for name in names if judgements[name].step.placement == "cpu"]
    if named.startswith("Memcpy") and len(on_cpu) == 1:
        return on_cpu[0], f"onnxruntime's error names the copy that it inserts to run {on_cpu[0]!r} on the CPU."
    return "", ""


def _cause(symptom: Symptom, cpu_rejects: bool, is_unexplained: bool) -> Cause:
    if cpu_rejects:
        return Cause.INVALID_MODEL
    if symptom.failure and (is_unexplained or symptom.failure.cause != Cause.PROVIDER_ERROR):
        return symptom.failure.cause
    return Cause.VALUES if is_unexplained else Cause.FUSION


def _difference(symptom: Symptom, group: Group) -> str:
    got: Value = symptom.got
    want = group.record.value(symptom.tensor)
    if not is_numeric(got) or describe(got) != describe(want):
        return f"{symptom.tensor!r}, {describe(got)}, is not the {describe(want)} that it is node by node."
    at = furthest(got, want, symptom.wrong)
    return (
        f"{symptom.tensor!r}, {describe(got)}, is off by {symptom.error:.2g}, {symptom.bound_ratio:.3g} times its "
        f"bound.\nWorst at {shape_text(at)}: {number(got[at])}, not {number(want[at])}."
    )


def _fusion(operators: Sequence[str] | None) -> str:
    if operators is None:
        return "What onnxruntime makes of these nodes cannot be read."
    made = ", ".join(name if n == 1 else f"{n} × {name}" for name, n in Counter(operators).items())
    return f"onnxruntime makes them into: {made or 'a constant'}."
