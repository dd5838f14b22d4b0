"""The sentences that sum up a decoding loop."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpuonnx.analysis.decoding.divergence import Culprits, Divergence, drift
from gpuonnx.analysis.decoding.log import DecodeLog
from gpuonnx.analysis.diff.verdict import ranked
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, listing

_MAX_RANGES, _MAX_ROWS, _MAX_PROMPT, _MAX_TEXT = 6, 4, 80, 400


def steps_text(steps: Sequence[Any]) -> str:
    """As in "steps 0, 1, 7 to 15"."""
    runs = [[at for _, at in run] for _, run in itertools.groupby(enumerate(steps), lambda pair: pair[1] - pair[0])]
    parts = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MAX_RANGES]]
    rest = sum(map(len, runs[_MAX_RANGES:]))
    return f"step{'s' * (len(steps) != 1)} {', '.join(parts)}{f' and {rest:,} more' if rest else ''}"


def finding_lines(log: DecodeLog, culprits: Culprits, divergence: Divergence | None) -> list[str]:
    lines = []
    if failing := [at for at, found in culprits.items() if found]:
        first, found = failing[0], culprits[failing[0]]
        node = ranked(found)[0][0].step.node
        others = f" and {count(len(found) - 1, 'other node')}" if len(found) > 1 else ""
        lines.append(f"The first culprit is at step {first}: the {node.op_type} node {node.name!r}{others}.")
        if first and first - 1 not in culprits:
            lines[-1] += f" Step {first - 1} was not checked node by node, so a smaller fault may begin earlier."
    if divergence:
        lines.append(f"{_choice_text(log, divergence)} {_reason_text(log, culprits, divergence)}")
    elif errors := [step.error for step in log.steps if step.choices]:
        worst = max(errors)
        how = (
            "are not finite at some"
            if math.isinf(worst)
            else f"are off by at most {worst:.2g}"
            if worst
            else "are equal"
        )
        lines.append(
            f"The CPU chooses the same token at {'every step' if len(errors) > 1 else 'step 0'}. The logits {how}."
        )
    drifted = drift(log, culprits)
    if drifted and not (divergence and divergence.reason == "drift" and divergence.step == drifted[0]):
        at, usual = drifted
        lines.append(
            f"By step {at} the logits have drifted by {log.steps[at].error:.2g}, though no checked step adds more than "
            f"{usual:.2g}: {_drift_cause(log, culprits, at)}."
        )
    return lines


def _choice_text(log: DecodeLog, found: Divergence) -> str:
    choice = found.choice
    pairs = (choice.reference_text, choice.reference_token), (choice.text, choice.token)
    wanted, chosen = (f"{text!r} ({token})" if text else f"token {token}" for text, token in pairs)
    row = f", in row {found.row}," if len(log.steps[found.step].choices) > 1 else ""
    return f"At step {found.step}{row} the CPU would choose {wanted} over {chosen}, by a margin of {choice.margin:.2g}."


def _reason_text(log: DecodeLog, culprits: Culprits, found: Divergence) -> str:
    rounding, error = f"moves two logits apart by up to {found.rounding:.2g}", log.steps[found.step].error
    off = f"the logits are off by {error:.2g}" if math.isfinite(error) else "the logits are not finite"
    return {
        "near tie": f"That is a near tie, and no fault: rounding alone {rounding}.",
        "fault": f"That comes from the fault at step {found.fault_step}: {off}.",
        "unexplained": f"No culprit explains that: {off}.",
        "random": f"The model draws random numbers, and the CPU draws others: {off}.",
        "drift": f"That is drift: {off}, since {_drift_cause(log, culprits, found.step)}.",
        "rounding": f"No culprit explains that: this model is so sensitive that legal rounding {rounding}.",
    }[found.reason]


def _drift_cause(log: DecodeLog, culprits: Culprits, end: int) -> str:
    cause = f"small errors add up in the {log.cache_dtype} cache"
    is_all_checked = all(at in culprits for at in range(end + 1))
    return cause if is_all_checked else f"{cause}, from rounding or from a small fault in a step that was not checked"


def declined_lines(records: Mapping[int, RunRecord]) -> list[str]:
    """The nodes that the provider ran at first, and gave up on later."""
    taken: set[str] = set()
    firsts: dict[str, int] = {}
    for at, record in records.items():
        for step in record.steps:
            if step.placement == "gpu":
                taken.add(step.node.name)
            elif step.declined and step.node.name in taken:
                firsts.setdefault(step.node.name, at)
    if not firsts:
        return []
    return [
        f"The provider left {count(len(firsts), 'node')} to the CPU that it had run before, first at step "
        f"{min(firsts.values())}: {listing(list(firsts), most=3)}."
    ]


def text_lines(log: DecodeLog) -> list[str]:
    """The tokens of each row, as text if there was a tokenizer."""
    rows = list(zip(*(step.choices for step in log.steps if step.choices), strict=True))
    lines = []
    for at, row in enumerate(rows[:_MAX_ROWS]):
        label = f" of row {at}" * (len(rows) > 1)
        if log.texts:
            prompt, text = log.prompts[at], log.texts[at]
            start, end = "…" * (len(prompt) > _MAX_PROMPT), "…" * (len(text) > _MAX_TEXT)
            lines.append(f"Text{label}: {start}{prompt[-_MAX_PROMPT:]!r} → {text[:_MAX_TEXT]!r}{end}")
        else:
            ids = " ".join(str(choice.token) for choice in row[:_MAX_PROMPT])
            lines.append(f"Tokens{label}: {ids}{' …' * (len(row) > _MAX_PROMPT)}")
    return lines + [f"... and {count(len(rows) - _MAX_ROWS, 'more row')}."] * (len(rows) > _MAX_ROWS)


def method_lines(log: DecodeLog, culprits: Culprits) -> list[str]:
    lines = ["The tokens and the cache are those of the whole model, in one kept session."] * log.is_whole
    if log.is_random:
        lines.append("What depends on a random node is checked only node by node, since no two runs agree on it.")
    if skipped := len(log.steps) - len(culprits):
        lines.append(
            f"Checked node by node: {steps_text(list(culprits))}. In {count(skipped, 'other step')}, only the logits "
            "and the cache were compared."
        )
    return lines
