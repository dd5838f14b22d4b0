"""One diff of several sets of inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from gpuonnx.errors import InputError
from gpuonnx.results.diff import Diff
from gpuonnx.results.finding import Finding
from gpuonnx.results.summary import checked_counts, context_lines, listed, verdict_sentences
from gpuonnx.storage.sample import Sample, SampleName
from gpuonnx.text import count, listing, printable
from gpuonnx.widgets.subject import Subject


class SampledDiff(Diff):
    """The verdicts cover all samples. The tensors and pictures are those of the first that fails."""

    def __init__(self, diffs: Mapping[SampleName, Diff]) -> None:
        self._diffs = dict(diffs)
        for name, diff in diffs.items():
            diff.sample = name
        failing = [diff for diff in diffs.values() if diff.culprits] or [d for d in diffs.values() if not d.ok]
        self._shown = next(iter(failing or diffs.values()))
        shown = self._shown._saved()[0]
        super().__init__(shown.record, self._shown._pure, shown.judgements, shown.replaced)
        self.sample = shown.name

    @property
    def samples(self) -> dict[SampleName, Diff]:
        """Each sample's own Diff, by name."""
        return dict(self._diffs)

    @property
    def culprits(self) -> list[Finding]:
        """In graph order. A node that fails on several samples has a finding for each."""
        order = {step.node.name: at for diff in self._diffs.values() for at, step in enumerate(diff._record.steps)}
        return sorted((found for diff in self._diffs.values() for found in diff.culprits), key=lambda f: order[f.node])

    @property
    def coverage(self) -> float:
        """The share of data nodes that were checked, over all samples."""
        checked, total = self._counts()
        return checked / total if total else 0.0

    @property
    def ok(self) -> bool:
        """Whether every sample is."""
        return all(diff.ok for diff in self._diffs.values())

    def to_dict(self) -> dict[str, Any]:
        """As for one sample. `inputs` and `notes` are those of `sample`, and `samples` has them for each."""
        keys = ("sample", "ok", "coverage", "inputs", "notes")
        each = [diff.to_dict() for diff in self._diffs.values()]
        return super().to_dict() | {"samples": [{key: result[key] for key in keys} for result in each]}

    def _rows(self) -> list[dict[str, Any]]:
        return [{**row, "sample": name} for name, diff in self._diffs.items() for row in diff._rows()]

    def _saved(self) -> list[Sample]:
        return [sample for diff in self._diffs.values() for sample in diff._saved()]

    def _counts(self) -> tuple[int, int]:
        counts = [checked_counts(diff._judgements) for diff in self._diffs.values()]
        return sum(checked for checked, _ in counts), sum(total for _, total in counts)

    def _by_node(self) -> dict[str, list[Finding]]:
        found: dict[str, list[Finding]] = {}
        for finding in self.culprits:
            found.setdefault(finding.node, []).append(finding)
        return found

    def _overall(self) -> list[str]:
        """The headline, and how each sample fared."""
        verdict = verdict_sentences(*self._counts(), len(self._by_node()))
        fates: dict[str, list[SampleName]] = {"With a culprit": [], "With nothing checked": [], "Clean": []}
        for name, diff in self._diffs.items():
            fates["Clean" if diff.ok else "With a culprit" if diff.culprits else "With nothing checked"].append(name)
        samples = " ".join(f"{fate}: {listing(names)}." for fate, names in fates.items() if names)
        return [f"{verdict.removesuffix('.')}, over {count(len(self._diffs), 'sample')}.", samples]

    @cached_property
    def _subject(self) -> Subject:
        overall, nodes = " ".join(self._overall()), list(self._by_node())
        samples = []
        for name, diff in self._diffs.items():
            subject, own = diff._subject, {finding.node for finding in diff.culprits}
            elsewhere = [node for node in nodes if node not in own]
            note = f"In all: {overall}"
            note += f" At fault only in other samples: {listing(elsewhere)}." if elsewhere else ""
            headline = printable(f"Sample {name!r}: {subject.headline}")
            label = printable(f"{'✓' if diff.ok else '✕' if own else '?'} {name}")
            samples.append((label, replace(subject, headline=headline, notes=[note, *subject.notes])))
        return replace(samples[0][1], samples=samples).of_sample(list(self._diffs.values()).index(self._shown))

    def __repr__(self) -> str:
        context = {name: context_lines(d._record, d._pure.device, d._judgements) for name, d in self._diffs.items()}
        shown = context[self._shown.sample]  # type: ignore[index]
        # A line of one sample's only is labelled; the others' are told by their own diffs.
        lines = [
            line if all(line in other for other in context.values()) else f"Sample {self.sample!r}: {line}"
            for line in shown
        ]
        messages = [
            f"{first.verdict} in {_named([first, *more])}: {first.message}" for first, *more in self._by_node().values()
        ]
        return printable("\n".join([*self._overall(), *lines, *listed(messages)]))


def _named(findings: Sequence[Finding]) -> str:
    first, *more = (finding.sample for finding in findings)
    return f"sample {first!r}" + (f" (and at fault in {listing(more)} too)" if more else "")


def chosen(diff: Diff, sample: SampleName | None) -> Diff:
    """One sample's diff. A name from the command line is text, even where the samples are numbered."""
    if not diff.samples:
        return diff
    if sample is None and len(diff.samples) == 1:
        return next(iter(diff.samples.values()))
    for name in (sample, *(name for name in diff.samples if str(name) == sample)):
        if name in diff.samples:
            return diff.samples[name]
    problem = "The diff has several samples, so name one" if sample is None else f"The diff has no sample {sample!r}"
    raise InputError(f"{problem}. Its samples are {listing(list(diff.samples))}.")
