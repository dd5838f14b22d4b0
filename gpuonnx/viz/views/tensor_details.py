"""One tensor beside its reference, for the inspector."""

import base64
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gpuonnx.analysis.numerics.metrics import is_numeric, widened
from gpuonnx.errors import UnknownTensorError
from gpuonnx.graph.values import Array, Value, describe
from gpuonnx.viz.views.downsample import MAX_CELLS, Index, TensorView, Window, histograms, ordinary
from gpuonnx.viz.views.overview import Json, number
from gpuonnx.viz.views.pairings import are_comparable, pairings
from gpuonnx.viz.views.view_model import ViewModel

_MAX_NOTABLE = 6
_MAX_TEXTS = 100
_MAX_TEXT_LENGTH = 300


class TensorDetails:
    """`basis` names one of the tensor's pairings; the default is the first. `item` picks from a sequence."""

    def __init__(self, subject: ViewModel, name: str, basis: str, item: int) -> None:
        self._pairings = pairings(subject, name)
        self._basis = basis if basis in self._pairings else next(iter(self._pairings))
        self._pairing = pairing = self._pairings[self._basis]
        got, expected, self._note = pairing.got, pairing.expected, pairing.note
        self._items = len(got) if isinstance(got, list) else 0
        if self._items:
            got = got[item]
            expected = expected[item] if isinstance(expected, list) and item < len(expected) else None
        if expected is not None and not are_comparable(got, expected):
            source = "The CPU" if pairing.other == "CPU" else pairing.other
            self._note = f"{source} gives {describe(expected)}, so the two cannot be compared by element."
            expected = None
        self._got, self._expected = got, expected

    @cached_property
    def view(self) -> TensorView | None:
        """None for values that have no heatmap: text, maps and empty tensors."""
        if not is_numeric(self._got) or not self._got.size:
            return None
        return TensorView(self._got, self._expected, self._pairing.wrong, self._pairing.worst)

    def summary(self) -> Json:
        both = [self._got] if self._expected is None else [self._got, self._expected]
        facts = {
            "text": describe(self._got),
            "labels": [self._pairing.label, self._pairing.other][: len(both)],
            "note": self._note,
            "basis": self._basis,
            "bases": [[basis, pairing.title] for basis, pairing in self._pairings.items() if pairing.title],
            "items": self._items,
        }
        view = self.view
        if view is None:
            return facts | {"texts": [_texts(value) for value in both], "size": int(getattr(self._got, "size", 0))}
        samples, notable = [ordinary(values) for values in both], view.notable(_MAX_NOTABLE)
        low, high, counts = histograms(samples, is_integer=view.got.dtype.kind in "biu")
        return facts | {
            "shape": view.got.shape,
            "size": view.got.size,
            "axes": view.opening_axes(),
            "window": MAX_CELLS,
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
        # The reference sets the colours, so that one outlier does not wash out the rest.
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


def _statistics(values: Array, sample: Array) -> Json:
    exact = widened(values) if sample.size < values.size else np.zeros(0)  # else there is nothing special to count
    special = {"NaN": np.isnan(exact), "+Inf": exact == np.inf, "-Inf": exact == -np.inf}
    counts = {kind: int(np.count_nonzero(marked)) for kind, marked in special.items()}
    return {
        "special": counts | {"extreme": values.size - sample.size - sum(counts.values())},
        **{name: number(float(getattr(sample, name)())) if sample.size else None for name in ("min", "max", "mean")},
    }


def _cells(both: Sequence[Array], index: Index) -> list[str]:
    """Each tensor's element as its shortest exact text, and their difference."""
    elements = [values[index] for values in both]
    cells = [_formatted(element) for element in elements]
    if len(both) == 2:
        is_integer = all(values.dtype.kind in "biu" for values in both)
        got, expected = map(int if is_integer else float, elements)
        gap = got - expected
        cells.append("0" if cells[0] == cells[1] else f"{gap:+}" if is_integer else _formatted(gap, "+.3g"))
    return cells


def _formatted(element: Value, style: str = "") -> str:
    if isinstance(element, np.bool_):
        return str(element).lower()
    if not math.isfinite(element):
        return "NaN" if math.isnan(element) else "+Inf" if element > 0 else "-Inf"
    return format(element, style) if style else str(element)


def _texts(value: Value) -> list[str]:
    if isinstance(value, np.ndarray):
        elements = value.flat[:_MAX_TEXTS].tolist()
    else:
        elements = [f"{key}: {item}" for key, item in value.items()][:_MAX_TEXTS] if isinstance(value, dict) else []
    texts = (item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item) for item in elements)
    return [text[:_MAX_TEXT_LENGTH] for text in texts]


def _packed(values: Array) -> Json:
    """The elements, exactly, in a type that JavaScript has an array for."""
    is_native = values.dtype.kind in "biu" or values.dtype == np.float64
    array = np.ascontiguousarray(values if is_native else values.astype(np.float32))
    return {"dtype": array.dtype.name, "data": base64.b64encode(array.tobytes()).decode()}
