"""The order of a run: which node is next, where it is meant to run, and what it is the last to need."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import Node
from gpuonnx.graph.roles import host_nodes
from gpuonnx.text import suggestion


@dataclass(frozen=True)
class Task:
    node: Node
    on_host: bool
    on_cpu: bool  # at the user's wish
    last_uses: tuple[str, ...]


def plan_tasks(graph: Graph, on_cpu: Iterable[str]) -> list[Task]:
    pinned = {on_cpu} if isinstance(on_cpu, str) else set(on_cpu)
    known = {name for node in graph.nodes for name in (node.name, node.op_type)}
    for name in pinned - known:
        raise InputError(f"on_cpu names {name!r}, which is no node or op type of the model.{suggestion(name, known)}")
    host = host_nodes(graph)
    needed = {"", *graph.outputs}
    tasks = []
    for node in reversed(graph.nodes):
        last_uses = tuple(name for name in dict.fromkeys((*node.reads, *node.outputs)) if name not in needed)
        needed.update(last_uses)
        tasks.append(Task(node, node in host, not pinned.isdisjoint({node.name, node.op_type}), last_uses))
    return tasks[::-1]
