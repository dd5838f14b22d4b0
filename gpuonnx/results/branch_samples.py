"""More generated samples, for the branches of If nodes that those so far have not run."""

from collections.abc import Callable, Mapping

import numpy as np

from gpuonnx.analysis.diff.branches import Branch, branch_input, unvisited
from gpuonnx.graph.values import Array, Value
from gpuonnx.results.diff import Diff
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord

_MAX_SAMPLES = 8

Diffs = dict[int | str, Diff]


def add_branch_samples(
    diffs: Diffs, reference: Reference, diff_of: Callable[[str, Mapping[str, Value], RunRecord], Diff]
) -> None:
    """`diff_of` judges a sample, given its name, its feeds, and the run whose feeds they are a variant of."""
    tried: set[Branch] = set()
    for _ in range(_MAX_SAMPLES):
        if not (found := _next_variant(diffs, reference, tried)):
            return
        branch, parent, (name, value) = found
        record = diffs[parent]._record
        sample = f"{parent}, {_described(name, value, record.value(name))}"
        diff = diff_of(sample, record.feeds | {name: value}, record)
        if _faults_of_model(diff, value.size > 1) <= _faults_of_model(diffs[parent], value.size > 1):
            diffs[sample] = diff
        else:  # that is the fault of the inputs that were made up here
            for each in diffs.values():
                each._record.notes.append(
                    f"Inputs were generated for {branch}, but do not suit the model. Give real ones."
                )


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
    """Made-up data can also leave the range that the model is meant for, where a switch cannot."""
    verdicts = ("overflow", "unstable") if with_ranges else ()
    return {finding.node for finding in diff.culprits if finding.cpu_rejects or finding.verdict in verdicts}


def _described(name: str, value: Array, old: Array) -> str:
    if len(np.unique(value)) == 1:
        return f"{name}={value.flat[0]}"
    at = np.abs(old).argmax()
    return f"{name} times {float(value.flat[at]) / float(old.flat[at]):.3g}"
