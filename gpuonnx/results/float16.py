"""The report on whether a float32 model can be converted to float16."""

from __future__ import annotations

import base64
import html
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuonnx.errors import InputError
from gpuonnx.fixes.float16.baseline import SampleKey
from gpuonnx.fixes.float16.mixed_precision import Criteria, Fp16Trial, MixedPrecisionSearch
from gpuonnx.fixes.float16.ranges import Range
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.graph.io.save import publish_model, write_model
from gpuonnx.results.base import frame, json_row
from gpuonnx.results.diff import Diff
from gpuonnx.runtime.provider.abilities import Feeds
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, listing, printable

if TYPE_CHECKING:
    import pandas as pd

    from gpuonnx.viz.plots.style import ShownFigure

_MAX_LISTED = 3
_UNFIT = [("Constants that do not fit, and are clamped or rounded to zero", True), ("Tensors that do not fit", False)]


class Float16Report:
    """Whether a float32 model survives float16 on some inputs, and which nodes must stay in float32."""

    def __init__(
        self, origin: RunRecord, samples: Mapping[SampleKey, Feeds], wanted: Criteria, diff: Callable[..., Diff]
    ) -> None:
        """`diff(model, on_cpu, **inputs)` judges another model, in a Session like the one that made `origin`."""
        self._origin = origin
        with Rerunner(origin) as rerunner, np.errstate(all="ignore"):
            search = MixedPrecisionSearch(origin.graph, samples, origin.seed is not None, rerunner, wanted)
            # External data is read from this folder for as long as the diff lives.
            self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            path = write_model(search.model([]), Path(self._folder.name, "model.onnx"))
            model = path if len(list(path.parent.iterdir())) > 1 else path.read_bytes()
            if model is not path:
                self._folder.cleanup()
            telling = search.telling_samples
            is_single = len(samples) == len(telling) == 1
            inputs = {"feeds": telling.popitem()[1]} if is_single else {"samples": telling}
            self.diff = diff(model, search.on_cpu, **inputs)
            """The Diff of the all-float16 model on the provider, for the worst sample and those of other branches."""
            self._result = search.run([name for finding in self.diff.culprits for name in finding.nodes])

    @property
    def survives(self) -> bool:
        """Whether the outputs meet the tolerance or metric with every node in float16, on the provider and the CPU."""
        return self._result.keep == []

    @property
    def keep(self) -> list[str] | None:
        """The nodes that must stay in float32; None if the model is random, or NaN or wrong even in float32.

        None of them can be dropped alone, unless the summary says that the search reached its limit. A node in a
        body goes by its path; one in a loop by that of iteration 0, and it stands for all iterations.
        """
        return self._result.keep

    @property
    def error(self) -> float:
        """With every node in float16, the relative error of the worst row of any output in any sample."""
        return self._result.all_float16.error

    @property
    def error_after(self) -> float:
        """The same with `keep` in float32."""
        return math.nan if self.keep is None else self._result.mixed.error

    @property
    def score(self) -> float:
        """The metric with every node in float16: the lower of the provider's and the CPU's. NaN without a metric."""
        return self._result.all_float16.score

    @property
    def score_after(self) -> float:
        """The same with `keep` in float32."""
        return math.nan if self.keep is None else self._result.mixed.score

    @cached_property
    def samples(self) -> pd.DataFrame:
        """A row for each sample: `sample`, `error` and `error_after`."""
        return frame(self._sample_rows(), "sample error error_after")

    def _sample_rows(self) -> list[dict[str, Any]]:
        before, after = self._result.all_float16.errors, {} if self.keep is None else self._result.mixed.errors
        return [
            {"sample": name, "error": before.get(name, math.nan), "error_after": after.get(name, math.nan)}
            for name in self._result.samples
        ]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each float32 tensor, in running order, with its extremes over all samples and iterations.

        Columns: `tensor`, `kind`, `node`, `op_type`, the `largest` and `smallest` magnitude, `headroom` (65,504 over
        the largest), the number of elements `too_large`, the share `flushed` to zero, and `status`.
        """
        return frame(map(asdict, self._result.ranges), " ".join(column.name for column in fields(Range)))

    @property
    def constants(self) -> pd.DataFrame:
        """The table's rows for the weights and constants that do not fit. Too large ones are clamped to ±65,504."""
        return self.table[(self.table.kind == "constant") & (self.table.status != "fits")]

    def plot(self) -> ShownFigure:
        """Each tensor's largest value against float16's range."""
        from gpuonnx.viz.plots.headroom import headroom_figure

        return headroom_figure(self._result.ranges, self.keep or [])

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the confirmed model: float16 except for `keep`, with its inputs and outputs still in float32."""
        if self._result.model is None:
            raise InputError(f"There is no confirmed model to save. {next(self._outcome_lines())}")
        return publish_model(self._result.model, path, self._origin.graph.files)

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON types. An error that was not measured is None, an infinite one "inf"."""
        facts: dict[str, Any] = {"survives": self.survives, "keep": self.keep}
        facts |= {"error": self.error, "error_after": self.error_after}
        result, goal = self._result, self._result.criteria.goal
        facts |= {"tolerance": result.criteria.tolerance, "unconverted": result.unconverted}
        facts |= {"metric": goal and goal.name, "at_least": goal and goal.at_least}
        facts |= {"score": self.score, "score_after": self.score_after, "never_ran": list(map(str, result.unvisited))}
        tables = {"samples": self._sample_rows(), "tensors": list(map(asdict, result.ranges))}
        return json_row(facts) | {name: list(map(json_row, rows)) for name, rows in tables.items()}

    def _lines(self) -> Iterator[str]:
        result, origin = self._result, self._origin
        yield from self._outcome_lines()
        yield f"Provider: {origin.provider} on {origin.device}. {_criteria_text(result.criteria)}"
        if len(result.samples) > 1 and not result.incomparable:
            yield f"Of {len(result.samples):,} samples, float16 changes {result.all_float16.worst!r} most."
        if origin.seed is not None:
            yield f"The inputs were generated (seed {origin.seed}). Real ones may reach larger values."
        if self.diff.coverage < 1:
            yield f"Of the float16 model's data nodes, {self.diff.coverage:.0%} were run and checked on the GPU."
        if left := result.unconverted:
            yield f"Left in float32, as they cannot be converted, {count(len(left), 'node')}: {listing(left)}."
        if branches := result.unvisited:
            more = f" and {len(branches) - _MAX_LISTED:,} more" if len(branches) > _MAX_LISTED else ""
            names = ", ".join(map(str, branches[:_MAX_LISTED]))
            yield f"Never ran, and so left in float32: {names}{more}. Add a sample for each."
        for label, is_constant in _UNFIT:
            unfit = [r for r in result.ranges if r.status != "fits" and (r.kind == "constant") == is_constant]
            shown = ", ".join(f"{each.tensor!r} ({each.largest:.3g})" for each in unfit[:_MAX_LISTED])
            more = f" and {len(unfit) - _MAX_LISTED:,} more" if len(unfit) > _MAX_LISTED else ""
            if unfit:
                yield f"{label}: {shown}{more}."
        if fitting := [each for each in result.ranges if each.status == "fits" and each.largest]:
            least = min(fitting, key=lambda each: each.headroom)
            yield f"Least headroom of those that fit: {least.headroom:,.1f} times, in {least.tensor!r}."
        for finding in self.diff.culprits[:_MAX_LISTED]:
            yield f"In float16, {finding.verdict}: {finding.message.splitlines()[0]}"

    def _outcome_lines(self) -> Iterator[str]:
        result, keep = self._result, self.keep
        nodes = count(len(result.converted), "node")
        converted, mixed = (_described(trial, result.criteria) for trial in (result.all_float16, result.mixed))
        if result.incomparable:
            yield f"Whether it survives float16 cannot be told: {result.incomparable}."
        elif keep is None:
            yield f"Float16 cannot be judged on this provider: even in float32, {mixed}."
        elif not keep:
            yield f"It survives float16 on these inputs: with all {nodes} converted, {converted}."
        else:
            yield f"It does not survive float16: {converted}."
            yield f"Keep {len(keep):,} of {nodes} in float32: {listing(keep)}. Then {mixed}."
            if not result.is_minimal:
                yield "Fewer may do: the search reached its limit of runs."

    def _repr_html_(self) -> str:
        text = f'<pre style="white-space: pre-wrap; word-break: normal">{html.escape(repr(self))}</pre>'
        image = base64.b64encode(self.plot()._repr_png_()).decode()
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{text}'
            f'<img alt="Headroom against float16" src="data:image/png;base64,{image}"></div>'
        )

    def __repr__(self) -> str:
        return printable("\n".join(self._lines()))


def _criteria_text(wanted: Criteria) -> str:
    tolerance = f"Tolerance: {wanted.tolerance:g}." if wanted.tolerance else ""
    goal = f"Goal: a {wanted.goal.label} of at least {wanted.goal.at_least:.10g}." if wanted.goal else ""
    return f"{tolerance} {goal}".strip()


def _described(trial: Fp16Trial, wanted: Criteria) -> str:
    if trial.failure:
        return f"it fails: {trial.failure}"
    provider, cpu, clauses = trial.on_provider, trial.on_cpu, []
    if wanted.goal:
        clauses += [f"the {wanted.goal.label} is {provider.score:.7g} on the provider and {cpu.score:.7g} on the CPU"]
    if wanted.tolerance:
        clauses += [f"the outputs are off by {provider.error:.2g} on the provider and {cpu.error:.2g} on the CPU"]
    return ", and ".join(clauses)
