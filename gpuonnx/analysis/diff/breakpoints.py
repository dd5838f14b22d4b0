"""The conditions on which the stepper stops."""

from dataclasses import dataclass

import numpy as np

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.numerics.metrics import is_numeric
from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value
from gpuonnx.runtime.record import RunRecord, require_visited
from gpuonnx.text import suggestion


@dataclass(frozen=True)
class Breakpoints:
    until: str | None = None
    op_type: str | None = None
    nonfinite: bool = False
    culprit: bool = False

    def check(self, record: RunRecord) -> None:
        """Reject a breakpoint that can never be hit, since the stepper would run to the end and be used up."""
        graph, until, op_type = record.graph, self.until, self.op_type
        if until is not None:
            if any(_is_named(step.node, until) for step in record.steps):
                raise InputError(f"{until!r} has already run. Start again with session.step().")
            graph.require_name(until)
            if any(self.is_past(step.node, graph) for step in record.steps):
                require_visited([record], [until])
        known = {node.op_type for node in graph.all_nodes()}
        if op_type is not None and op_type not in known:
            raise InputError(f"The model has no {op_type!r} node.{suggestion(op_type, known)}")

    def is_past(self, node: Node, graph: Graph) -> bool:
        """Whether `until` lies in a body of this node, whose own step comes after its bodies' steps."""
        is_outer = self.until in graph.nodes_by_name or self.until in graph.producers
        is_inside = str(self.until).startswith(f"{node.name}/") and not _is_named(node, str(self.until))
        return node.exit is not None and is_inside and not is_outer

    def hit(self, judgement: NodeVerdict, record: RunRecord) -> str | None:
        """Why to stop after this node, if at all."""
        step, node = judgement.step, judgement.step.node
        if self.culprit and judgement.verdict in CULPRITS:
            return "it is a culprit"
        if self.nonfinite and step.placement != "host":
            for name in node.outputs:
                if _has_nonfinite(record.tensors.get(name)):
                    return f"{name!r} holds NaN or Inf"
        if node.op_type == self.op_type:
            return f"its op type is {self.op_type}"
        if self.is_past(node, record.graph):
            return f"the run did not meet {self.until!r}"
        return "" if self.until is not None and _is_named(node, self.until) else None


def _is_named(node: Node, name: str) -> bool:
    return name == node.name or name in node.outputs


def _has_nonfinite(value: Value) -> bool:
    if isinstance(value, list):
        return any(map(_has_nonfinite, value))
    return is_numeric(value) and not np.isfinite(value).all()
