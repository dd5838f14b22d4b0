"""The public description of one culprit."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.errors import Cause, InputError
from gpuonnx.fixes.repro.write import Reproducer, write_reproducer
from gpuonnx.graph.node import Origin
from gpuonnx.results.summary import origin_line
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import printable


class _Evidence:
    """The run that a finding came from. It is dropped when the finding is pickled or deep-copied."""

    def __init__(self, record: RunRecord, judgement: NodeVerdict) -> None:
        self.record, self.judgement = record, judgement

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@dataclass(frozen=True, repr=False)
class Finding:
    """A node at fault, or a group of nodes, and what is wrong with it."""

    nodes: list[str]
    """The model's own node names: one, or several that fail only together."""
    op_type: str
    """The op type of `node`."""
    verdict: str
    """One of "mismatch", "overflow", "unstable" and "error"."""
    message: str
    """What is wrong, and the evidence."""
    cpu_rejects: bool = False
    """Whether the CPU cannot run the node either, so that the provider is not to blame."""
    sample: int | str | None = None
    """The name of the sample that showed it, in a diff that was given samples."""

    node: str = field(kw_only=True)
    """The node's name. Of several, the one that the provider's error names, or else the last."""
    cause: Cause = field(kw_only=True)
    """What kind of fault it is: a string enum, such as "values", "fusion" or "crash"."""
    impact: float = field(default=math.nan, compare=False, kw_only=True)
    """The outputs' error from this culprit alone: 0 if it changes none, infinite if one is lost, NaN if unmeasured."""
    module: str | None = field(default=None, kw_only=True)
    """The node's PyTorch module, as "blocks.1.attn", or "" for the model itself. None unless the model says."""
    source: str | None = field(default=None, kw_only=True)
    """The line that made the node, as "model.py:42: scores.softmax(-1)". None unless the model says."""

    _evidence: _Evidence | None = field(default=None, compare=False, kw_only=True)

    def repro(self, folder: str | os.PathLike[str], *, shrink: bool = False, anonymize: bool = False) -> Reproducer:
        """Write the smallest model that shows this fault, with its test data, a script and a bug report, and run it.

        Args:
            folder: Is created if need be. Only an earlier reproducer's unedited files are ever replaced.
            shrink: Cut axes down while the CPU accepts the model and the same fault stays, in at most 100 runs. A
                mismatch of at least four times its bound stays that large.
            anonymize: Rename nodes and tensors, swap weights and inputs for random ones if the fault survives that,
                and leave the finding out of the report. Not for a node with a subgraph.
        """
        if self._evidence is None:
            raise InputError("This finding is a copy, without the run's tensors. Take it from `diff.culprits`.")
        return write_reproducer(self._evidence.record, self._evidence.judgement, folder, shrink, anonymize)

    def __repr__(self) -> str:
        where = "" if self.sample is None else f" in sample {self.sample!r}"
        return printable(f"{self.verdict}{where}: {self.message}{origin_line(Origin(self.module, self.source))}")


def findings(judgements: Iterable[NodeVerdict], record: RunRecord) -> list[Finding]:
    return [
        Finding(
            list(done.group) or [done.step.node.name],
            done.step.node.op_type,
            done.verdict,
            done.message,
            done.cpu_rejects,
            node=done.step.node.name,
            cause=done.cause,
            impact=done.impact,
            module=done.step.node.origin.module,
            source=done.step.node.origin.source,
            _evidence=_Evidence(record, done),
        )
        for done in judgements
        if done.verdict in CULPRITS and done.cause
    ]
