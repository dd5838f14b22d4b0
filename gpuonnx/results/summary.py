"""Results in a few lines of text."""

import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from gpuonnx.analysis.judge import CULPRITS, Judgement
from gpuonnx.runtime.messages import failure_message
from gpuonnx.runtime.record import Record
from gpuonnx.text import count, listing, printable

_MOST_FINDINGS = 5
_MOST_REASONS = 5
LITTLE = 0.5


def checked_counts(judgements: Sequence[Judgement]) -> tuple[int, int]:
    """How many data nodes were checked, and how many there are."""
    data = [judgement for judgement in judgements if judgement.step.placement != "host"]
    return sum(done.step.placement == "gpu" and done.verdict != "unchecked" for done in data), len(data)


def headline(judgements: Sequence[Judgement]) -> str:
    """The verdict in a sentence or two. A diff that checked little says so first."""
    return verdict_sentences(*checked_counts(judgements), sum(done.verdict in CULPRITS for done in judgements))


def verdict_sentences(checked: int, total: int, culprits: int) -> str:
    found = f"Found {count(culprits, 'culprit')}." if culprits else "Found no culprit."
    share = f"{checked:,} of {count(total, 'data node')}"
    if not checked:
        return f"Nothing was checked: {share}. {found if culprits else 'This is not a pass.'}"
    return f"Checked only {share}. {found}" if checked < LITTLE * total else f"{found} Checked {share}."


def context_lines(record: Record, reference: str, judgements: Sequence[Judgement]) -> list[str]:
    """What ran on what, and what was not checked."""
    unchecked = (
        done.reason if done.step.reached else "never reached"
        for done in judgements
        if done.verdict == "unchecked" and done.step.placement != "host"
    )
    lines = [f"{_provider_line(record)} Reference: {reference}.", *_inputs_lines(record)]
    overlooked = (spot for done in judgements for spot in done.step.activity.blind_spots)
    return lines + reason_lines("Not checked", unchecked) + reason_lines("Sanitizer", overlooked) + record.notes


def diff_summary(record: Record, reference: str, judgements: Sequence[Judgement], replaced: Collection[str]) -> str:
    lines = [headline(judgements), *context_lines(record, reference, judgements), *replaced_lines(replaced)]
    lines += listed([f"{done.verdict}: {done.message}" for done in judgements if done.verdict in CULPRITS])
    if inherited := sum(judgement.verdict == "inherited" for judgement in judgements):
        lines += [
            "",
            f"Right in themselves, but off because of a culprit upstream: {count(inherited, 'node')}.",
        ]
    return printable("\n".join(lines))


def replaced_lines(replaced: Collection[str]) -> list[str]:
    return [f"Replaced in the stepper, in both runs: {listing(sorted(replaced))}."] if replaced else []


def trace_lines(record: Record) -> list[str]:
    """A headline, and then what ran on what."""
    places = Counter(step.placement if step.reached else "never reached" for step in record.steps)
    where = ", ".join(f"{number:,} {place}" for place, number in places.items())
    lines = [f"Trace of {count(len(record.tensors), 'tensor')} from {count(len(record.steps), 'node')} ({where})."]
    lines += [_provider_line(record), *_inputs_lines(record)]
    return lines + reason_lines("On the CPU", (step.reason for step in record.steps if step.placement == "cpu"))


def trace_summary(record: Record) -> str:
    errors = listed([f"error: {failure_message(step)}" for step in record.steps if step.failed])
    return printable("\n".join([*trace_lines(record), *errors]))


def _provider_line(record: Record) -> str:
    return f"Provider: {record.provider} on {record.device}."


def _inputs_lines(record: Record) -> list[str]:
    if record.seed is None:
        return []
    inputs = [f"{given.name} {record.describe(given.name)}" for given in record.graph.required_inputs]
    more = f" and {len(inputs) - 6} more" if len(inputs) > 6 else ""
    return [f"The inputs were generated (seed {record.seed}): {', '.join(inputs[:6]) or 'none'}{more}."]


def reason_lines(label: str, reasons: Iterable[str], noun: str = "node") -> list[str]:
    ranked = Counter(filter(None, reasons)).most_common()
    lines = [f"{label}, {count(number, noun)}: {reason}" for reason, number in ranked[:_MOST_REASONS]]
    if rest := sum(number for _, number in ranked[_MOST_REASONS:]):
        lines.append(f"{label}, {count(rest, noun)}: other reasons, given in the table")
    return lines


def listed(messages: Sequence[str]) -> list[str]:
    lines = [f"\n{textwrap.indent(message, '  ').lstrip()}" for message in messages[:_MOST_FINDINGS]]
    if len(messages) > _MOST_FINDINGS:
        lines.append(f"\n... and {len(messages) - _MOST_FINDINGS:,} more.")
    return lines
