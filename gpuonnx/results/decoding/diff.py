"""A decoding loop, as a diff whose samples are its steps."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuonnx.analysis.decoding.divergence import first_divergence
from gpuonnx.analysis.decoding.evidence import without_views
from gpuonnx.analysis.decoding.log import DecodeLog, StepLog, TokenChoice
from gpuonnx.analysis.diff.verdict import CULPRITS, ranked
from gpuonnx.fixes.workaround.search import Workaround, find_workaround
from gpuonnx.results.base import frame, json_row
from gpuonnx.results.decoding import summary
from gpuonnx.results.diff import Diff
from gpuonnx.results.file.sample import Sample, SampleName
from gpuonnx.results.finding import Finding
from gpuonnx.results.multi_sample import SampledDiff
from gpuonnx.results.summary import context_lines, culprit_lines, headline
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, printable
from gpuonnx.viz.views.timeline import timeline
from gpuonnx.viz.views.view_model import ViewModel

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = "step token reference_token error culprits node margin step_error cache_error text reference_text checked"
_NOT_KEPT = "Of this step's tensors, only the inputs, the logits and, if there was room, the culprits' were kept."


class DecodeDiff(SampledDiff):
    """What `Session.decode` returns: a Diff whose samples are the steps, named 0, 1, 2, ...

    The tensors and the plot are those of `sample`: the first step with a culprit, or else the first that went wrong
    without one, or else the first where the CPU would have chosen another token, or else the last that was checked.
    """

    def __init__(self, diffs: Mapping[SampleName, Diff], log: DecodeLog) -> None:
        self._log = log
        self._found = {int(at): [j for j in diff._judgements if j.verdict in CULPRITS] for at, diff in diffs.items()}
        self._divergence = first_divergence(log, self._found)
        notable = [
            *self._failing,
            log.first_doubt,
            self._divergence.step if self._divergence else None,
            max(self._found),
        ]
        super().__init__(diffs, diffs[next(at for at in notable if at is not None and at in diffs)])

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each step. For a batch, the tokens, margins and texts are lists, with an item for each prompt.

        Columns: `step`, `token` (the provider's), `reference_token` (the CPU's, on the same tokens so far), `error` (of
        the logits), `culprits` (how many), `node` (the most harmful), `margin` (by which the CPU prefers its token),
        `step_error` (of the logits, with the CPU on the provider's cache), `cache_error` (of what the step wrote to the
        cache), `text`, `reference_text`, and `checked` (whether the step was a diff).
        """
        return frame(self._step_rows(), _COLUMNS)

    @property
    def text(self) -> str | list[str] | None:
        """What the provider wrote after the prompt; a list for a batch, and None without a tokenizer."""
        return _by_row(self._log.texts)  # type: ignore[no-any-return]

    @property
    def divergence(self) -> dict[str, Any] | None:
        """The first token that the CPU would have chosen otherwise, or None if there is none.

        Keys: `step`, `row` (of the batch), `token`, `reference_token`, `margin`, `text`, `reference_text`, and
        `reason`, which is "fault", "near tie", "unexplained", "random", "drift" or "rounding".
        """
        if (found := self._divergence) is None:
            return None
        return {"step": found.step, "row": found.row, **asdict(found.choice), "reason": found.reason}

    @property
    def culprits(self) -> list[Finding]:
        """By step, and within a step in graph order. A node that fails at several steps has a finding for each."""
        return [finding for at in self._failing for finding in self._diffs[at].culprits]

    @property
    def ok(self) -> bool:
        """Whether every step ran and is ok. A near tie or drift may change a token, and is no fault."""
        return super().ok and not self._log.stop_reason and self._log.first_doubt is None

    def workaround(self, path: str | os.PathLike[str] | None = None) -> Workaround:
        """As for any diff. It is confirmed on the failing steps that were kept, each on its recorded cache."""
        kept = [at for at in self._failing if not self._diffs[at]._record.uncaptured] or [int(self.sample or 0)]
        found = find_workaround([(self._diffs[at]._record, self._diffs[at]._judgements) for at in kept], path)
        return replace(found, message=f"{found.message}\nThat was measured on {summary.steps_text(kept)}.")

    def to_dict(self) -> dict[str, Any]:
        """As for several samples, with `steps`, `text` and `divergence`."""
        steps = list(map(json_row, self._step_rows()))
        result, divergence = super().to_dict(), self.divergence
        for sample, diff in zip(result["samples"], self._diffs.values(), strict=True):
            for name in diff._record.uncaptured:  # the cache, which a file does not hold for this step
                sample["inputs"]["tensors"].pop(name, None)
        return result | {
            "steps": steps,
            "text": self.text,
            "divergence": divergence and json_row(divergence),
        }

    @property
    def _failing(self) -> list[int]:
        return [at for at, found in self._found.items() if found]

    def _step_rows(self) -> list[dict[str, Any]]:
        return [self._step_row(at, step) for at, step in enumerate(self._log.steps)]

    def _step_row(self, at: int, step: StepLog) -> dict[str, Any]:
        found = self._found.get(at, [])
        row = {
            field.name: _by_row([getattr(each, field.name) for each in step.choices]) for field in fields(TokenChoice)
        }
        row |= {"step": at, "error": step.error, "step_error": step.step_error, "cache_error": step.cache_error}
        row |= {
            "culprits": len(found),
            "node": ranked(found)[0][0].step.node.name if found else "",
            "checked": at in self._found,
        }
        return {column: row[column] for column in _COLUMNS.split()}

    def _saved(self) -> list[Sample]:
        first, *others = (replace(sample, record=without_views(sample.record)) for sample in super()._saved())
        return [replace(first, decoding=self._log), *others]

    @cached_property
    def _paths(self) -> Sequence[RunRecord]:
        """One record for each way through the model's branches."""
        records = (diff._record for diff in self._diffs.values())
        return list({tuple(step.node.name for step in record.steps): record for record in records}.values())

    def _context(self, diff: Diff) -> list[str]:
        return context_lines(diff._record, diff._cpu_run.device, diff._judgements, self._paths)

    def _overall(self) -> list[str]:
        log, verdict = self._log, headline(self._all_judgements, len(self._by_node()))
        share = f"{len(self._diffs):,} of " * (len(self._diffs) < len(log.steps))
        lines = [f"{verdict.removesuffix('.')}, over {share}{count(len(log.steps), 'step')}."]
        if log.stop_reason:
            lines.append(f"Decoding stopped at step {len(log.steps) - 1}, since {log.stop_reason}.")
        if (at := log.first_doubt) is not None:
            lines.append(f"This is not a pass: at step {at}, {log.steps[at].doubt}. No culprit explains that.")
        lines += summary.declined_lines({int(at): diff._record for at, diff in self._diffs.items()})
        return lines + summary.finding_lines(log, self._found, self._divergence)

    @cached_property
    def _view_model(self) -> ViewModel:
        samples = []
        for at, diff in self._diffs.items():
            view = replace(diff._view_model, is_outline=bool(diff._record.uncaptured))
            doubt = self._log.steps[int(at)].doubt
            notes = [*[_NOT_KEPT] * view.is_outline, *self._context(diff)]
            notes[:0] = [printable(f"Not a pass: {doubt}. The nodes below do not show that.")] * bool(doubt)
            view = replace(view, record=without_views(view.record), headline=f"Step {at}: {view.headline}", notes=notes)
            if diff is self._shown:  # the page keeps it when it loads another step
                view = replace(view, timeline=timeline(self._log, self._found, self._overall()))
            is_ok = diff.ok and not doubt
            samples.append((f"{'✓' if is_ok else '✕' if self._found[int(at)] else '?'} step {at}", view))
        return replace(samples[0][1], samples=samples).of_sample(list(self._diffs.values()).index(self._shown))

    def __repr__(self) -> str:
        by_node = self._by_node()
        firsts = {done.step.node.name: done for at in reversed(self._failing) for done in self._found[at]}
        lines = [*self._overall(), *summary.text_lines(self._log), *summary.method_lines(self._log, self._found)]
        context = [self._context(diff) for diff in self._diffs.values()]
        for line in self._context(self._shown):
            lines.append(line if all(line in other for other in context) else f"Step {self.sample}: {line}")
        for at in dict.fromkeys(found[0].sample for found in by_node.values()):  # the earliest first
            new = [firsts[node] for node, found in by_node.items() if found[0].sample == at]
            lines += culprit_lines(
                new, lambda done: f" at {summary.steps_text([f.sample for f in by_node[done.step.node.name]])}"
            )
        return printable("\n".join(lines))


def _by_row(values: Sequence[Any]) -> Any:
    return list(values) if len(values) > 1 else next(iter(values), None)
