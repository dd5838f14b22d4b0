"""Whether a tensor of a finished run follows from the tensors before it. The run may hold only a few of them."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from gpuonnx.analysis.compare import Mismatch, Tolerance, compare, in_providers_order
from gpuonnx.analysis.judge import Judgement
from gpuonnx.analysis.measures import distance, is_numeric, relative_error
from gpuonnx.analysis.reference import Reference
from gpuonnx.analysis.rounding_noise import excess, jittered_runs
from gpuonnx.analysis.wording import mismatch_message, number
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.roles import is_random
from gpuonnx.graph.values import Value, describe, is_float
from gpuonnx.runtime.record import Record, Step
from gpuonnx.text import count, listing, shape_text


@dataclass(frozen=True)
class Stretch:
    """The part of a run that leads from some known tensors to one more."""

    steps: Sequence[Step]  # in running order, the tensor's own last
    sources: Sequence[str]  # the tensors that it starts from
    suspects: Sequence[Node]  # those that compute on the data, and not only shapes and constants


@dataclass(frozen=True, eq=False)
class Standing:
    state: Literal["right", "wrong", "overflow", "random", "unknown"]
    text: str = ""  # what is wrong, or why it is not known
    nodes: Sequence[Node] = ()
    sources: Sequence[str] = ()
    error: float = float("nan")
    bound_ratio: float = float("nan")
    mismatches: Sequence[Mismatch] = ()


@dataclass(eq=False)
class Side:
    """One of two runs. A dump borrows its graph, its steps and any inputs that it lacks from the other."""

    name: str
    source: str  # where it came from, in words
    record: Record
    judgements: Mapping[str, Judgement] | None = None  # a Diff's, by node
    replaced: frozenset[str] = frozenset()
    is_dump: bool = False
    assumed: frozenset[str] = frozenset()  # the borrowed inputs
    _standings: dict[object, Standing] = field(default_factory=dict)

    def holds(self, name: str) -> bool:
        return name in self.record.tensors and name not in self.assumed

    @cached_property
    def producers(self) -> dict[str, int]:
        return {name: at for at, step in enumerate(self.record.steps) for name in step.node.outputs if name}

    def step_of(self, name: str) -> Step | None:
        return self.record.steps[self.producers[name]] if name in self.producers else None

    def stretch(self, name: str, known: Container[str]) -> Stretch:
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
        return Stretch([steps[at] for at in order], list(sources), suspects or [steps[start].node])

    def standing(self, name: str, reference: Reference, tolerance: Tolerance) -> Standing:
        """Of a tensor that the run holds and one of its nodes made. The node's other outputs may count too."""
        stretch = self.stretch(name, self.record.tensors)
        step = stretch.steps[-1]
        is_alone = list(stretch.suspects) == [step.node] and all(map(self.record.has, step.node.outputs))
        key = step.node if is_alone else name
        if key not in self._standings:
            found = self._recorded(step) if all(map(self._has_passed, stretch.suspects[:-1])) else None
            if found is None or (tolerance and found.state != "overflow"):
                computed = _computed(self.record, stretch, name, is_alone, reference, tolerance)
                found = found if found and computed.state == "unknown" else computed
            self._standings[key] = replace(found, nodes=found.nodes or stretch.suspects, sources=stretch.sources)
        return self._standings[key]

    def _has_passed(self, node: Node) -> bool:
        done = (self.judgements or {}).get(node.name)
        return done is not None and done.verdict in ("ok", "inherited")

    def _recorded(self, step: Step) -> Standing | None:
        """A Diff's own verdict was reached with the user's reference functions, and on every tensor."""
        if step.failed:
            return Standing("right")  # the CPU's stand-in
        done = (self.judgements or {}).get(step.node.name)
        if done is None or done.verdict == "unchecked":
            return None
        if done.verdict == "overflow" or done.mismatches:
            state: Literal["wrong", "overflow"] = "overflow" if done.verdict == "overflow" else "wrong"
            return Standing(state, done.message, [step.node], (), done.own_error, done.bound_ratio, done.mismatches)
        if done.verdict == "error" and not done.group:
            return None
        return Standing("right", nodes=[step.node], error=done.own_error, bound_ratio=done.bound_ratio)


