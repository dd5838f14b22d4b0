"""The references that the inspector can compare a tensor with, and their labels."""

from dataclasses import dataclass, replace

import numpy as np

from gpuonnx.analysis.numerics.metrics import furthest, is_numeric
from gpuonnx.errors import UnknownTensorError
from gpuonnx.graph.values import Array, Value
from gpuonnx.runtime.record import RunRecord
from gpuonnx.viz.views.view_model import ViewModel

_REPLACED = "You replaced this tensor, and both runs continue from the replacement."
_NO_RESULT = "The node gave no result{}, so the CPU's result is shown instead."


@dataclass(frozen=True, eq=False)
class Pairing:
    got: Value
    label: str
    note: str = ""
    title: str = ""  # in the menu; empty for a tensor that can only be shown alone
    expected: Value = None
    other: str = "CPU"
    wrong: Array | None = None
    worst: tuple[int, ...] | None = None


def pairings(subject: ViewModel, name: str) -> dict[str, Pairing]:
    """The tensor's pairings by basis. The one that decided a verdict comes first."""
    record, cpu_run = subject.record, subject.cpu_run
    if not record.has(name):
        missing = "captured" if name in record.uncaptured else "computed"
        raise UnknownTensorError(f"The tensor {name!r} was not {missing}.")
    if subject.layers is not None and cpu_run and cpu_run.has(name):
        return _of_two_models(subject, name, cpu_run.value(name))
    alone = Pairing(record.value(name), *_origin(subject, name))
    found = _evidence(subject, name, alone)
    if name in subject.replaced:
        found = {basis: replace(each, note=f"{_REPLACED} This is from before.") for basis, each in found.items()}
        return found | {
            "replacement": Pairing(alone.got, "Replaced", _REPLACED, "nothing: the replacement" * bool(found))
        }
    shown = replace(found["own"], wrong=None, worst=None) if found else alone
    if cpu_run and subject.is_two_runs and cpu_run.has(name):
        other, note = "Run a", shown.note
        if _has_failed(cpu_run, name):
            other, note = "Stand-in for run a", _NO_RESULT.format(" in either run" if note else " in run a")
        if name in cpu_run.tensors or name in subject.producers:  # not the weights that both share
            found["total"] = replace(shown, title="run a", expected=cpu_run.value(name), other=other, note=note)
    # The reference run copies the tensors that it cannot compute, and comparing those would prove nothing.
    elif cpu_run and cpu_run.tensors.get(name, alone.got) is not alone.got:
        found["total"] = replace(shown, title="CPU reference run", expected=cpu_run.tensors[name], other="CPU")
    first = next(iter(found.values()), alone)
    if found and not are_comparable(first.got, first.expected):
        found["reference"] = Pairing(first.expected, first.other, title=f"{first.other}'s result alone")
    return found or {"": alone}


def _of_two_models(subject: ViewModel, name: str, expected: Value) -> dict[str, Pairing]:
    """A layer's result on the reference's inputs, and in the candidate's own run."""
    title = "the reference, in each model's own run"
    total = Pairing(subject.record.value(name), "Candidate", "", title, expected, "Reference")
    evidence = subject.judgements[subject.producers[name]].evidence if name in subject.producers else {}
    if name not in evidence:
        return {"total": total}
    return {"own": replace(total, got=evidence[name], title="the reference, on the same inputs"), "total": total}


def _evidence(subject: ViewModel, name: str, alone: Pairing) -> dict[str, Pairing]:
    """The tensor as it was when a culprit wrote or read it."""
    if judged := subject.together.get(name):
        got, wrong = judged.together[name], judged.wrong_together.get(name)
        want = subject.record.with_values(judged.evidence).value(name)
        worst = furthest(got, want, wrong) if is_numeric(got) and are_comparable(got, want) and got.size else None
        labels = f"{alone.label}, as one model", f"{alone.label}, node by node"
        return {"own": Pairing(got, labels[0], "", "the run node by node", want, labels[1], wrong, worst)}
    if mismatch := subject.mismatches.get(name):
        worst = None if mismatch.wrong is None else mismatch.worst
        facts = {"expected": mismatch.expected, "wrong": mismatch.wrong, "worst": worst}
        return {"own": replace(alone, got=mismatch.got, title="CPU on the same inputs", **facts)}
    culprits = (subject.judgements[at] for at in subject.culprits if name in subject.replaced)
    if judged := next((judged for judged in culprits if name in judged.evidence), None):
        return {"own": replace(alone, got=judged.evidence[name], title="nothing: as the culprit saw it")}
    return {}


def are_comparable(got: Value, expected: Value) -> bool:
    if isinstance(got, np.ndarray) and isinstance(expected, np.ndarray):
        return got.shape == expected.shape and is_numeric(got) == is_numeric(expected)
    return type(got) is type(expected)


def _has_failed(record: RunRecord, name: str) -> bool:
    return any(step.failed for step in record.steps if name in step.node.outputs)


def _origin(subject: ViewModel, name: str) -> tuple[str, str]:
    """A label and a note on what computed the tensor. Only a tensor that the GPU computed is labelled GPU."""
    step = subject.judgements[subject.producers[name]].step if name in subject.producers else None
    if step and (step.failed or not step.reached):
        return "Stand-in", _NO_RESULT.format(" in run b" * subject.is_two_runs)
    if subject.is_two_runs:
        return "Run b", ""
    if step is None:
        return ("Input", "") if name in subject.record.feeds else ("Weight", "")
    if step.node.exit:
        return _origin(subject, step.node.inputs[step.node.outputs.index(name)])
    if step.placement == "gpu":
        return "GPU", ""
    return "This run", f"Computed on the {'CPU' if step.placement == 'cpu' else 'host'}, not on the GPU."
