"""The text summaries of results."""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from gpuonnx.analysis.diff.branches import unvisited
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict, ranked
from gpuonnx.analysis.numerics.output_error import OutputError, distance_text
from gpuonnx.errors import Cause
from gpuonnx.graph.node import Origin
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, listing, printable

_MAX_FINDINGS = 5
_MAX_REASONS = 5
_MAX_BRANCHES = 50
LOW_COVERAGE = 0.5  # below this, a summary starts with how little was checked


def checked_counts(judgements: Sequence[NodeVerdict]) -> tuple[int, int]:
    """How many data nodes were checked, and how many there are."""
    data = [judgement for judgement in judgements if judgement.step.placement != "host"]
    return sum(done.step.placement == "gpu" and done.verdict != "unchecked" for done in data), len(data)


def headline(judgements: Sequence[NodeVerdict], culprits: int | None = None) -> str:
    """The verdict in a sentence or two. `culprits` replaces the count, where samples may blame the same node."""
    culprits = sum(done.verdict in CULPRITS for done in judgements) if culprits is None else culprits
    checked, total = checked_counts(judgements)
    found = f"Found {count(culprits, 'culprit')}." if culprits else "Found no culprit."
    share = f"{checked:,} of {count(total, 'data node')}"
    cut_short = f"{f'. {found}' if culprits else ', so this is not a pass.'} Checked {share}."
    if any(done.cause == Cause.HOST_MEMORY for done in judgements):
        return f"This machine ran out of memory{cut_short}"
    if blocked := [done.step.node.name for done in judgements if done.cause == Cause.REPLACEMENT]:
        return printable(f"A replacement kept {listing(blocked, most=1)} from being checked{cut_short}")
    if not checked:
        return f"Nothing was checked: {share}. {found if culprits else 'This is not a pass.'}"
    return f"Checked only {share}. {found}" if checked < LOW_COVERAGE * total else f"{found} Checked {share}."


def is_incomplete(judgements: Iterable[NodeVerdict]) -> bool:
    """Whether running out of memory or a replaced tensor kept a node from being checked."""
    return any(done.cause in (Cause.HOST_MEMORY, Cause.REPLACEMENT) for done in judgements)


def outputs_line(samples: Sequence[Sequence[OutputError]], judgements: Sequence[NodeVerdict]) -> str:
    """The error of the worst output of any sample, and which outputs were not computed."""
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
    if missing := list(dict.fromkeys(row.output for row in rows if math.isnan(row.error))):
        sentences.append(f"Not computed: the output {listing(missing)}.")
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
    blind_spots = (spot for done in judgements for spot in done.step.kernel_log.blind_spots)
    return lines + reason_lines("Sanitizer", blind_spots) + record.notes


def culprit_lines(
    judgements: Iterable[NodeVerdict], label: Callable[[NodeVerdict], str] = lambda done: ""
) -> list[str]:
    """The worst of each group of similar culprits in full, and the others by name. `label` follows the verdict."""
    messages = []
    for first, *others in ranked(judgements):
        messages.append(f"{first.verdict}{label(first)}: {first.message}{origin_line(first.step.node.origin)}")
        if others:
            impacts = [done.impact for done in others if not math.isnan(done.impact)]
            is_bounded = len(impacts) == len(others) and max(impacts) < math.inf
            harm = f", with an impact of at most {max(impacts):.2g}" if is_bounded else ""
            names = listing([done.step.node.name for done in others])
            messages[-1] += f"\nLike it{harm}, {count(len(others), f'more {first.step.node.op_type} node')}: {names}."
    return listed(messages)


def origin_line(origin: Origin) -> str:
    """Where a node came from, with a leading newline; empty if the model does not say."""
    parts = [origin.module and f"module {origin.module!r}", origin.source]
    return f"\nFrom {', '.join(filter(None, parts))}" if any(parts) else ""


def replaced_lines(replaced: Collection[str]) -> list[str]:
    return [f"Replaced in the stepper, in both runs: {listing(sorted(replaced))}."] if replaced else []


def trace_lines(record: RunRecord) -> list[str]:
    """A headline, and then what ran on what."""
    places = Counter(step.placement if step.reached else "never reached" for step in record.steps)
    where = ", ".join(f"{number:,} {place}" for place, number in places.items())
    lines = [f"Trace of {count(len(record.tensors), 'tensor')} from {count(len(record.steps), 'node')} ({where})."]
    lines += [_provider_line(record), *_inputs_lines(record)]
    return lines + reason_lines("On the CPU", (step.reason for step in record.steps if step.placement == "cpu"))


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
