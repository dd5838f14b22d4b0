"""Will this model survive float16?"""

from __future__ import annotations

import base64
import html
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuonnx.errors import InputError
from gpuonnx.fixes.float16.mixed_precision import Fp16Trial, MixedPrecisionResult, MixedPrecisionSearch
from gpuonnx.fixes.float16.ranges import Range
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.graph.io.save import publish_model, write_model
from gpuonnx.results.diff import Diff, plain
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, listing, printable

if TYPE_CHECKING:
    import pandas as pd

    from gpuonnx.viz.plots.style import ShownFigure

_MAX_LISTED = 3
_UNFIT = [("Constants that do not fit, and are clamped or rounded to zero", True), ("Tensors that do not fit", False)]


class Float16Report:
    """A float32 model's headroom against float16's range, a real float16 run, and the nodes that must not follow."""

    def __init__(self, origin: RunRecord, tolerance: float, diff: Callable[[Path | bytes, Any], Diff]) -> None:
        """`diff` judges another model on these feeds, in a Session like the one that made `origin`."""
        self._origin = origin
        with Rerunner(origin) as rerunner, np.errstate(all="ignore"):
            surveyor = MixedPrecisionSearch(origin, rerunner, tolerance)
            # A model with a second file is read from there for as long as its diff lives.
            self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            path = write_model(surveyor.model([]), Path(self._folder.name, "model.onnx"))
            model = path if len(list(path.parent.iterdir())) > 1 else path.read_bytes()
            if model is not path:
                self._folder.cleanup()
            self.diff = diff(model, origin.feeds)
            """The model with every node in float16, judged on the Session's provider."""
            self._survey: MixedPrecisionResult = surveyor.survey(
                [name for found in self.diff.culprits for name in found.nodes]
            )

    @property
    def survives(self) -> bool:
        """Whether the outputs stay within the tolerance with every node in float16, on the provider and the CPU."""
        return self._survey.keep == []

    @property
    def keep(self) -> list[str] | None:
        """The nodes that must stay in float32; None if no set could be confirmed."""
        return self._survey.keep

    @property
    def error(self) -> float:
        """The outputs' largest relative error with every node in float16."""
        return self._survey.plain.error

    @property
    def error_after(self) -> float:
        """The same with `keep` in float32."""
        return math.nan if self.keep is None else self._survey.mixed.error

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each float32 tensor, in running order, with its `headroom` and `status`."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self._survey.ranges), columns=[column.name for column in fields(Range)])

    @property
    def constants(self) -> pd.DataFrame:
        """The table's rows for the weights and constants that do not fit."""
        return self.table[(self.table.kind == "constant") & (self.table.status != "fits")]

    def plot(self) -> ShownFigure:
        """Each tensor's largest value against float16's range."""
        from gpuonnx.viz.plots.headroom import headroom_figure

        return headroom_figure(self._survey.ranges, self.keep or [])

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the model that was confirmed: float16 but for `keep`, with its inputs and outputs as they were."""
        if self._survey.model is None:
            raise InputError(f"There is no confirmed model to save. {next(self._outcome_lines())}")
        return publish_model(self._survey.model, path, self._origin.graph.files)

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON types. An error that was not measured is None, an infinite one "inf"."""
        facts = {"survives": self.survives, "keep": self.keep, "error": self.error, "error_after": self.error_after}
        rows = [_plain(asdict(each)) for each in self._survey.ranges]
        return {
            **_plain(facts),
            "tolerance": self._survey.tolerance,
            "unconverted": self._survey.unconverted,
            "tensors": rows,
        }

    def _lines(self) -> Iterator[str]:
        survey, origin = self._survey, self._origin
        yield from self._outcome_lines()
        yield f"Provider: {origin.provider} on {origin.device}. Tolerance: {survey.tolerance:g}."
        if origin.seed is not None:
            yield f"The inputs were generated (seed {origin.seed}). Real ones may reach larger values."
        if self.diff.coverage < 1:
            yield f"Of the float16 model's data nodes, {self.diff.coverage:.0%} were run and checked on the GPU."
        if left := survey.unconverted:
            yield f"Not converted, having a body or no float16 form, {count(len(left), 'node')}: {listing(left)}."
        for label, is_constant in _UNFIT:
            unfit = [r for r in survey.ranges if r.status != "fits" and (r.kind == "constant") == is_constant]
            shown = ", ".join(f"{each.tensor!r} ({each.largest:.3g})" for each in unfit[:_MAX_LISTED])
            more = f" and {len(unfit) - _MAX_LISTED:,} more" if len(unfit) > _MAX_LISTED else ""
            yield from [f"{label}: {shown}{more}."] if unfit else []
        if fitting := [each for each in survey.ranges if each.status == "fits" and each.largest]:
            least = min(fitting, key=lambda each: each.headroom)
            yield f"Least headroom of those that fit: {least.headroom:,.1f} times, in {least.tensor!r}."
        for finding in self.diff.culprits[:_MAX_LISTED]:
            yield f"In float16, {finding.verdict}: {finding.message.splitlines()[0]}"

    def _outcome_lines(self) -> Iterator[str]:
        survey, keep = self._survey, self.keep
        nodes = count(len(survey.converted), "node")
        if survey.doubt:
            yield f"Whether it survives float16 cannot be told: {survey.doubt}."
        elif keep is None:
            yield f"Float16 cannot be judged on this provider: even in float32, {_result(survey.mixed)}."
        elif not keep:
            yield f"It survives float16 on these inputs: with all {nodes} converted, {_result(survey.plain)}."
        else:
            yield f"It does not survive float16: {_result(survey.plain)}."
            yield f"Keep {len(keep):,} of {nodes} in float32: {listing(keep)}. Then {_result(survey.mixed)}."
            yield from [] if survey.is_minimal else ["Fewer may do: the search reached its limit of runs."]

    def _repr_html_(self) -> str:
        text = f'<pre style="white-space: pre-wrap; word-break: normal">{html.escape(repr(self))}</pre>'
        image = base64.b64encode(self.plot()._repr_png_()).decode()
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{text}'
            f'<img alt="Headroom against float16" src="data:image/png;base64,{image}"></div>'
        )

    def __repr__(self) -> str:
        return printable("\n".join(self._lines()))


def _result(trial: Fp16Trial) -> str:
    if trial.failure:
        return f"it fails: {trial.failure}"
    return f"the outputs are off by {trial.on_provider:.2g} on the provider and {trial.on_cpu:.2g} on the CPU"


def _plain(row: dict[str, Any]) -> dict[str, Any]:
    return {name: plain(cell) for name, cell in row.items()}
