"""Migrates the index of format 1, which holds failures and their causes only as text."""

from gpuonnx.errors import Cause
from gpuonnx.results.file import schema

_UNLOADABLE = "it cannot be loaded: "
# How the texts of format 1 begin.
_OPENINGS = {
    "it hung": Cause.HANG,
    "onnxruntime's process crashed": Cause.CRASH,
    "the device was lost": Cause.DEVICE_LOST,
    "the device cannot allocate": Cause.OUT_OF_MEMORY,
    "the CPU reference ran out of memory": Cause.HOST_MEMORY,
    "the kernel's reference function": Cause.BROKEN_REFERENCE,
}


def migrate(index: schema.IndexEntry) -> None:
    for sample in index.samples:
        for step in sample.run.steps:
            step.provider_failure = _failure(step.failure, Cause.PROVIDER_ERROR)
            rejection = _failure(step.cpu_rejection, Cause.LIMIT if step.beyond_limit else Cause.INVALID_MODEL)
            step.cpu_failure = rejection or _failure(step.cpu_lack, Cause.UNSUPPORTED)
        for step, judgement in zip(sample.run.steps, sample.check.judgements if sample.check else (), strict=False):
            if judgement.verdict == "error":
                detail = judgement.message.partition("fails: ")[2].partition("\n")[0]
                judgement.failure = _failure(detail, Cause.PROVIDER_ERROR) if judgement.group else step.provider_failure
            judgement.cause = _cause(step, judgement)


def _failure(text: str, otherwise: Cause) -> schema.FailureEntry | None:
    detail = text.removeprefix(_UNLOADABLE)
    cause = next((cause for opening, cause in _OPENINGS.items() if detail.startswith(opening)), otherwise)
    return schema.FailureEntry(cause, detail, while_loading=detail != text) if text else None


def _cause(step: schema.StepEntry, judgement: schema.VerdictEntry) -> Cause | None:
    if judgement.cpu_rejects:
        return step.cpu_failure.cause if step.cpu_failure else Cause.INVALID_MODEL
    if judgement.failure and not (judgement.group and judgement.failure.cause == Cause.PROVIDER_ERROR):
        return judgement.failure.cause
    if judgement.group:
        return Cause.FUSION
    if judgement.verdict == "mismatch":
        is_misshapen = any(_type_of(wrong.got) != _type_of(wrong.expected) for wrong in judgement.mismatches)
        return Cause.SANITIZER if step.faults else Cause.SHAPE if is_misshapen else Cause.VALUES
    return {"overflow": Cause.OVERFLOW, "error": Cause.PROVIDER_ERROR}.get(judgement.verdict)


def _type_of(value: schema.Value) -> object:
    return (value.dtype, value.shape) if isinstance(value, schema.TensorEntry) else type(value)
