"""The finding for nodes that fail only when they run as one model."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from gpuonnx.analysis.groups import Group, Symptom
from gpuonnx.analysis.judge import Judgement
from gpuonnx.analysis.measures import distance, is_numeric
from gpuonnx.analysis.wording import number
from gpuonnx.graph.values import Value, describe
from gpuonnx.text import count, listing, shape_text

LEVELS = ("none", "basic", "extended", "all")


def report_group(
    group: Group,
    symptom: Symptom,
    judgements: Mapping[str, Judgement],
    clean_level: str | None,
    cpu_rejects: bool,
    operators: Sequence[str] | None,
    is_whole: bool,
) -> None:
    """The group's last data node carries the finding. `operators` are what the optimizer made of the group."""
    data = [node for node in group.nodes if node.bodies or judgements[node.name].step.placement != "host"]
    names = [node.name for node in data or group.nodes]
    what = f"fails: {symptom.failure}" if symptom.failure else f"is wrong: {_difference(symptom, group)}"
    if is_whole:
        lines = [f"The untouched model {what}", "No node is at fault alone, and no smaller group shows it."]
    else:
        subject = f"The group of {count(len(names), 'node')} {listing(names, most=12)}"
        lines = [f"{subject} shows no fault node by node, but run as one model it {what}"]
    if cpu_rejects:
        lines.append("onnxruntime's CPU provider refuses it too, so the model is at fault, not the provider.")
    else:
        lines += [] if is_whole else [_fusion(operators)]
        level = f"The highest optimization level that is clean is {clean_level!r}."
        lines.append(level if clean_level else "No optimization level is clean.")

    judgement = judgements[names[-1]]
    judgement.verdict = "error" if symptom.failure else "mismatch"
    judgement.message, judgement.group, judgement.cpu_rejects = "\n".join(lines), tuple(names), cpu_rejects
    if not symptom.failure:
        judgement.together = {symptom.tensor: symptom.got}
        judgement.own_error, judgement.bound_ratio = symptom.error, symptom.bound_ratio
    for member in (judgements[name] for name in names[:-1] if not is_whole):
        member.reason = "; ".join(filter(None, [member.reason, f"in the group that fails at {names[-1]!r}"]))


def _difference(symptom: Symptom, group: Group) -> str:
    got: Value = symptom.got
    want = group.record.value(symptom.tensor)
    if not is_numeric(got) or describe(got) != describe(want):
        return f"{symptom.tensor!r}, {describe(got)}, is not the {describe(want)} that it is node by node."
    at = tuple(int(i) for i in np.unravel_index(distance(got, want).argmax(), got.shape))
    return (
        f"{symptom.tensor!r}, {describe(got)}, is off by {symptom.error:.2g}, {symptom.bound_ratio:.3g} times its "
        f"bound.\nWorst at {shape_text(at)}: {number(got[at])}, not {number(want[at])}."
    )


def _fusion(operators: Sequence[str] | None) -> str:
    if operators is None:
        return "What onnxruntime makes of these nodes cannot be read."
    made = ", ".join(name if n == 1 else f"{n} × {name}" for name, n in Counter(operators).items())
    return f"onnxruntime makes them into: {made or 'a constant'}."
