"""Converts the log of a decoding loop to and from its entry in the index."""

import math
from collections.abc import Collection

from gpuonnx.analysis.decoding.log import DecodeLog, StepLog, TokenChoice
from gpuonnx.results.file import schema
from gpuonnx.results.file.archive import Reader

_MEASURES = ("error", "cache_error", "step_error", "step_shift")


def decoding_entry(log: DecodeLog) -> schema.DecodingEntry:
    steps = [
        schema.DecodedStepEntry(
            [
                schema.TokenEntry(
                    each.token, each.reference_token, _measure(each.margin), each.text, each.reference_text
                )
                for each in step.choices
            ],
            **{name: _measure(getattr(step, name)) for name in _MEASURES},
            doubt=step.doubt,
        )
        for step in log.steps
    ]
    return schema.DecodingEntry(
        log.logits, steps, log.prompts, log.texts, log.cache_dtype, log.is_whole, log.stop_reason, log.is_random
    )


def read_decoding(reader: Reader, entry: schema.DecodingEntry, samples: Collection[object]) -> DecodeLog:
    """`samples` are the names of the file's samples."""
    if not all(name in range(len(entry.steps)) for name in samples):
        raise reader.damaged("its samples are not steps of its decoding")
    batches = {len(step.choices) for step in entry.steps if step.choices}
    if len(entry.prompts) != len(entry.texts) or len((batches | {len(entry.texts)}) - {0}) > 1:
        raise reader.damaged("the steps of its decoding differ in their batch")
    steps = [
        StepLog(
            [
                TokenChoice(each.token, each.reference_token, _number(each.margin), each.text, each.reference_text)
                for each in step.choices
            ],
            **{name: _number(getattr(step, name)) for name in _MEASURES},
            doubt=step.doubt,
        )
        for step in entry.steps
    ]
    return DecodeLog(
        entry.logits, steps, entry.prompts, entry.texts, entry.cache_dtype, entry.whole, entry.stop_reason, entry.random
    )


def _measure(value: float) -> schema.Measure:
    return None if math.isnan(value) else "inf" if math.isinf(value) else value


def _number(measure: schema.Measure) -> float:
    return float("nan" if measure is None else measure)
