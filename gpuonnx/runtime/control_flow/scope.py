"""Inlines a body: prefixes its names with a path, and adds the nodes that carry values in and out."""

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
# Yields planned nodes, each of which has run by the time it resumes, and returns a T.
Unrolling: TypeAlias = Generator[PlannedNode, None, T]

_IMPLICIT_IMPORTS = Imports({"": 21}, {})


class ExecutorView(Protocol):
    """What unrolling needs from the Executor."""

    graph: Graph
    place: tuple[Sequence[PlannedNode], int] | None

    def has(self, name: str) -> bool: ...
    def value(self, name: str) -> Value: ...
    def outline(self, name: str) -> Value: ...
    def has_kernel_for_body(self, node: Node) -> bool: ...


class MissingCondition(Exception):
    """A condition or trip count was never computed. The argument is its name."""


class Scope:
    """One execution of a node with bodies."""

    def __init__(
        self,
        planned: PlannedNode,
        executor: ExecutorView,
        unroll: Callable[[Sequence[PlannedNode], ExecutorView], Iterator[PlannedNode]],
    ) -> None:
        self.node = planned.node
        self.executor = executor
        self.decisions: dict[str, Value] = {}
        self.made: set[str] = set()  # live tensors to free when it ends
        self.iterations = planned.iterations or count()
        self._planned = planned
        self._unroll = unroll
        self._released: list[str] = []

    def decide(self, name: str, what: str) -> Any:
        """Read a condition or trip count, and record it as a control dependency."""
        if not self.executor.has(name):
            raise MissingCondition(name)
        value = self.decisions[name] = self.executor.value(name)
        if getattr(value, "size", None) != 1:
            raise InvalidNode(f"{what} is {describe(value)}, but must hold exactly one value")
        return value.item()

    def body(self, key: str, path: str, inputs: Sequence[str]) -> Unrolling[list[str]]:
        """Run the body on these tensors, and return the names of its outputs."""
        graph = self.node.bodies[key]
        if len(inputs) != len(graph.inputs):
            raise InvalidNode(f"its {key or 'function'} takes {len(graph.inputs)} inputs, but is given {len(inputs)}")
        names = {"": "", **dict(zip(self.node.capture_labels, self.node.captures, strict=True)), **graph.hoisted}
        names |= {declared.name: name for declared, name in zip(graph.inputs, inputs, strict=True)}
        names |= {name: self._tensor_name(path, name) for name in graph.producers}
        plan = []
        for planned in self._planned.bodies[key]:
            fields: dict[str, Any] = {
                part: tuple(names[name] for name in getattr(planned.node, part))
                for part in ("inputs", "outputs", "captures")
            }
            node = replace(planned.node, name=self._node_name(path, planned.node.name), **fields)
            plan.append(self._placed(replace(planned, node=node, last_uses=tuple(names[n] for n in planned.last_uses))))
        yield from self._unroll(plan, self.executor)
        self.made.update(names[name] for name in graph.outputs if name in graph.producers)
        return [names[name] for name in graph.outputs]

    def implicit_node(
        self, op_type: str, path: str, label: str, inputs: Sequence[str], **attributes: Any
    ) -> Unrolling[str]:
        """Run an implicit node, such as the Gather of a Scan, and return the name of its output."""
        output = self._tensor_name(path, f"({label})")
        source = {attribute.name: attribute for attribute in ir.convenience.convert_attributes(attributes)}
        node = Node(
            self._node_name(path, f"({label})"), op_type, "", tuple(inputs), (output,), source, _IMPLICIT_IMPORTS
        )
        released, self._released = tuple(self._released), []
        self.made.add(output)
        yield self._placed(PlannedNode(node, on_host=op_type == "Constant", last_uses=released))
        return output

    def constant(self, path: str, label: str, value: Array) -> Unrolling[str]:
        return (yield from self.implicit_node("Constant", path, label, [], value=ir.tensor(value)))

    def release(self, names: set[str]) -> None:
        """Free these tensors after the next implicit node, if this scope produced them."""
        self._released += names & self.made
        self.made -= names

    def leftovers(self) -> tuple[str, ...]:
        return (*self._released, *self.made)

    def _placed(self, planned: PlannedNode) -> PlannedNode:
        outer = self._planned
        on_cpu = planned.on_cpu or outer.on_cpu or planned.node.name in outer.pinned
        # A Loop's trip count and its latest condition, which follows from the earlier ones.
        control_deps = (*outer.control_deps, *islice(self.decisions, 1), *islice(reversed(self.decisions), 1))
        on_host = planned.on_host or outer.on_host
        return replace(planned, on_host=on_host, on_cpu=on_cpu, control_deps=control_deps, iterations=self.iterations)

    def _path(self, path: str, name: str) -> str:
        return "/".join(filter(None, [self.node.name, path, name]))

    def _tensor_name(self, path: str, name: str) -> str:
        return unused_name(self._path(path, name), self.executor.graph.producers, self.executor.graph.weights)

    def _node_name(self, path: str, name: str) -> str:
        return unused_name(self._path(path, name), self.executor.graph.nodes_by_name)
