"""Scores a changed model's outputs against the original's, over several samples. A higher score is better."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from gpuonnx.analysis.numerics.metrics import is_numeric, widened
from gpuonnx.analysis.numerics.output_error import measure
from gpuonnx.errors import InputError
from gpuonnx.graph.values import Value, is_float
from gpuonnx.text import suggestion

Outputs: TypeAlias = Mapping[str, Value]  # one sample's, in the model's order
Metric: TypeAlias = str | Callable[[dict[str, Any], dict[str, Any]], float]

_DEFAULT_GOALS = {"cosine": 0.999, "top1": 0.99}
_LABELS = {"cosine": "cosine", "top1": "top-1 agreement"}


@dataclass(frozen=True)
class AccuracyGoal:
    """A metric, and the score that it must reach.

    - "cosine": the lowest of any output in any sample. An integer output scores the share that is equal.
    - "top1": the share of the first output's rows, over all samples, whose largest element is in the same place.
    - A function `(outputs, expected)` of two dicts by output name: its mean over the samples.
    """

    metric: Metric
    at_least: float

    @property
    def name(self) -> str:
        return self.metric if isinstance(self.metric, str) else getattr(self.metric, "__name__", "function")

    @property
    def label(self) -> str:
        return _LABELS[self.metric] if isinstance(self.metric, str) else "score"

    def score(self, samples: Iterable[tuple[Outputs, Outputs]]) -> float:
        """`samples` gives the changed model's outputs and the original's. It is read one sample at a time."""
        if self.metric == "cosine":
            return min(_cosine(got[name], want[name]) for got, want in samples for name in want)
        if isinstance(self.metric, str):
            agreed, rows = np.sum([_top1(got, want) for got, want in samples], axis=0)
            return float(agreed / rows) if rows else math.nan
        return float(np.mean([_called(self.metric, got, want) for got, want in samples]))

    def is_met(self, score: float) -> bool:
        return score >= self.at_least


def accuracy_goal(metric: Metric, at_least: float | None = None) -> AccuracyGoal:
    """The goal for a caller's arguments. Raises InputError."""
    if not (metric in _LABELS if isinstance(metric, str) else callable(metric)):
        near = suggestion(metric, _LABELS) if isinstance(metric, str) else ""
        raise InputError(f"metric is {metric!r}, but must be 'cosine', 'top1' or a function (outputs, expected).{near}")
    if at_least is None:
        if not isinstance(metric, str):
            raise InputError("A metric of your own needs at_least, the score that it must reach. Higher is better.")
        at_least = _DEFAULT_GOALS[metric]
    if isinstance(at_least, bool) or not isinstance(at_least, Real) or not math.isfinite(at_least):
        raise InputError(f"The score to reach is {at_least!r}, but must be a finite number.")
    if isinstance(metric, str) and not 0 < at_least <= 1:
        raise InputError(f"The {_LABELS[metric]} to reach is {at_least!r}, but must be above 0 and at most 1.")
    return AccuracyGoal(metric, float(at_least))


def _cosine(got: Value, want: Value) -> float:
    """0 for an output that is lost: of another shape, not finite, or all zeros on one side only."""
    row = measure("", got, want)
    if math.isinf(row.error):
        return 0.0
    is_exact = isinstance(want, np.ndarray) and not is_float(want) and want.dtype not in (np.uint8, np.int8)
    return 1 - row.error if is_exact or math.isnan(row.cosine) else row.cosine


def _top1(outputs: Outputs, expected: Outputs) -> tuple[int, int]:
    """How many rows agree, and how many there are. An output that already holds labels is compared as it is."""
    name = next(iter(expected))
    got, want = outputs[name], expected[name]
    has_scores = is_numeric(want) and is_float(want)
    if not isinstance(want, np.ndarray) or (has_scores and (not want.ndim or want.shape[-1] < 2)):
        raise InputError(f"Top-1 needs labels, or scores along the last axis, in the first output, {name!r}.")
    rows = want.size // want.shape[-1] if has_scores else want.size
    if not isinstance(got, np.ndarray) or got.shape != want.shape:
        return 0, rows
    if not has_scores:
        return int(np.sum(got == want)), rows
    have, right = widened(got), widened(want)
    is_lost = (~np.isfinite(have) & np.isfinite(right) & (have != -np.inf)).any(-1)
    return int(np.sum((have.argmax(-1) == right.argmax(-1)) & ~is_lost)), rows


def _called(metric: Callable[[dict[str, Any], dict[str, Any]], Any], got: Outputs, want: Outputs) -> float:
    # Copies, since the expected outputs are used again after the function has run.
    score = metric(*({name: _copy(value) for name, value in outputs.items()} for outputs in (got, want)))
    if isinstance(score, str | bytes) or not hasattr(score, "__float__") or math.prod(np.shape(score)) != 1:
        raise InputError(f"The metric returned {type(score).__name__}, but must return one number.")
    return float(np.ravel(score)[0])


def _copy(value: Value) -> Value:
    return value.copy() if isinstance(value, np.ndarray) else value
