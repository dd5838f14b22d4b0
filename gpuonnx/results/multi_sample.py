"""One diff of several sets of inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from gpuonnx.analysis.diff.verdict import CULPRITS
from gpuonnx.errors import InputError
from gpuonnx.results.diff import Diff
from gpuonnx.results.file.sample import Sample, SampleName
from gpuonnx.results.finding import Finding
from gpuonnx.results.summary import context_lines, culprit_lines, headline, is_incomplete, outputs_line, replaced_lines
from gpuonnx.text import count, listing, printable
from gpuonnx.viz.views.view_model import ViewModel


class SampledDiff(Diff):
    """The verdicts cover all samples. The tensors and plots are those of the first that fails."""

    def __init__(self, diffs: Mapping[SampleName, Diff], shown: Diff | None = None) -> None:
        for name, diff in diffs.items():
            diff.sample = name
        failing = [diff for diff in diffs.values() if diff.culprits] or [d for d in diffs.values() if not _is_clean(d)]
        self._shown = shown = shown or next(iter(failing or [d for d in diffs.values() if d.ok] or diffs.values()))
        super().__init__(shown._record, shown._cpu_run, shown._judgements, shown._replaced, shown._measured_outputs)
        self._diffs, self.sample = dict(diffs), shown.sample

    @property
    def culprits(self) -> list[Finding]:
        """In graph order. A node that fails on several samples has a finding for each."""
        order = {step.node.name: at for diff in self._diffs.values() for at, step in enumerate(diff._record.steps)}
        return sorted((found for diff in self._diffs.values() for found in diff.culprits), key=lambda f: order[f.node])

    @property
    def ok(self) -> bool:
        """Whether every sample is ok. One with only empty tensors proves nothing, and is ignored."""
        return all(map(_is_clean, self._diffs.values())) and self.coverage > 0

    def to_dict(self) -> dict[str, Any]:
        """As for one sample. `inputs` and `notes` are those of `sample`, and `samples` has them for each."""
        keys = ("sample", "ok", "coverage", "inputs", "notes")
        each = [diff.to_dict() for diff in self._diffs.values()]
        return super().to_dict() | {"samples": [{key: result[key] for key in keys} for result in each]}

    def _rows(self) -> list[dict[str, Any]]:
        return [{**row, "sample": name} for name, diff in self._diffs.items() for row in diff._rows()]

    def _output_rows(self) -> list[dict[str, Any]]:
        return [{**row, "sample": name} for name, diff in self._diffs.items() for row in diff._output_rows()]

    def _saved(self) -> list[Sample]:
        return [sample for diff in self._diffs.values() for sample in diff._saved()]

    def _by_node(self) -> dict[str, list[Finding]]:
        found: dict[str, list[Finding]] = {}
        for finding in self.culprits:
            found.setdefault(finding.node, []).append(finding)
        return found

    def _overall(self) -> list[str]:
        """The headline, and the samples grouped by outcome."""
        verdict = headline(self._all_judgements, len(self._by_node()))
        groups: dict[str, list[SampleName]] = {"With a culprit": [], "With nothing checked": [], "Clean": []}
        for name, diff in self._diffs.items():
            groups["Clean" if diff.ok else "With a culprit" if diff.culprits else "With nothing checked"].append(name)
        samples = " ".join(f"{outcome}: {listing(names)}." for outcome, names in groups.items() if names)
        return [f"{verdict.removesuffix('.')}, over {count(len(self._diffs), 'sample')}.", samples]

    @cached_property
    def _view_model(self) -> ViewModel:
        overall, nodes = " ".join(self._overall()), list(self._by_node())
        samples = []
        for name, diff in self._diffs.items():
            view, own = diff._view_model, {finding.node for finding in diff.culprits}
            elsewhere = [node for node in nodes if node not in own]
            note = f"In all: {overall}"
            note += f" At fault only in other samples: {listing(elsewhere)}." if elsewhere else ""
            title = printable(f"Sample {name!r}: {view.headline}")
            label = printable(f"{'✓' if diff.ok else '✕' if own else '?'} {name}")
            notes = [note, *self._context(diff), *replaced_lines(diff._replaced)]
            samples.append((label, replace(view, headline=title, notes=notes)))
        return replace(samples[0][1], samples=samples).of_sample(list(self._diffs.values()).index(self._shown))

    def _context(self, diff: Diff) -> list[str]:
        records = [each._record for each in self._diffs.values()]
        return context_lines(diff._record, diff._cpu_run.device, diff._judgements, records)

    def __repr__(self) -> str:
        context = {name: self._context(diff) for name, diff in self._diffs.items()}
        shown = context[self._shown.sample]  # type: ignore[index]
        # A line that not all samples share is labelled. The other samples' lines are in their own diffs.
        lines = [
            line if all(line in other for other in context.values()) else f"Sample {self.sample!r}: {line}"
            for line in shown
        ]
        by_node = self._by_node()
        firsts = {done.step.node.name: done for done in reversed(self._all_judgements) if done.verdict in CULPRITS}
        culprits = culprit_lines(
            map(firsts.__getitem__, by_node), lambda done: f" in {_named(by_node[done.step.node.name])}"
        )
        outputs = outputs_line([diff._output_errors for diff in self._diffs.values()], self._all_judgements)
        return printable("\n".join([*self._overall(), *filter(None, [outputs]), *lines, *culprits]))


def _is_clean(diff: Diff) -> bool:
    """Whether it is ok, or had nothing but empty tensors to check."""
    judgements = diff._judgements
    is_vacuous = any(done.is_vacuous for done in judgements) and not is_incomplete(judgements)
    return diff.ok or (is_vacuous and not diff.culprits)


def _named(findings: Sequence[Finding]) -> str:
    first, *more = (finding.sample for finding in findings)
    return f"sample {first!r}" + (f" (and at fault in {listing(more)} too)" if more else "")


def select_sample(diff: Diff, sample: SampleName | None) -> Diff:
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
