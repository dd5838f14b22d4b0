"""Answers the front end's questions. A notebook asks as the user clicks, and a report asks in advance.

A question is a list:
    ["node", position]
    ["tensor", name, basis, item]
    ["plane", name, basis, item, row axis, column axis, index, window]
    ["sample"], for the overview of the sample that it is asked of
    ["repro", position, shrink, anonymize]
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuonnx.errors import Error
from gpuonnx.fixes.repro.folder import unused_folder
from gpuonnx.fixes.repro.write import write_reproducer
from gpuonnx.viz.views.node_details import node_details
from gpuonnx.viz.views.overview import Json, overview
from gpuonnx.viz.views.tensor_details import TensorDetails
from gpuonnx.viz.views.view_model import ViewModel

Question = Sequence[Any]
Answered = tuple[Question, Json]


class QueryHandler:
    def __init__(self, subject: ViewModel) -> None:
        self.subject = subject
        self._latest: tuple[Question, TensorDetails] | None = None  # one only: it holds arrays of the tensor's size

    def answer(self, question: Question) -> Json:
        kind, *arguments = question
        try:
            with np.errstate(all="ignore"):
                if kind == "node":
                    return node_details(self.subject, *arguments)
                if kind == "sample":
                    return overview(self.subject)
                if kind == "repro":
                    return self._repro(*arguments)
                details = self._details(arguments[:3])
                return details.summary() if kind == "tensor" else details.plane(*arguments[3:])
        except Error as error:
            return {"problem": str(error)}

    def with_follow_ups(self, question: Question) -> Iterator[Answered]:
        """The answer, and those that will be asked for next: a node's first tensor, and a tensor's worst slice."""
        answer = self.answer(question)
        yield question, answer
        if question[0] == "node" and answer.get("opening") is not None:
            yield from self.with_follow_ups(tensor_question(answer["opening"]))
        elif question[0] == "tensor" and "notable" in answer:
            yield from self.with_follow_ups(_plane_question(question, answer["axes"], answer["notable"][0]["index"]))

    def close_ups(self, question: Question, summary: Json) -> Iterator[Answered]:
        """Full-resolution windows around the worst elements, if the slices are too large to show in full."""
        axes, window_size, sizes = summary["axes"], summary["window"], _slice_sizes(summary)
        for index in (element["index"] for element in summary["notable"] if max(sizes) > window_size):
            centre = [0 if axis is None else index[axis] for axis in axes]
            window = [
                max(0, min(at - window_size // 2, size - window_size)) for at, size in zip(centre, sizes, strict=True)
            ]
            yield from self.with_follow_ups(_plane_question(question, axes, index, window))

    def tiles(self, question: Question, summary: Json, limit: int) -> Iterator[Answered]:
        """Full-resolution windows that cover the worst slice, if that takes from 2 to `limit` of them."""
        window_size, index = summary["window"], summary["notable"][0]["index"]
        starts = [
            [max(0, min(at, size - window_size)) for at in range(0, size, window_size)]
            for size in _slice_sizes(summary)
        ]
        for window in itertools.product(*starts) if 1 < len(starts[0]) * len(starts[1]) <= limit else ():
            yield from self.with_follow_ups(_plane_question(question, summary["axes"], index, list(window)))

    def other_planes(self, question: Question, summary: Json, limit: int) -> Iterator[Answered]:
        """A tensor's slices, worst first."""
        view, axes = self._details(question[1:]).view, summary["axes"]
        with np.errstate(all="ignore"):
            slices = view.slices(axes[0], axes[1], limit) if view else []
        for index in slices:
            yield from self.with_follow_ups(_plane_question(question, axes, index))

    def other_axes(self, question: Question, summary: Json) -> Iterator[Answered]:
        """Every slice along every pair of axes."""
        shape = summary.get("shape", ())
        for axes in itertools.permutations([axis for axis, size in enumerate(shape) if size > 1], 2):
            for index in np.ndindex(*(1 if axis in axes else size for axis, size in enumerate(shape))):
                yield from self.with_follow_ups(_plane_question(question, axes, index))

    def _repro(self, position: int, shrink: bool, anonymize: bool) -> Json:
        """Writes a reproducer. The folder is chosen here, so that a page cannot write to any path."""
        record, judgement = self.subject.record, self.subject.judgements[position]
        written = write_reproducer(record, judgement, unused_folder("gpuonnx-repro"), shrink, anonymize)
        return {"reproduced": written.reproduced, "message": repr(written)}

    def _details(self, choice: Question) -> TensorDetails:
        if self._latest is None or self._latest[0] != list(choice):
            self._latest = list(choice), TensorDetails(self.subject, *choice)
        return self._latest[1]


def _slice_sizes(summary: Json) -> list[int]:
    return [1 if axis is None else summary["shape"][axis] for axis in summary["axes"]]


def tensor_question(name: str, basis: str = "own") -> Question:
    return ["tensor", name, basis, 0]


def _plane_question(tensor: Question, axes: Sequence[int | None], index: Sequence[int], window: Any = None) -> Question:
    return ["plane", *tensor[1:], *axes, [0 if axis in axes else at for axis, at in enumerate(index)], window]
