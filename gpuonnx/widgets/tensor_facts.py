"""One tensor beside its reference, for the inspector."""

import base64
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gpuonnx.analysis.measures import is_numeric, widened
from gpuonnx.analysis.tensor_view import MOST_CELLS, Index, TensorView, Window, histograms, ordinary
from gpuonnx.errors import UnknownTensorError
from gpuonnx.graph.values import Array, Value, describe
from gpuonnx.widgets.overview import Json, number
from gpuonnx.widgets.subject import Subject

_MOST_NOTABLE = 6
_MOST_TEXTS = 100
_LONGEST_TEXT = 300
_BASES = {
    "own": "CPU on the same inputs",
    "total": "pure CPU run",
    "reference": "CPU's result alone",
}


class TensorFacts:
    """`basis` is a key of _BASES, and gives way to the first that the tensor has. `item` picks from a sequence."""

    def __init__(self, subject: Subject, name: str, basis: str, item: int) -> None:
        if not subject.record.has(name):
            fate = "captured" if name in subject.record.uncaptured else "computed"
            raise UnknownTensorError(f"The tensor {name!r} was not {fate}.")
        got = subject.record.value(name)
        mismatch = None if name in subject.replaced else subject.mismatches.get(name)
        references = {"own": mismatch.expected} if mismatch else {}
        # The pure run adopts what it cannot compute, and a tensor that equals itself proves nothing.
        if subject.pure and subject.pure.tensors.get(name, got) is not got:
            references["total"] = subject.pure.tensors[name]
        first = next(iter(references.values()), got)
        if not _are_comparable(got, first):
            references["reference"] = first
        self._bases = list(references)
        self._basis = basis if basis in references else next(iter(references), "")
        self._label, self._note = _origin(subject, name)
        if name in subject.together:
            got, self._label = subject.together[name], self._label if subject.is_two_runs else "GPU, as one model"
        self._names = _BASES | ({"total": "run a"} if subject.is_two_runs else {})
        self._other = "Run a" if subject.is_two_runs and self._basis == "total" else "CPU"
        expected = references.get(self._basis)
        if self._basis == "reference":
            got, expected, self._label = expected, None, "CPU"
        self._items = len(got) if isinstance(got, list) else 0
        if self._items:
            got = got[item]
            expected = expected[item] if isinstance(expected, list) and item < len(expected) else None
        if expected is not None and not _are_comparable(got, expected):
            giver = "The CPU" if self._other == "CPU" else self._other
            self._note = f"{giver} gives {describe(expected)}, so the two cannot be compared by element."
            expected = None
        self._got, self._expected = got, expected
        self._mismatch = mismatch if self._basis == "own" and mismatch and mismatch.wrong is not None else None

    @cached_property
    def view(self) -> TensorView | None:
        """None for what has no picture: text, maps and empty tensors."""
        if not is_numeric(self._got) or not self._got.size:
            return None
        wrong, worst = (self._mismatch.wrong, self._mismatch.worst) if self._mismatch else (None, None)
        return TensorView(self._got, self._expected, wrong, worst)

    def summary(self) -> Json:
        both = [self._got] if self._expected is None else [self._got, self._expected]
        facts = {
            "text": describe(self._got),
            "labels": [self._label, self._other][: len(both)],
            "note": self._note,
            "basis": self._basis,
            "bases": [[basis, self._names[basis]] for basis in self._bases],
            "items": self._items,
        }
        view = self.view
        if view is None:
            return facts | {"texts": [_texts(value) for value in both], "size": int(getattr(self._got, "size", 0))}
        samples, notable = [ordinary(values) for values in both], view.notable(_MOST_NOTABLE)
        low, high, counts = histograms(samples, whole=view.got.dtype.kind in "biu")
        return facts | {
            "shape": view.got.shape,
            "size": view.got.size,
            "axes": view.opening_axes(),
            "window": MOST_CELLS,
            "differing": 0 if view.gap is None else int(np.count_nonzero(view.gap)),
            "wrong": None if view.wrong is None else int(view.wrong.sum()),
            "statistics": [_statistics(values, sample) for values, sample in zip(both, samples, strict=True)],
            "histogram": {"low": low, "high": high, "counts": counts},
            "notable": [{"index": index, "cells": _cells(both, index)} for index in notable],
        }

    def plane(self, rows: int | None, columns: int | None, index: Sequence[int], window: Window | None) -> Json:
        if self.view is None:
            raise UnknownTensorError("This value has no slices.")
        plane = self.view.plane(rows, columns, index, window)
        both = [plane.got] if plane.expected is None else [plane.got, plane.expected]
        # The reference sets the colours, so that one wild value does not wash out the rest.
        scale = ordinary(both[-1])
        if not scale.size or scale.min() == scale.max():
            scale = np.concatenate([ordinary(values) for values in both])
        is_reduced = plane.block != (1, 1)
        return {
            "size": plane.got.shape,
            "block": plane.block,
            "origin": window or (0, 0),
            "places": [_packed(places.astype(np.int32)) for places in (plane.rows, plane.columns) if is_reduced],
            "values": [_packed(values) for values in both],
            "wrong": None if plane.wrong is None else _packed(plane.wrong),
            "range": [float(scale.min()), float(scale.max())] if scale.size else [0, 0],
        }


