"""The execution plan: the order of nodes, their placement, and when each tensor is freed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpuonnx.errors import InputError, InvalidNode
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import BaseGraph, Node
from gpuonnx.graph.op_traits import host_nodes
from gpuonnx.text import suggestion


@dataclass(frozen=True)
class PlannedNode:
    node: Node
    on_host: bool = False
    on_cpu: bool = False  # named by the user's on_cpu
    last_uses: tuple[str, ...] = ()
    constant: bool = False  # whether its outputs are worth keeping on the device from run to run
    bodies: Mapping[str, Sequence[PlannedNode]] = field(default_factory=dict)
    pinned: Collection[str] = ()  # all of on_cpu, for the paths of inner nodes
    control_deps: tuple[str, ...] = ()
    iterations: Iterator[int] | None = None  # a counter shared by all loops within the outermost node
    invalid: InvalidNode | None = None  # why its body cannot be run


def plan_nodes(graph: Graph, on_cpu: Iterable[str]) -> list[PlannedNode]:
    pinned = {on_cpu} if isinstance(on_cpu, str) else set(on_cpu or ())
    known = {name for node in graph.all_nodes() for name in (node.name, node.op_type)}
    for name in pinned - known:
        if not graph.is_inner(name):
            hint = suggestion(name, known)
            raise InputError(f"on_cpu names {name!r}, which is no node or op type of the model.{hint}")
    return _plan(graph, pinned, is_body=False)


def _plan(graph: BaseGraph, pinned: set[str], is_body: bool) -> list[PlannedNode]:
    host = host_nodes(graph)
    needed = {"", *graph.outputs}
    plan = []
    for node in reversed(graph.nodes):
        names = dict.fromkeys((*node.reads, *node.outputs))
        # A body frees only what it produced: the rest belongs to the enclosing graph.
        last_uses = tuple(name for name in names if name not in needed and (name in graph.producers or not is_body))
        needed.update(last_uses)
        planned = PlannedNode(
            node,
            on_host=node in host,
            on_cpu=not pinned.isdisjoint({node.name, node.op_type}),
            last_uses=last_uses,
            constant=node in host and not node.reads and not is_body,
            bodies={key: _plan(body, pinned, is_body=True) for key, body in node.bodies.items()},
            pinned=pinned,
        )
        plan.append(planned)
    return plan[::-1]
