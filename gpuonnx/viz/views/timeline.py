"""The tokens of a decoding loop, for the timeline above the explorer."""

from collections.abc import Sequence
from typing import Any

from gpuonnx.analysis.decoding.divergence import Culprits
from gpuonnx.analysis.decoding.log import DecodeLog
from gpuonnx.analysis.diff.verdict import ranked
from gpuonnx.text import printable
from gpuonnx.viz.views.overview import number


def timeline(log: DecodeLog, culprits: Culprits, summary: Sequence[str]) -> dict[str, Any]:
    """A step's `sample` is its position among those that were a diff."""
    positions = {step: at for at, step in enumerate(culprits)}
    steps = []
    for at, step in enumerate(log.steps):
        worst = next((group[0] for group in ranked(culprits.get(at, ()))), None)
        tokens = [
            {
                "text": _label(choice.text, choice.token),
                "cpu": None
                if choice.token == choice.reference_token
                else _label(choice.reference_text, choice.reference_token),
                "margin": number(choice.margin, 4),
            }
            for choice in step.choices
        ]
        culprit = worst and {"verdict": worst.verdict, "node": worst.step.node.name, "count": len(culprits[at])}
        steps.append(
            {"sample": positions.get(at), "error": number(step.error, 4), "tokens": tokens, "culprit": culprit}
            | {"doubt": printable(step.doubt)}
        )
    return {"summary": list(map(printable, summary)), "prompts": list(map(_visible, log.prompts)), "steps": steps}


def _label(text: str, token: int) -> str:
    return _visible(text if text.strip(" ") else "␣" * len(text)) or str(token)


def _visible(text: str) -> str:
    return printable(text.replace("\n", "↵"))
