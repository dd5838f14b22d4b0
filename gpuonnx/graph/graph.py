"""A model's main graph, and look-up of its nodes by name or path."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from gpuonnx.errors import InputError
from gpuonnx.files_in_use import FilesInUse
from gpuonnx.graph.io.external_data import DataFile
from gpuonnx.graph.node import BaseGraph, Node
from gpuonnx.graph.values import Declared
from gpuonnx.text import suggestion

_ITERATION, _ANY_ITERATION = re.compile(r"/iteration \d+/"), "/iteration 0/"


@dataclass(frozen=True, eq=False)
class Graph(BaseGraph):
    """A model's main graph. Its weights include those of all subgraphs and functions."""

    model: ir.Model | None = None  # what it was built from, node for node
    data_files: Sequence[DataFile] = ()  # the external data files
    files: FilesInUse = field(default_factory=FilesInUse)  # every file that its runs have read or written

    @property
    def required_inputs(self) -> list[Declared]:
        return [declared for declared in self.inputs if declared.name not in self.weights]

    @cached_property
    def nodes_by_path(self) -> Mapping[str, Node]:
        """Every node, including those in bodies, with every iteration number set to 0."""
        return dict(_node_paths(self, ""))

    def is_inner(self, name: str) -> bool:
        """Whether the name is a path into a body. Which such paths exist is known only after a run."""
        return any(node.bodies and str(name).startswith(f"{node.name}/") for node in self.nodes)

    def model_path(self, name: str) -> str:
        """The name of a run's node or tensor, with every iteration number set to 0."""
        return name if name in self.nodes_by_name or name in self.producers else in_first_iteration(name)

    def require_name(self, name: str) -> None:
        """Raise InputError unless the name can be a node or a node's output, here or in a body."""
        if not self.is_inner(name) or name in self.nodes_by_name or name in self.producers:
            self.find_node(name)
            return
        known, general = set(_inner_paths(self)), in_first_iteration(name)
        if not (is_implicit(name) or general in known or general.rstrip("_") in known):
            iteration = next(iter(_ITERATION.findall(name)), _ANY_ITERATION)
            raise _unknown_name(name, (path.replace(_ANY_ITERATION, iteration) for path in known))

    def find_node(self, name: str) -> Node:
        """The node of this name, or else the one that produces the tensor of this name."""
        nodes = {**self.producers, **self.nodes_by_name}
        if name not in nodes:
            raise _unknown_name(name, nodes)
        return nodes[name]


def in_first_iteration(path: str) -> str:
    """The path with every iteration number set to 0."""
    return _ITERATION.sub(_ANY_ITERATION, path)


def is_implicit(path: str) -> bool:
    """Whether it is a loop's counter, slice or stack, which is no node of the model."""
    return bool(re.search(r"/\([\w ]+\)_*$", path))


def _unknown_name(name: str, known: Iterable[str]) -> InputError:
    return InputError(f"No node, and no node's output, is called {name!r}.{suggestion(name, known)}")


def body_path(path: str, key: str) -> str:
    """What precedes the names in the body `key` of the node at this path."""
    return path + (_ANY_ITERATION if key == "body" else f"/{key}/" if key else "/")


def _node_paths(graph: BaseGraph, prefix: str) -> Iterator[tuple[str, Node]]:
    for node in graph.nodes:
        yield prefix + node.name, node
        for key, body in node.bodies.items():
            yield from _node_paths(body, body_path(prefix + node.name, key))


def _inner_paths(graph: BaseGraph) -> Iterator[str]:
    """The path of each node and tensor inside a body, with every iteration number set to 0."""
    for node in graph.nodes:
        for key, body in node.bodies.items():
            for name in (*body.nodes_by_name, *body.producers, *_inner_paths(body)):
                yield in_first_iteration(body_path(node.name, key) + name)


def leading_to(nodes: Sequence[Node], tensors: Collection[str]) -> list[Node]:
    """The nodes that the tensors depend on, in execution order."""
    needed, found = set(tensors), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            found.append(node)
            needed.update(filter(None, node.reads))
    return found[::-1]
