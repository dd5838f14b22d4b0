"""Maps the nodes that ONNX Runtime ran back to the model's own, through its fusions and the nodes that it inserts."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import Node

COPIES = ("MemcpyFromHost", "MemcpyToHost")
VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_ADAPTERS = (*COPIES, *VIEWS, "Transpose", "Cast")  # what it puts around a node that it rewrites
_IDLE = ("Identity", "Dropout")  # what it removes without fusing it
_INLINED = "_inlfunc_"


@dataclass(frozen=True)
class Executed:
    """A node of the optimized model."""

    name: str
    op_type: str
    on_gpu: bool
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    sizes: tuple[int, ...]  # of the outputs, in bytes
    result: str
    dtypes: tuple[str, ...]  # of the inputs
    start: float
    seconds: float


class Origins:
    def __init__(self, graph: Graph, executed: Sequence[Executed], on_host: Collection[str]) -> None:
        self._graph, self._executed, self._on_host = graph, executed, on_host
        self._known = {*graph.producers, *graph.weights, *(given.name for given in graph.inputs)}
        self._renamed: dict[str, str] = {}
        self.constant = set(graph.weights)
        for own in graph.nodes:
            if all(name in self.constant for name in own.reads if name):
                self.constant.update(own.outputs)
        self.inserted = {at for at, node in enumerate(executed) if self._is_inserted(node)}
        self._makers = {name: at for at, node in enumerate(executed) for name in node.outputs if name}
        self._readers: dict[str, list[int]] = defaultdict(list)
        for at, node in enumerate(executed):
            for name in node.inputs:
                self._readers[name].append(at)
        self._carry_names()
        self.owners: dict[str, int] = {}
        """For each of the model's nodes that was not optimized away, the executed node that does its work."""
        self._claim()
        self.members: dict[int, list[Node]] = {}
        """The reverse, in the model's order. A function's inner nodes have no entry."""
        for own in graph.nodes:
            if own.name in self.owners:
                self.members.setdefault(self.owners[own.name], []).append(own)
        for at, members in self.members.items():
            for new, old in zip(executed[at].outputs, members[-1].outputs, strict=False):
                if self.tensor(new) not in self._known:
                    self._renamed[new] = old
        self._carry_names()

    def tensor(self, name: str) -> str:
        """The model's name for a tensor, if it has one."""
        return self._renamed.get(name, name)

    def sources(self, at: int) -> list[int]:
        """The executed nodes that feed this one, seen through those that were inserted."""
        direct = [self._makers[name] for name in self._executed[at].inputs if name in self._makers]
        return [found for near in direct for found in (self.sources(near) if near in self.inserted else [near])]

    def sinks(self, at: int) -> list[int]:
        direct = [reader for name in self._executed[at].outputs if name for reader in self._readers[name]]
        return [found for near in direct for found in (self.sinks(near) if near in self.inserted else [near])]

    def _carry_names(self) -> None:
        """Both ends of an inserted node are the same tensor of the model."""
        for at in [*sorted(self.inserted, reverse=True), *sorted(self.inserted)]:
            ends = self._executed[at].inputs[0], self._executed[at].outputs[0]
            for new, old in (ends, ends[::-1]):
                if self.tensor(old) in self._known and self.tensor(new) not in self._known:
                    self._renamed[new] = self.tensor(old)

    def _is_inserted(self, node: Executed) -> bool:
        if node.op_type not in _ADAPTERS or node.op_type in COPIES or node.name.startswith(_INLINED):
            return node.op_type in COPIES
        twins = self._graph.nodes_by_name.get(node.name), self._graph.producers.get(node.outputs[0])
        return not any(twin and twin.op_type == node.op_type for twin in twins)

    def _namesake(self, name: str) -> Node | None:
        """A rewritten node's name is an old one with a suffix."""
        ends = [len(name), *(found.start() for found in reversed(list(re.finditer("[_/]", name))))]
        return next(filter(None, (self._graph.nodes_by_name.get(name[:end]) for end in ends)), None)

    def _claim(self) -> None:
        graph, owners = self._graph, self.owners
        working = [(at, node) for at, node in enumerate(self._executed) if at not in self.inserted]
        for at, node in working:
            if node.name in graph.nodes_by_name:
                owners[node.name] = at
        for at, node in working:
            for name in map(self.tensor, node.outputs):
                if name in graph.producers:
                    owners.setdefault(graph.producers[name].name, at)
        for at, node in working:
            if namesake := self._namesake(node.name):
                owners.setdefault(namesake.name, at)
        claims: Mapping[int, list[Node]] = defaultdict(list)
        for name, at in owners.items():
            claims[at].append(graph.nodes_by_name[name])
        made = {name for node in self._executed for name in node.outputs}
        surviving = {self.tensor(name) for name in made}
        # A fusion holds all that lies between its inputs and its outputs.
        for at, node in working:
            if all(self.tensor(name) in self._known for name in node.inputs if name in made):
                front = list(claims[at])
                while front:
                    for name in front.pop().reads:
                        source = graph.producers.get(name)
                        if source and name not in surviving and self._is_free(source):
                            owners[source.name] = at
                            front.append(source)
        # Where names give no bounds, as after a change of layout, a node has joined the one before it.
        # That is a guess, so it never makes a node a fallback.
        has_gpu = any(node.on_gpu for node in self._executed)
        unbounded = {
            at for at, node in working if node.on_gpu == has_gpu and self.tensor(node.outputs[0]) not in self._known
        }
        for own in filter(self._is_free, graph.nodes):
            sources = [graph.producers[name].name for name in own.reads if name in graph.producers]
            if before := unbounded.intersection(owners.get(name, -1) for name in sources if name not in self._on_host):
                owners[own.name] = max(before)
        for name, at in list(owners.items()):
            op_type, owner = graph.nodes_by_name[name].op_type, self._executed[at]
            if op_type != owner.op_type and (op_type in _IDLE or (op_type in _ADAPTERS and not owner.on_gpu)):
                del owners[name]

    def _is_free(self, node: Node) -> bool:
        is_folded = node.name in self._on_host or self.constant.issuperset(node.outputs)
        return node.name not in self.owners and not is_folded
