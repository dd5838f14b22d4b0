"""The explorer as one HTML file that needs no network and no Python."""

import base64
import gzip
import hashlib
import html
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from string import Template

from gpuonnx.errors import InputError
from gpuonnx.widgets.answers import Answered, Answers, Question, tensor_question
from gpuonnx.widgets.bundle import STATIC, script, style
from gpuonnx.widgets.overview import overview
from gpuonnx.widgets.subject import Subject

# Of JSON, before compression. Floats hardly compress, so this is about what they add to the file.
_TENSOR_BYTES = 3_500_000
_MOST_SLICES = 256


def write_report(subject: Subject, summary: str, path: Path) -> None:
    try:
        path.write_text(_page(subject, summary), encoding="utf-8", newline="\n")
    except OSError as error:
        raise InputError(f"Cannot write the report {path}: {error.strerror}.") from error


def _page(subject: Subject, summary: str) -> str:
    answers = Answers(subject)
    nodes = [(["node", at], answers.answer(["node", at])) for at in range(len(subject.judgements))]
    shaders: dict[str, int] = {}  # most nodes share theirs with others
    for _, node in nodes:
        node["shaders"] = [shaders.setdefault(source, len(shaders)) for source in node["shaders"]]
    tensors = _within_budget(_tensor_answers(answers))
    contents = overview(subject) | {"answers": [*nodes, *tensors], "shaders": list(shaders), "node": subject.opening}
    code = f"{script('report')}\nmodules.report.start();"
    return Template((STATIC / "report.html").read_text(encoding="utf-8")).substitute(
        title=html.escape(subject.headline),
        summary=html.escape(summary),
        style=style(),
        # In base64, no name from the model can end the element that holds it.
        contents=base64.b64encode(gzip.compress(json.dumps(contents).encode(), 6, mtime=0)).decode(),
        script=code,
        script_hash=base64.b64encode(hashlib.sha256(code.encode()).digest()).decode(),
    )


def _tensor_answers(answers: Answers) -> Iterator[Answered]:
    """Most useful first: the worst slice of the culprits' outputs, then of their inputs, then the other slices."""
    subject = answers.subject
    positions = subject.culprits or [at for at in [subject.opening] if at is not None]
    nodes = [subject.judgements[at].step.node for at in positions]
    made = [name for node in nodes for name in node.outputs]
    names = dict.fromkeys([*made, *(name for node in nodes for name in node.reads), *subject.record.graph.outputs])
    questions = [tensor_question(name) for name in names if name and subject.record.has(name)]
    questions += [tensor_question(name, "total") for name in made if name in subject.mismatches]
    questions += [
        tensor_question(name, "reference") for name, found in subject.mismatches.items() if found.wrong is None
    ]
    summaries: list[tuple[Question, dict[str, object]]] = []
    for question in questions:
        answered = list(answers.with_sequel(question))
        summaries.append(answered[0])
        yield from answered
    for question, summary in summaries:
        if "problem" not in summary:
            yield from answers.other_planes(question, summary, _MOST_SLICES)


def _within_budget(answers: Iterable[Answered]) -> list[Answered]:
    kept: dict[str, Answered] = {}
    spent = 0
    for answered in answers:
        if (key := json.dumps(answered[0])) not in kept:
            spent += len(json.dumps(answered))
            if spent > _TENSOR_BYTES:
                break
            kept[key] = answered
    return list(kept.values())
