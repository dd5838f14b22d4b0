"""What it takes to run a body as plain nodes: names under a path, and nodes that carry values in and out."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any, Protocol, TypeAlias, TypeVar

import onnx_ir as ir

from gpuonnx.errors import InvalidNode
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.from_ir import unused_name
from gpuonnx.graph.node import Imports, Node
from gpuonnx.graph.values import Array, Value, describe
from gpuonnx.runtime.plan import PlannedNode

T = TypeVar("T")
# Yields tasks, each of which has run by the time it resumes, and returns a T.
Tasks: TypeAlias = Generator[PlannedNode, None, T]

_GLUE = Imports({"": 21}, {})


class Live(Protocol):
    """The run in progress."""

    graph: Graph

    def has(self, name: str) -> bool: ...
    def value(self, name: str) -> Value: ...
    def outline(self, name: str) -> Value: ...
    def has_kernel_for_body(self, node: Node) -> bool: ...


class Stalled(Exception):
    """A tensor that steers the run was never computed. The argument is its name."""


class Scope:
    """One visit to a node with bodies."""

    def __init__(
        self, task: PlannedNode, live: Live, unroll: Callable[[Sequence[PlannedNode], Live], Iterator[PlannedNode]]
    ) -> None:
        self.node = task.node
        self.live = live
        self.decisions: dict[str, Value] = {}
        self.made: set[str] = set()  # live tensors that end with this visit
        self.iterations = task.iterations or count()
        self._task = task
        self._unroll = unroll
        self._released: list[str] = []

    def decide(self, name: str, what: str) -> Any:
        """The value of a tensor that steers the run."""
        if not self.live.has(name):
            raise Stalled(name)
        value = self.decisions[name] = self.live.value(name)
        if getattr(value, "size", None) != 1:
            raise InvalidNode(f"{what} is {describe(value)}, but must hold exactly one value")
        return value.item()

    def body(self, key: str, path: str, inputs: Sequence[str]) -> Tasks[list[str]]:
        """Run the body on these tensors, and return the names of its outputs."""
        graph = self.node.bodies[key]
        if len(inputs) != len(graph.inputs):
            raise InvalidNode(f"its {key or 'function'} takes {len(graph.inputs)} inputs, but is given {len(inputs)}")
        names = {"": "", **dict(zip(self.node.capture_labels, self.node.captures, strict=True)), **graph.hoisted}
        names |= {declared.name: name for declared, name in zip(graph.inputs, inputs, strict=True)}
        names |= {name: self._tensor_name(path, name) for name in graph.producers}
        tasks = []
        for task in self._task.bodies[key]:
            fields: dict[str, Any] = {
                part: tuple(names[name] for name in getattr(task.node, part))
                for part in ("inputs", "outputs", "captures")
            }
            node = replace(task.node, name=self._node_name(path, task.node.name), **fields)
            tasks.append(self._placed(replace(task, node=node, last_uses=tuple(names[n] for n in task.last_uses))))
        yield from self._unroll(tasks, self.live)
        self.made.update(names[name] for name in graph.outputs if name in graph.producers)
        return [names[name] for name in graph.outputs]

    def glue(self, op_type: str, path: str, label: str, inputs: Sequence[str], **attributes: Any) -> Tasks[str]:
        """Run a node that the model implies but does not hold, and return the name of its output."""
        output = self._tensor_name(path, f"({label})")
        source = {attribute.name: attribute for attribute in ir.convenience.convert_attributes(attributes)}
        node = Node(self._node_name(path, f"({label})"), op_type, "", tuple(inputs), (output,), source, _GLUE)
        released, self._released = tuple(self._released), []
        self.made.add(output)
        yield self._placed(PlannedNode(node, on_host=op_type == "Constant", last_uses=released))
        return output

    def constant(self, path: str, label: str, value: Array) -> Tasks[str]:
        return (yield from self.glue("Constant", path, label, [], value=ir.tensor(value)))

    def release(self, names: set[str]) -> None:
        """Free those of the tensors that this visit made, after the next glue node."""
        self._released += names & self.made
        self.made -= names

    def leftovers(self) -> tuple[str, ...]:
        return (*self._released, *self.made)

    def _placed(self, task: PlannedNode) -> PlannedNode:
        outer = self._task
        on_cpu = task.on_cpu or outer.on_cpu or task.node.name in outer.pinned
        # A Loop's trip count and its latest condition, which follows from the earlier ones.
        control_deps = (*outer.control_deps, *islice(self.decisions, 1), *islice(reversed(self.decisions), 1))
        on_host = task.on_host or outer.on_host
        return replace(task, on_host=on_host, on_cpu=on_cpu, control_deps=control_deps, iterations=self.iterations)

    def _path(self, path: str, name: str) -> str:
        return "/".join(filter(None, [self.node.name, path, name]))

    def _tensor_name(self, path: str, name: str) -> str:
        return unused_name(self._path(path, name), self.live.graph.producers, self.live.graph.weights)

    def _node_name(self, path: str, name: str) -> str:
        return unused_name(self._path(path, name), self.live.graph.nodes_by_name)
