"""A patch or a replacement cuts the graph, so fusions across it are checked in a second run that has neither."""

from collections.abc import Sequence

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import listing


def adopt_group_findings(
    judgements: Sequence[NodeVerdict], record: RunRecord, unaltered: Sequence[NodeVerdict], unaltered_record: RunRecord
) -> None:
    """Give this run the other's findings on groups, each with the tensors that show it."""
    by_name, others = {done.step.node.name: done for done in judgements}, []
    nodes = {step.node.name: step.node for step in unaltered_record.steps}
    for found in (done for done in unaltered if done.verdict in CULPRITS):
        done = by_name.get(found.step.node.name)
        if done and found.group and done.verdict not in CULPRITS:
            used = (name for member in found.group for name in nodes[member].reads + nodes[member].outputs)
            names = [name for name in (*unaltered_record.feeds, *used) if name and unaltered_record.has(name)]
            vars(done).update(vars(found), step=done.step, evidence={n: unaltered_record.value(n) for n in names})
            done.message += "\nThis was found in a second run, in which nothing was patched or replaced."
        elif not (done and done.verdict in CULPRITS):
            others.append(found.step.node.name)
    note = "The whole model and its fusions were checked in a second run, in which nothing was patched or replaced."
    record.notes.append(f"{note} That run also has a culprit at {listing(others)}." if others else note)
