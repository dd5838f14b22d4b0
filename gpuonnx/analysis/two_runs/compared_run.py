"""One of two runs that are compared. It may hold only a few of its tensors."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.output_error import distance_text, measure
from gpuonnx.analysis.outputs.instability import InstabilityFinder, unstable_message
from gpuonnx.analysis.two_runs.tensor_check import Subgraph, TensorCheck, check_tensor
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, is_float, is_half
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.text import count, listing


@dataclass(eq=False)
class ComparedRun:
    """One of two runs. A dump borrows its graph, its steps and any inputs that it lacks from the other."""

    name: str
    source: str  # where it came from, in words
    record: RunRecord
    judgements: Mapping[str, NodeVerdict] | None = None  # a Diff's, by node
    replaced: frozenset[str] = frozenset()
    is_dump: bool = False
    assumed: frozenset[str] = frozenset()  # the borrowed inputs
    _checks: dict[object, TensorCheck] = field(default_factory=dict)
    _finder: InstabilityFinder | None = None  # with its float64 run, once that is needed

    def holds(self, name: str) -> bool:
        return name in self.record.tensors and name not in self.assumed

    @cached_property
    def producers(self) -> dict[str, int]:
        return {name: at for at, step in enumerate(self.record.steps) for name in step.node.outputs if name}

    def step_of(self, name: str) -> NodeRecord | None:
        return self.record.steps[self.producers[name]] if name in self.producers else None

    def subgraph(self, name: str, known: Container[str]) -> Subgraph:
        """The steps from the `known` tensors to this one."""
        steps, start = self.record.steps, self.producers[name]
        is_suspect: dict[int, bool] = {}
        sources: dict[str, None] = {}
        pending = [(start, True)]
        while pending:
            at, carries_data = pending.pop()
            step = steps[at]
            carries_data &= step.placement != "host" or step.node.exit is not None
            if at in is_suspect and (is_suspect[at] or not carries_data):
                continue
            is_suspect[at] = carries_data
            for read in filter(None, step.node.reads):
                if read in known or read not in self.producers:
                    sources[read] = None
                else:
                    pending.append((self.producers[read], carries_data))
        order = sorted(is_suspect)
        suspects = [steps[at].node for at in order if is_suspect[at] and not steps[at].node.exit]
        return Subgraph([steps[at] for at in order], list(sources), suspects or [steps[start].node])

    def check(self, name: str, reference: Reference, tolerance: Tolerance) -> TensorCheck:
        """Check a node's output that the run holds against the CPU. The node's other outputs may count too."""
        subgraph = self.subgraph(name, self.record.tensors)
        step = subgraph.steps[-1]
        is_alone = list(subgraph.suspects) == [step.node] and all(map(self.record.has, step.node.outputs))
        key = step.node if is_alone else name
        if key not in self._checks:
            have_passed = all(self.has_verdict(node, ("ok", "inherited")) for node in subgraph.suspects[:-1])
            found = self._recorded(step) if have_passed else None
            if found is None or (tolerance and found.state != "overflow"):
                computed = check_tensor(self.record, subgraph, name, is_alone, reference, tolerance)
                found = found if found and computed.state == "unknown" else computed
            if found.state == "wrong" and (overflowed := self._overflowed(subgraph, name)):
                found = TensorCheck("unknown", f"{overflowed!r} has overflowed, and the run may have kept a wider copy")
            self._checks[key] = replace(found, nodes=found.nodes or subgraph.suspects, sources=subgraph.sources)
        return self._checks[key]

    def instability(self, output: str, reference: Reference, tolerance: Tolerance) -> tuple[str, list[str], str] | None:
        """If the output is far from a float64 run: the tensor at which rounding grew, the suspects, and a message."""
        self._finder = finder = self._finder or InstabilityFinder(self.record, reference, tolerance, self.replaced)
        got = self.record.value(output)
        if not finder.is_far(output, got):
            return None
        found, row = finder.find(output), measure(output, got, finder.truth.value(output))
        suspects = [node.name for node in self.subgraph(found.tensor, self.record.tensors).suspects]
        if len(suspects) == 1:
            return found.tensor, suspects, unstable_message(found, row, self.record, finder.truth)
        where = f"Rounding grows among {count(len(suspects), 'node')}, {listing(suspects)}"
        return found.tensor, suspects, f"{where}, and so the output {output!r} {distance_text(row, 'a float64 run')}."

    def _overflowed(self, subgraph: Subgraph, name: str) -> str | None:
        """Another program may write a tensor in float16, and itself go on from the float32 that it came from."""
        result: Value = self.record.value(name) if self.is_dump else None
        if not (is_float(result) and np.isfinite(result).all()):
            return None
        values = ((source, self.record.value(source)) for source in subgraph.sources if source in self.producers)
        return next((source for source, value in values if is_half(value) and (value == np.inf).any()), None)

    def has_verdict(self, node: Node, verdicts: Container[str]) -> bool:
        done = (self.judgements or {}).get(node.name)
        return done is not None and done.verdict in verdicts

    def _recorded(self, step: NodeRecord) -> TensorCheck | None:
        """A Diff's own verdict comes first: it had the user's reference functions, and every tensor."""
        if step.failed:
            return TensorCheck("right")  # the CPU's stand-in
        done = (self.judgements or {}).get(step.node.name)
        if done is None or done.verdict == "unchecked":
            return None
        if done.verdict == "overflow" or done.mismatches:
            state: Literal["wrong", "overflow"] = "overflow" if done.verdict == "overflow" else "wrong"
            return TensorCheck(state, done.message, [step.node], (), done.own_error, done.bound_ratio, done.mismatches)
        if done.verdict == "error" and not done.group:
            return None
        return TensorCheck("right", nodes=[step.node], error=done.own_error, bound_ratio=done.bound_ratio)
