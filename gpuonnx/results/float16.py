"""The report on whether a float32 model can be converted to float16."""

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
from gpuonnx.fixes.float16.mixed_precision import Fp16Trial, MixedPrecisionSearch
from gpuonnx.fixes.float16.ranges import Range
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.graph.io.save import publish_model, write_model
from gpuonnx.results.base import frame, json_row
from gpuonnx.results.diff import Diff
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, listing, printable

if TYPE_CHECKING:
    import pandas as pd

    from gpuonnx.viz.plots.style import ShownFigure

_MAX_LISTED = 3
_UNFIT = [("Constants that do not fit, and are clamped or rounded to zero", True), ("Tensors that do not fit", False)]


class Float16Report:
    """Whether a float32 model survives float16 on some inputs, and which nodes must stay in float32."""

    def __init__(self, origin: RunRecord, tolerance: float, diff: Callable[[Path | bytes, Any], Diff]) -> None:
        """`diff` judges another model on these feeds, in a Session like the one that made `origin`."""
        self._origin = origin
        with Rerunner(origin) as rerunner, np.errstate(all="ignore"):
            search = MixedPrecisionSearch(origin, rerunner, tolerance)
            # External data is read from this folder for as long as the diff lives.
            self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            path = write_model(search.model([]), Path(self._folder.name, "model.onnx"))
            model = path if len(list(path.parent.iterdir())) > 1 else path.read_bytes()
            if model is not path:
                self._folder.cleanup()
            self.diff = diff(model, origin.feeds)
            """The Diff of the model with every node in float16, on the Session's provider."""
            self._result = search.run([name for finding in self.diff.culprits for name in finding.nodes])

    @property
    def survives(self) -> bool:
        """Whether the outputs stay within the tolerance with every node in float16, on the provider and the CPU."""
        return self._result.keep == []

    @property
    def keep(self) -> list[str] | None:
        """The nodes that must stay in float32; None if the model is random, or wrong on this provider even in float32.

        None of them can be dropped alone, unless the summary says that the search reached its limit.
        """
        return self._result.keep

    @property
    def error(self) -> float:
        """The outputs' largest relative error with every node in float16."""
        return self._result.all_float16.error

    @property
    def error_after(self) -> float:
        """The outputs' largest relative error with `keep` in float32."""
        return math.nan if self.keep is None else self._result.mixed.error

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each float32 tensor, in running order.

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
        facts = {"survives": self.survives, "keep": self.keep, "error": self.error, "error_after": self.error_after}
        facts |= {"tolerance": self._result.tolerance, "unconverted": self._result.unconverted}
        return json_row(facts) | {"tensors": [json_row(asdict(each)) for each in self._result.ranges]}

    def _lines(self) -> Iterator[str]:
        result, origin = self._result, self._origin
        yield from self._outcome_lines()
        yield f"Provider: {origin.provider} on {origin.device}. Tolerance: {result.tolerance:g}."
        if origin.seed is not None:
            yield f"The inputs were generated (seed {origin.seed}). Real ones may reach larger values."
        if self.diff.coverage < 1:
            yield f"Of the float16 model's data nodes, {self.diff.coverage:.0%} were run and checked on the GPU."
        if left := result.unconverted:
            yield f"Not converted, having a body or no float16 form, {count(len(left), 'node')}: {listing(left)}."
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
        if result.incomparable:
            yield f"Whether it survives float16 cannot be told: {result.incomparable}."
        elif keep is None:
            yield f"Float16 cannot be judged on this provider: even in float32, {_described(result.mixed)}."
        elif not keep:
            yield f"It survives float16 on these inputs: with all {nodes} converted, {_described(result.all_float16)}."
        else:
            yield f"It does not survive float16: {_described(result.all_float16)}."
            yield f"Keep {len(keep):,} of {nodes} in float32: {listing(keep)}. Then {_described(result.mixed)}."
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


def _described(trial: Fp16Trial) -> str:
    if trial.failure:
        return f"it fails: {trial.failure}"
    return f"the outputs are off by {trial.on_provider:.2g} on the provider and {trial.on_cpu:.2g} on the CPU"