def _are_comparable(got: Value, expected: Value) -> bool:
    if isinstance(got, np.ndarray) and isinstance(expected, np.ndarray):
        return got.shape == expected.shape and is_numeric(got) == is_numeric(expected)
    return type(got) is type(expected)


def _origin(subject: Subject, name: str) -> tuple[str, str]:
    """What computed the tensor, in a word and in a sentence. Only what the GPU made is labelled GPU."""
    if subject.is_two_runs:
        return "Run b", ""
    if name in subject.replaced:
        return "Replaced", "You replaced this tensor, and both runs go on from it."
    if name not in subject.producers:
        return ("Input", "") if name in subject.record.tensors else ("Weight", "")
    step = subject.judgements[subject.producers[name]].step
    if step.failed or not step.reached:
        return "Stand-in", "The node gave no result, so the CPU's stands in."
    if step.node.exit:
        return _origin(subject, step.node.inputs[step.node.outputs.index(name)])
    if step.placement == "gpu":
        return "GPU", ""
    return "This run", f"Computed on the {'CPU' if step.placement == 'cpu' else 'host'}, not on the GPU."


def _statistics(values: Array, sample: Array) -> Json:
    exact = widened(values) if sample.size < values.size else np.zeros(0)  # else there is nothing special to count
    special = {"NaN": np.isnan(exact), "+Inf": exact == np.inf, "-Inf": exact == -np.inf}
    counts = {kind: int(np.count_nonzero(marked)) for kind, marked in special.items()}
    return {
        "special": counts | {"extreme": values.size - sample.size - sum(counts.values())},
        **{name: number(float(getattr(sample, name)())) if sample.size else None for name in ("min", "max", "mean")},
    }


def _cells(both: Sequence[Array], index: Index) -> list[str]:
    """Each tensor's element in its shortest exact spelling, and their difference."""
    elements = [values[index] for values in both]
    cells = [_spelled(element) for element in elements]
    if len(both) == 2:
        is_whole = all(values.dtype.kind in "biu" for values in both)
        got, expected = map(int if is_whole else float, elements)
        gap = got - expected
        cells.append("0" if cells[0] == cells[1] else f"{gap:+}" if is_whole else _spelled(gap, "+.3g"))
    return cells


def _spelled(element: Value, style: str = "") -> str:
    if isinstance(element, np.bool_):
        return str(element).lower()
    if not math.isfinite(element):
        return "NaN" if math.isnan(element) else "+Inf" if element > 0 else "-Inf"
    return format(element, style) if style else str(element)


def _texts(value: Value) -> list[str]:
    if isinstance(value, np.ndarray):
        elements = value.flat[:_MOST_TEXTS].tolist()
    else:
        elements = [f"{key}: {item}" for key, item in value.items()][:_MOST_TEXTS] if isinstance(value, dict) else []
    texts = (item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item) for item in elements)
    return [text[:_LONGEST_TEXT] for text in texts]


def _packed(values: Array) -> Json:
    """The elements, exactly, in a type that JavaScript has an array for."""
    is_native = values.dtype.kind in "biu" or values.dtype == np.float64
    array = np.ascontiguousarray(values if is_native else values.astype(np.float32))
    return {"dtype": array.dtype.name, "data": base64.b64encode(array.tobytes()).decode()}
