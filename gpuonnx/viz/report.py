"""The explorer as one HTML file that needs no network and no Python."""

import base64
import gzip
import hashlib
import html
import json
import os
import zlib
from collections.abc import Sequence
from itertools import chain
from string import Template

from gpuonnx.atomic import replacing
from gpuonnx.viz.bundle import STATIC, script, style
from gpuonnx.viz.views.overview import Json, overview
from gpuonnx.viz.views.queries import Answered, QueryHandler, Question, tensor_question
from gpuonnx.viz.views.view_model import ViewModel

_SLICE_BYTES = 2_800_000  # compressed; base64 adds a third
_MAX_SLICES = 256  # of one tensor
_MAX_TILES = 16  # of a wrong tensor's worst slice
_MAX_LAYERS = 10  # of two models, whose tensors are kept
_MAX_ANY_AXES = 20_000  # up to this many elements, the first tensor is stored sliced along every pair of axes


def write_report(subject: ViewModel, summary: str, path: str | os.PathLike[str]) -> None:
    page = _page(subject, summary)
    with replacing(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _page(subject: ViewModel, summary: str) -> str:
    samples = [subject.of_sample(at) for at in range(len(subject.samples))] or [subject]
    shaders: dict[str, int] = {}  # deduplicated: most nodes share a shader
    pool: dict[str, int] = {}  # deduplicated: most node details are the same in every sample
    runs = []
    for sample, budget in zip(samples, _budgets(samples), strict=True):
        answers = QueryHandler(sample)
        nodes = [(["node", at], answers.answer(["node", at])) for at in range(len(sample.judgements))]
        for _, node in nodes:
            node["shaders"] = [shaders.setdefault(source, len(shaders)) for source in node.get("shaders", ())]
        answered = [*nodes, *_tensor_answers(answers, budget)]
        places = [(question, pool.setdefault(json.dumps(answer), len(pool))) for question, answer in answered]
        runs.append(overview(sample) | {"answers": places})
    contents = {"runs": runs, "first": subject.sample, "pool": list(map(json.loads, pool)), "shaders": list(shaders)}
    return offline_page("explorer/report", subject.headline, summary, contents)


def _budgets(samples: Sequence[ViewModel]) -> list[float]:
    """Each sample's byte budget for slices. Samples with a culprit get more."""
    weights = [8 if sample.culprits else 1 for sample in samples]
    return [_SLICE_BYTES * weight / sum(weights) for weight in weights]


def offline_page(entry: str, title: str, summary: str, contents: Json) -> str:
    """`entry` names the script whose `start` shows the contents."""
    code = f"{script(entry)}\nentry.start();"
    return Template((STATIC / "report.html").read_text(encoding="utf-8")).substitute(
        title=html.escape(title),
        summary=html.escape(summary),
        style=style(),
        # In base64, no name from the model can close the element that holds it.
        contents=base64.b64encode(gzip.compress(json.dumps(contents).encode(), 6, mtime=0)).decode(),
        script=code,
        script_hash=base64.b64encode(hashlib.sha256(code.encode()).digest()).decode(),
    )


def _tensor_answers(answers: QueryHandler, budget: float) -> list[Answered]:
    """Every chosen tensor's summary, and as many slices as fit the budget, each tensor's worst first."""
    kept: dict[str, Answered] = {}

    def keep(answered: Answered) -> bool:
        nonlocal budget
        key, is_slice = json.dumps(answered[0]), answered[0][0] == "plane"
        if key not in kept and is_slice and budget > 0:
            budget -= len(zlib.compress(json.dumps(answered).encode(), 1))
        if budget > 0 or not is_slice:
            kept[key] = answered
        return budget > 0

    summaries = []
    for question in _tensor_questions(answers.subject):
        summary, *worst_slice = (
            answers.with_follow_ups(question) if budget > 0 else [(question, answers.answer(question))]
        )
        summaries += [summary] if worst_slice else []
        for answered in [summary, *worst_slice]:
            keep(answered)
    small = [(question, summary) for question, summary in summaries[:1] if summary["size"] <= _MAX_ANY_AXES]
    more = chain(
        *(answers.close_ups(question, summary) for question, summary in summaries),
        *(answers.tiles(question, summary, _MAX_TILES) for question, summary in summaries if summary["wrong"]),
        *(answers.other_planes(question, summary, _MAX_SLICES) for question, summary in summaries),
        *(answers.other_axes(question, summary) for question, summary in small),
    )
    for answered in more:
        if not keep(answered):
            break
    return list(kept.values())


def _tensor_questions(subject: ViewModel) -> list[Question]:
    """Most useful first: the culprits' outputs, their inputs, and the model's outputs."""
    positions = subject.culprits or [at for at in [subject.opening] if at is not None]
    if subject.layers:  # the harm is spread over many layers, culprits or not
        harmful = [at for at, judged in enumerate(subject.judgements) if judged.impact > 0]
        positions = [*positions, *sorted(harmful, key=lambda at: -subject.judgements[at].impact)[:_MAX_LAYERS]]
    nodes = [subject.judgements[at].step.node for at in positions]
    made = [*subject.first_tensors.values(), *subject.together, *(name for node in nodes for name in node.outputs)]
    names = dict.fromkeys([*made, *(name for node in nodes for name in node.reads), *subject.record.graph.outputs])
    questions = [tensor_question(name) for name in names if name and subject.record.has(name)]
    for name, mismatch in subject.mismatches.items():
        bases = ["total", "reference"] if mismatch.wrong is None else ["total"]
        questions += [tensor_question(name, basis) for basis in bases]
    questions += [tensor_question(name, "total") for name in (*subject.together, *(made if subject.layers else ()))]
    questions += [tensor_question(name, "replacement") for name in names if name in subject.replaced]
    return questions
