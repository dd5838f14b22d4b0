"""Results in a few lines of text."""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from gpuonnx.analysis.diff.branches import unvisited
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict, ranked
from gpuonnx.analysis.numerics.output_error import OutputError
from gpuonnx.analysis.outputs.messages import distance_text
from gpuonnx.errors import Cause
from gpuonnx.runtime.messages import failure_message
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, listing, printable

_MAX_FINDINGS = 5
_MAX_REASONS = 5
_MAX_BRANCHES = 50
LITTLE = 0.5


def checked_counts(judgements: Sequence[NodeVerdict]) -> tuple[int, int]:
    """How many data nodes were checked, and how many there are."""
    data = [judgement for judgement in judgements if judgement.step.placement != "host"]
    return sum(done.step.placement == "gpu" and done.verdict != "unchecked" for done in data), len(data)


def headline(judgements: Sequence[NodeVerdict]) -> str:
    """The verdict in a sentence or two. A diff that checked little says so first."""
    return verdict_sentences(judgements, sum(done.verdict in CULPRITS for done in judgements))


def verdict_sentences(judgements: Sequence[NodeVerdict], culprits: int) -> str:
    checked, total = checked_counts(judgements)
    found = f"Found {count(culprits, 'culprit')}." if culprits else "Found no culprit."
    share = f"{checked:,} of {count(total, 'data node')}"
    if any(done.cause == Cause.HOST_MEMORY for done in judgements):
        return (
            f"This machine ran out of memory{f'. {found}' if culprits else ', so this is not a pass.'} Checked {share}."
        )
    if blocked := [done.step.node.name for done in judgements if done.cause == Cause.REPLACEMENT]:
        what = f"A replacement kept {listing(blocked, most=1)} from being checked"
        return printable(f"{what}{f'. {found}' if culprits else ', so this is not a pass.'} Checked {share}.")
    if not checked:
        return f"Nothing was checked: {share}. {found if culprits else 'This is not a pass.'}"
    return f"Checked only {share}. {found}" if checked < LITTLE * total else f"{found} Checked {share}."


def is_incomplete(judgements: Iterable[NodeVerdict]) -> bool:
    """Whether a lack of memory or a replacement kept a node from being checked."""
    return any(done.cause in (Cause.HOST_MEMORY, Cause.REPLACEMENT) for done in judgements)


def outputs_line(samples: Sequence[Sequence[OutputError]], judgements: Sequence[NodeVerdict]) -> str:
    """How far the furthest output of any sample is from the right one."""
    rows = [row for sample in samples for row in sample]
    measured = [row for row in rows if not math.isnan(row.error)]
    sentences = []
    if worst := max(measured, key=lambda row: (row.error, row.nonfinite), default=None):
        names, right = {row.output for row in rows}, "a float64 run" if worst.is_against_float64 else "the CPU"
        subject = f"The output {worst.output!r}"
        if len(names) > 1:
            subject = f"Of {len(names):,} outputs the furthest, {worst.output!r}," if worst.error else "Every output"
        if len(samples) > 1 and worst.error:
            subject = f"In the worst sample, {subject[0].lower()}{subject[1:]}"
        sentences.append(f"{subject} {distance_text(worst, right)}.")
        sentences += [f"That is no fault: {worst.excuse}."] * bool(worst.excuse)
        if any(done.group and done.failure for done in judgements):
            sentences.append("That is node by node, since the model fails as a whole.")
        elif any(done.step.failure and not done.step.cpu_failure for done in judgements):
            sentences.append("That is with the CPU's result in place of each node that failed.")
    if lacking := list(dict.fromkeys(row.output for row in rows if math.isnan(row.error))):
        sentences.append(f"Not computed: the output {listing(lacking)}.")
    return printable(" ".join(sentences))


