"""One model's run on one sample, and what the comparison needs of a reference model."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, MutableMapping, Sequence
from functools import cached_property, partial
from typing import Protocol

from gpuonnx.analysis.diff.impact import replay_faults
from gpuonnx.analysis.numerics.replay import Compute, by_output
from gpuonnx.errors import Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import Value
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord


def data_reads(node: Node) -> Sequence[str]:
    """What its results are computed from. A node whose body has run only passes on that body's results."""
    return [name for name in (node.inputs[: len(node.outputs)] if node.exit else node.reads) if name]


class ModelRun:
    def __init__(self, record: RunRecord) -> None:
        self.record, self.value = record, record.value
        self.producers = {name: step for step in record.steps for name in step.node.outputs if name}
        self.positions = {name: at for at, step in enumerate(record.steps) for name in step.node.outputs if name}

    @cached_property
    def path(self) -> tuple[str, ...]:
        """Equal for runs that took the same branches and loop iterations."""
        return tuple(self.producers)

    @cached_property
    def constants(self) -> set[str]:
        """The weights, and all that is computed from them alone."""
        found = set(self.record.graph.weights) - set(self.record.feeds)
        for step in self.record.steps:
            node = step.node
            if found.issuperset(filter(None, node.reads)) and not is_random(node) and (node.reads or is_host(step)):
                found.update(node.outputs)
        return found

    @cached_property
    def data(self) -> list[str]:
        """The computed tensors, without constants and shape arithmetic."""
        return [name for name, step in self.producers.items() if not is_host(step) and name not in self.constants]

    def steps_to(self, tensors: Iterable[str], known: Container[str]) -> tuple[list[NodeRecord], list[str]]:
        """The steps from the `known` tensors to these, without shape arithmetic, and the known tensors they read."""
        pending = [name for name in tensors if name in self.producers]
        steps: dict[int, NodeRecord] = {}
        sources: dict[str, None] = {}
        while pending:
            name = pending.pop()
            if self.positions[name] in steps:
                continue
            steps[self.positions[name]] = self.producers[name]
            for read in data_reads(self.producers[name].node):
                if read in known:
                    sources[read] = None
                elif read in self.producers and not is_host(self.producers[read]):
                    pending.append(read)
        return [steps[at] for at in sorted(steps)], list(sources)

    def advance(self, steps: Iterable[NodeRecord], values: MutableMapping[str, Value], compute: Compute) -> None:
        """Add the steps' results to `values`. What they read and is not there comes from this run.

        Raises InvalidNode or Unsupported.
        """
        for step in steps:
            node = step.node
            if node.exit:
                results = [values[name] if name in values else self.value(name) for name in node.inputs]
                values.update(by_output(node, results[: len(node.outputs)]))
            elif any(name in values for name in node.reads) or is_random(node):
                inputs = [values[name] if name in values else self.value(name) for name in node.reads]
                if is_random(node, inputs):
                    raise Unsupported(f"the node {node.name!r} draws random numbers")
                values.update(by_output(node, compute(node, inputs)))

    def results(
        self, steps: Iterable[NodeRecord], given: Mapping[str, Value], names: Collection[str], compute: Compute
    ) -> dict[str, Value]:
        values = dict(given)
        self.advance(steps, values, compute)
        return {name: values[name] if name in values else self.value(name) for name in names}


def is_host(step: NodeRecord) -> bool:
    return step.placement == "host" and not step.node.exit


class ReferenceModel(Protocol):
    is_onnx: bool  # whether its steps are nodes that can be computed alone

    def run(self, feeds: Mapping[str, Value]) -> ModelRun: ...

    def outputs_with(self, run: ModelRun, replaced: Mapping[str, Value]) -> Mapping[str, Value]:
        """The outputs that change when these tensors are replaced. May raise Unsupported."""

    def in_float64(self, run: ModelRun, steps: Sequence[NodeRecord], names: Collection[str]) -> Mapping[str, Value]:
        """The named tensors, such that the steps' results follow from their inputs in float64.

        May raise InvalidNode or Unsupported.
        """


class OnnxReference:
    is_onnx = True

    def __init__(self, trace: Callable[[Mapping[str, Value]], RunRecord], cpu: Reference) -> None:
        self._trace, self._cpu = trace, cpu

    def run(self, feeds: Mapping[str, Value]) -> ModelRun:
        return ModelRun(self._trace(feeds))

    def outputs_with(self, run: ModelRun, replaced: Mapping[str, Value]) -> Mapping[str, Value]:
        edits = {name: partial(_instead, value) for name, value in replaced.items()}
        return replay_faults(run.record, self._cpu, edits)[1]

    def in_float64(self, run: ModelRun, steps: Sequence[NodeRecord], names: Collection[str]) -> Mapping[str, Value]:
        given = {name: run.value(name) for step in steps for name in data_reads(step.node)}
        return run.results(steps, given, names, self._cpu.execute_fp64)


def _instead(replacement: Value, _: Value) -> Value:
    return replacement
