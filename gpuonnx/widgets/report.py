"""The explorer as one HTML file that needs no network and no Python."""

import base64
import gzip
import hashlib
import html
import json
import zlib
from itertools import chain
from pathlib import Path
from string import Template

from gpuonnx.atomic import replacing
from gpuonnx.widgets.answers import Answered, Answers, Question, tensor_question
from gpuonnx.widgets.bundle import STATIC, script, style
from gpuonnx.widgets.overview import Json, overview
from gpuonnx.widgets.subject import Subject

_SLICE_BYTES = 2_800_000  # compressed; base64 adds a third
_MOST_SLICES = 256  # of one tensor
_MOST_TURNED = 20_000  # up to this many elements, the first tensor can be cut along any axes


def write_report(subject: Subject, summary: str, path: Path) -> None:
    page = _page(subject, summary)
    with replacing(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _page(subject: Subject, summary: str) -> str:
    answers = Answers(subject)
    nodes = [(["node", at], answers.answer(["node", at])) for at in range(len(subject.judgements))]
    shaders: dict[str, int] = {}  # most nodes share theirs with others
    for _, node in nodes:
        node["shaders"] = [shaders.setdefault(source, len(shaders)) for source in node.get("shaders", ())]
    tensors = _tensor_answers(answers)
    contents = overview(subject) | {"answers": [*nodes, *tensors], "shaders": list(shaders), "node": subject.opening}
    return offline_page("report", subject.headline, summary, contents)


def offline_page(entry: str, title: str, summary: str, contents: Json) -> str:
    """`entry` names the script whose `start` shows the contents."""
    code = f"{script(entry)}\nmodules.{entry}.start();"
    return Template((STATIC / "report.html").read_text(encoding="utf-8")).substitute(
        title=html.escape(title),
        summary=html.escape(summary),
        style=style(),
        # In base64, no name from the model can end the element that holds it.
        contents=base64.b64encode(gzip.compress(json.dumps(contents).encode(), 6, mtime=0)).decode(),
        script=code,
        script_hash=base64.b64encode(hashlib.sha256(code.encode()).digest()).decode(),
    )


def _tensor_answers(answers: Answers) -> list[Answered]:
    """Every chosen tensor's summary, and slices while there is room: the worst of each, then the others."""
    kept: dict[str, Answered] = {}
    room = _SLICE_BYTES

    def keep(answered: Answered) -> bool:
        nonlocal room
        key, is_slice = json.dumps(answered[0]), answered[0][0] == "plane"
        if key not in kept and is_slice and room > 0:
            room -= len(zlib.compress(json.dumps(answered).encode(), 1))
        if room > 0 or not is_slice:
            kept[key] = answered
        return room > 0

    summaries = []
    for question in _tensor_questions(answers.subject):
        summary, *worst_slice = answers.with_sequel(question) if room > 0 else [(question, answers.answer(question))]
        summaries += [summary] if worst_slice else []
        for answered in [summary, *worst_slice]:
            keep(answered)
    small = [(question, summary) for question, summary in summaries[:1] if summary["size"] <= _MOST_TURNED]
    more = chain(
        *(answers.other_planes(question, summary, _MOST_SLICES) for question, summary in summaries),
        *(answers.other_axes(question, summary) for question, summary in small),
    )
    for answered in more:
        if not keep(answered):
            break
    return list(kept.values())


def _tensor_questions(subject: Subject) -> list[Question]:
    """Most useful first: the culprits' outputs, their inputs, and the model's outputs."""
    positions = subject.culprits or [at for at in [subject.opening] if at is not None]
    nodes = [subject.judgements[at].step.node for at in positions]
    made = [*subject.together, *(name for node in nodes for name in node.outputs)]
    names = dict.fromkeys([*made, *(name for node in nodes for name in node.reads), *subject.record.graph.outputs])
    questions = [tensor_question(name) for name in names if name and subject.record.has(name)]
    for name, mismatch in subject.mismatches.items():
        bases = ["total", "reference"] if mismatch.wrong is None else ["total"]
        questions += [tensor_question(name, basis) for basis in bases]
    return questions
