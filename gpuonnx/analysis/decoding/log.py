"""What a decoding loop chose at each step, beside what the CPU would have, as plain data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gpuonnx.analysis.numerics.output_error import error_of
from gpuonnx.graph.values import Array


@dataclass(frozen=True, slots=True)
class TokenChoice:
    """One row of the batch at one step. The CPU has its own cache, and the provider's tokens so far."""

    token: int
    reference_token: int
    margin: float  # how far the CPU's logit for its own token is above that for the provider's
    text: str = ""
    reference_text: str = ""


@dataclass(frozen=True, slots=True)
class StepLog:
    choices: Sequence[TokenChoice] = ()  # empty if either run gave no logits
    error: float = math.nan  # of the logits that choose the tokens, against the CPU with its own cache
    cache_error: float = math.nan  # the same for what the step wrote to the cache, in the worst tensor
    # These two are against the CPU on the provider's cache, so only a step that was a diff has them.
    step_error: float = math.nan
    step_shift: float = math.nan  # the most that the difference of any two logits has changed
    doubt: str = ""  # what went wrong that no culprit explains, as a clause

    @property
    def differs(self) -> bool:
        return any(choice.token != choice.reference_token for choice in self.choices)


@dataclass
class DecodeLog:
    logits: str  # the name of that output
    steps: list[StepLog] = field(default_factory=list)
    prompts: list[str] = field(default_factory=list)  # for each row; empty without a tokenizer
    texts: list[str] = field(default_factory=list)  # the generated text of each row, likewise
    cache_dtype: str = ""  # empty for a model without a cache
    is_whole: bool = False  # whether the tokens and the cache are those of the kept session of the whole model
    stop_reason: str = ""  # why it ended early, as a clause
    is_random: bool = False  # whether the logits or the cache depend on a random node

    @property
    def first_doubt(self) -> int | None:
        return next((at for at, step in enumerate(self.steps) if step.doubt), None)


def compare_logits(got: Array | None, want: Array | None) -> StepLog:
    """Both are [batch, vocabulary]. The choice is greedy."""
    if got is None or want is None or got.shape != want.shape:
        return StepLog()
    choices = []
    for row, token, own in zip(want.astype(np.float64), got.argmax(1), want.argmax(1), strict=True):
        choices.append(TokenChoice(int(token), int(own), 0.0 if token == own else float(row[own]) - float(row[token])))
    return StepLog(choices, error_of(got, want))


def with_step_error(step: StepLog, got: Array | None, want: Array | None) -> StepLog:
    """Add the comparison with the logits that the CPU gives on the provider's cache."""
    if got is None or want is None or got.shape != want.shape:
        return step
    with np.errstate(all="ignore"):
        gaps = np.where(got == want, 0, got.astype(np.float64) - want.astype(np.float64))
        return replace(step, step_error=error_of(got, want), step_shift=float(np.ptp(gaps, axis=1).max()))