def context_lines(
    record: RunRecord, reference: str, judgements: Sequence[NodeVerdict], samples: Sequence[RunRecord] = ()
) -> list[str]:
    """What ran on what, and what was not checked. A branch has run if it did in any of the `samples`."""
    unchecked = (
        done.reason if done.step.reached else "never reached"
        for done in judgements
        if done.verdict == "unchecked" and (done.step.placement != "host" or done.cause)
    )
    lines = [f"{_provider_line(record)} Reference: {reference}.", *_inputs_lines(record)]
    lines += reason_lines("Not checked", unchecked)
    if branches := unvisited(samples or [record]):
        more = f" and {len(branches) - _MAX_BRANCHES:,} more" if len(branches) > _MAX_BRANCHES else ""
        lines.append(f"Never ran, and so not checked: {', '.join(map(str, branches[:_MAX_BRANCHES]))}{more}.")
    overlooked = (spot for done in judgements for spot in done.step.kernel_log.blind_spots)
    return lines + reason_lines("Sanitizer", overlooked) + record.notes


def culprit_lines(
    judgements: Iterable[NodeVerdict], label: Callable[[NodeVerdict], str] = lambda done: ""
) -> list[str]:
    """The most harmful of each group of like culprits in full, and the others by name. `label` follows a verdict."""
    messages = []
    for first, *others in ranked(judgements):
        messages.append(f"{first.verdict}{label(first)}: {first.message}")
        if others:
            impacts = [done.impact for done in others if not math.isnan(done.impact)]
            harm = (
                f", with an impact of at most {max(impacts):.2g}"
                if len(impacts) == len(others) and max(impacts) < math.inf
                else ""
            )
            names = listing([done.step.node.name for done in others])
            messages[-1] += f"\nLike it{harm}, {count(len(others), f'more {first.step.node.op_type} node')}: {names}."
    return listed(messages)


def diff_summary(
    record: RunRecord,
    reference: str,
    judgements: Sequence[NodeVerdict],
    replaced: Collection[str],
    outputs: Sequence[OutputError],
) -> str:
    lines = [headline(judgements), *filter(None, [outputs_line([outputs], judgements)])]
    lines += [*context_lines(record, reference, judgements), *replaced_lines(replaced), *culprit_lines(judgements)]
    if inherited := sum(judgement.verdict == "inherited" for judgement in judgements):
        lines += [
            "",
            f"Right in themselves, but off because of a culprit upstream: {count(inherited, 'node')}.",
        ]
    return printable("\n".join(lines))


def replaced_lines(replaced: Collection[str]) -> list[str]:
    return [f"Replaced in the stepper, in both runs: {listing(sorted(replaced))}."] if replaced else []


def trace_lines(record: RunRecord) -> list[str]:
    """A headline, and then what ran on what."""
    places = Counter(step.placement if step.reached else "never reached" for step in record.steps)
    where = ", ".join(f"{number:,} {place}" for place, number in places.items())
    lines = [f"Trace of {count(len(record.tensors), 'tensor')} from {count(len(record.steps), 'node')} ({where})."]
    lines += [_provider_line(record), *_inputs_lines(record)]
    return lines + reason_lines("On the CPU", (step.reason for step in record.steps if step.placement == "cpu"))


def trace_summary(record: RunRecord) -> str:
    errors = listed([f"error: {failure_message(step)}" for step in record.steps if step.failed])
    return printable("\n".join([*trace_lines(record), *errors]))


def _provider_line(record: RunRecord) -> str:
    return f"Provider: {record.provider} on {record.device}."


def _inputs_lines(record: RunRecord) -> list[str]:
    if record.seed is None:
        return []
    inputs = [f"{given.name} {record.describe(given.name)}" for given in record.graph.required_inputs]
    more = f" and {len(inputs) - 6} more" if len(inputs) > 6 else ""
    return [f"The inputs were generated (seed {record.seed}): {', '.join(inputs[:6]) or 'none'}{more}."]


def reason_lines(label: str, reasons: Iterable[str], noun: str = "node") -> list[str]:
    ranked = Counter(filter(None, reasons)).most_common()
    lines = [f"{label}, {count(number, noun)}: {reason}" for reason, number in ranked[:_MAX_REASONS]]
    if rest := sum(number for _, number in ranked[_MAX_REASONS:]):
        lines.append(f"{label}, {count(rest, noun)}: other reasons, given in the table")
    return lines


def listed(messages: Sequence[str]) -> list[str]:
    lines = [f"\n{textwrap.indent(message, '  ').lstrip()}" for message in messages[:_MAX_FINDINGS]]
    if len(messages) > _MAX_FINDINGS:
        lines.append(f"\n... and {len(messages) - _MAX_FINDINGS:,} more.")
    return lines
