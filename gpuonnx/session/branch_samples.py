"""Generates more samples, for the If branches that no sample has run yet."""

from collections.abc import Callable

import numpy as np

from gpuonnx.analysis.diff.branches import Branch, branch_input, unvisited
from gpuonnx.graph.inputs.decoder import DecoderInputs
from gpuonnx.graph.values import Array
from gpuonnx.results.diff import Diff
from gpuonnx.results.stepper import Stepper
from gpuonnx.runtime.provider.abilities import Feeds
from gpuonnx.runtime.provider.reference import Reference

_MAX_SAMPLES = 8

Diffs = dict[int | str, Diff]


def add_branch_samples(diffs: Diffs, reference: Reference, start: Callable[[Feeds, int | None, str], Stepper]) -> None:
    """`start` starts a diff, given its feeds, their seed and a label."""
    tried: set[Branch] = set()
    for _ in range(_MAX_SAMPLES):
        if not (found := _next_variant(diffs, reference, tried)):
            return
        branch, parent, (name, value) = found
        record = diffs[parent]._record
        sample = f"{parent}, {_described(name, value, record.value(name))}"
        feeds = DecoderInputs(record.graph).with_value(record.feeds, name, value)
        diff = start(feeds, record.seed, f"sample {sample!r}")._finished()
        if _faults_of_model(diff, value.size > 1) <= _faults_of_model(diffs[parent], value.size > 1):
            diffs[sample] = diff
        else:  # the new faults come from the generated inputs
            note = f"Inputs were generated for {branch}, but do not suit the model. Give real ones."
            for each in diffs.values():
                each._record.notes.append(note)


def _next_variant(
    diffs: Diffs, reference: Reference, tried: set[Branch]
) -> tuple[Branch, int | str, tuple[str, Array]] | None:
    """A branch that is new to `tried`, the sample to start from, and the input to change."""
    for branch in unvisited(diff._record for diff in diffs.values()):
        if branch not in tried:
            tried.add(branch)
            for parent, diff in diffs.items():
                with np.errstate(all="ignore"):
                    if change := branch_input(diff._record, branch, reference):
                        return branch, parent, change
    return None


def _faults_of_model(diff: Diff, with_ranges: bool) -> set[str]:
    """Culprits that are not the provider's fault. Generated data can leave the model's range, but a flag cannot."""
    verdicts = ("overflow", "unstable") if with_ranges else ()
    return {finding.node for finding in diff.culprits if finding.cpu_rejects or finding.verdict in verdicts}


def _described(name: str, value: Array, old: Array) -> str:
    if len(np.unique(value)) == 1:
        return f"{name}={value.flat[0]}"
    at = np.abs(old).argmax()
    return f"{name} times {float(value.flat[at]) / float(old.flat[at]):.3g}"