def _computed(
    record: Record, stretch: Stretch, name: str, is_alone: bool, reference: Reference, tolerance: Tolerance
) -> Standing:
    """Runs the stretch on the CPU, from the run's own tensors."""
    if lacking := [source for source in stretch.sources if not record.has(source)]:
        return Standing("unknown", f"the run lacks the tensor {lacking[0]!r}")
    held = {source: record.tensors[source] for source in stretch.sources if source in record.tensors}
    cpu = Record(record.graph, "cpu", reference.device, steps=list(stretch.steps), tensors=held)
    for step in stretch.steps:
        node = step.node
        inputs = [cpu.value(read) for read in node.reads]
        if is_random(node, inputs):
            return Standing("random" if is_alone else "unknown", f"the node {node.name!r} is random")
        try:
            results = reference.execute(node, inputs)
        except (InvalidNode, Unsupported) as error:
            return Standing("unknown", f"the CPU cannot compute the node {node.name!r}: {error}")
        # Where the run holds one output of a node and not another, later nodes read the run's own.
        cpu.tensors.update({made: value for made, value in zip(node.outputs, results, strict=True) if made not in held})
    if is_alone:
        got = [record.value(made) for made in node.outputs]
        found = compare(node, inputs, got, in_providers_order(node, got, results), reference, tolerance)
        text = mismatch_message(node, inputs, found.mismatches) if found.mismatches else ""
        return Standing("wrong" if text else "right", text, (), (), found.error, found.bound_ratio, found.mismatches)
    return _of_many(cpu, stretch, name, record.value(name), reference, tolerance)


def _of_many(
    cpu: Record, stretch: Stretch, name: str, got: Value, reference: Reference, tolerance: Tolerance
) -> Standing:
    want = cpu.value(name)
    error = relative_error(got, want)
    if tolerance and is_float(want) and describe(got) == describe(want):
        ratio = over_tolerance(got, want, tolerance)
    elif (ratio := excess(got, want, [])) > 1:  # the common case is spared the jittered runs
        ratio = excess(got, want, jittered_runs(cpu, reference, [name])[name])
    if ratio <= 1:
        return Standing("right", error=error, bound_ratio=ratio)
    sources = [source for source in stretch.sources if not cpu.is_constant(source)]
    names = [node.name for node in stretch.suspects]
    lines = [
        f"{name!r}, {describe(got)}, is not what the CPU makes of {listing(sources) if sources else 'the constants'}: "
        f"{gap_text(got, want, 'the CPU')}",
        f"The fault lies among {count(len(names), 'node')}: {listing(names)}.",
    ]
    if len(names) > 1 and (middle := next(filter(None, stretch.suspects[(len(names) - 1) // 2].outputs), "")):
        lines.append(f"To narrow it down, capture the tensors between them, such as {middle!r}.")
    return Standing("wrong", "\n".join(lines), error=error, bound_ratio=ratio)


def over_tolerance(got: Value, want: Value, tolerance: Tolerance) -> float:
    gap = distance(got, want)
    return float(np.max(np.where(gap == 0, 0, gap / tolerance.bound(want)), initial=0))


def gap_text(got: Value, want: Value, other: str) -> str:
    """How two values differ, in a sentence. `other` names the source of `want`."""
    if not (is_numeric(got) and is_numeric(want) and got.shape == want.shape and got.size):
        return f"{other} has {'other values' if describe(got) == describe(want) else describe(want)}."
    gap = distance(got, want)
    if not gap.any():
        return f"{other} has the same values as {describe(want)}."
    at = tuple(int(i) for i in np.unravel_index(gap.argmax(), got.shape))
    place = f" at {shape_text(at)}" if at else ""
    error = relative_error(got, want)
    return f"it is off by {error:.2g}. Worst{place}: {number(got[at])}, where {other} has {number(want[at])}."
