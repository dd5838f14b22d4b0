"""The model's own nodes along the path that a run took, with each body inlined under the names that a diff gives."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from gpuonnx.graph.node import BaseGraph, Node
from gpuonnx.graph.op_traits import host_nodes

# onnxruntime replaces an If whose condition is constant by one branch, and puts this before the names from there.
_FOLDED = re.compile(r"((?:_if_(?:then|else)_branch_)+)(.*?)(?:_token_\d+)*", re.DOTALL)


def body_path(node: str, op_type: str, key: str, number: int) -> str:
    return f"{node}/{key}/" if op_type == "If" else f"{node}/iteration {number}/"


def carried(op_type: str, body_input_count: int, scanned: int) -> slice:
    """Which of a node's inputs are the state that goes from one iteration to the next."""
    return slice(op_type == "Loop", body_input_count - scanned)


def body_inputs(path: str, op_type: str, state: Sequence[str], scanned: int) -> list[str]:
    counter = [f"{path}(counter)"] if op_type == "Loop" else []
    return [*counter, *state, *(f"{path}(slice {at})" for at in range(scanned))]


@dataclass
class Inlined:
    """One execution of a graph of the model. `names` holds the path of each tensor that it can see."""

    graph: BaseGraph | None  # None for a body that onnxruntime made
    path: str  # "" or a prefix that ends in "/"
    names: dict[str, str]
    outer: "Inlined | None" = None
    entered: dict[str, list["Inlined"]] = field(default_factory=dict)  # by node name: the bodies that it ran
    folded: dict[str, "Inlined"] = field(default_factory=dict)  # by node name: the branch that replaced an If
    first: int = 0  # how many nodes had been executed when it began

    def __post_init__(self) -> None:
        if self.graph:
            made = {name: self.path + name for name in self.graph.producers}
            self.names = {"": "", **made, **self.graph.hoisted, **self.names}

    @classmethod
    def main(cls, graph: BaseGraph) -> "Inlined":
        return cls(graph, "", {name: name for name in (*graph.weights, *(given.name for given in graph.inputs))})

    def enter(self, node: Node, key: str, number: int) -> "Inlined":
        """Add the next execution of a node's body. A loop's state comes from the one before."""
        path, runs = body_path(self.path + node.name, node.op_type, key, number), self.entered.setdefault(node.name, [])
        scanned = node.attributes.get("num_scan_inputs", 0)
        inputs = [self.tensor(name) or "" for name in (*node.inputs, "")]  # a Loop may omit its condition
        state = inputs[carried(node.op_type, len(node.bodies[key].inputs), scanned)]
        given = body_inputs(path, node.op_type, runs[-1].results()[: len(state)] if runs else state, scanned)
        names = dict(zip((declared.name for declared in node.bodies[key].inputs), given, strict=False))
        runs.append(Inlined(node.bodies[key], path, names, self))
        return runs[-1]

    def tensor(self, name: str) -> str | None:
        """The path of a tensor of the model, from its name here or in the optimized model."""
        if name in self.names:
            return self.names[name]
        if found := _FOLDED.fullmatch(name):
            for branch in self._branches()[1:]:
                if branch.graph and (found[2] in branch.graph.producers or found[2] in branch.graph.hoisted):
                    return branch.names[found[2]]
        return self.outer.tensor(name) if self.outer else None

    def results(self) -> list[str]:
        return [self.tensor(name) or "" for name in self.graph.outputs] if self.graph else []

    def producer(self, tensor: str) -> tuple["Inlined", Node] | None:
        """The node with bodies that makes the tensor of this path, and the graph that holds it."""
        for holder in reversed(self._branches()):
            for node in holder.graph.nodes if holder.graph else ():
                if node.bodies and node.name not in holder.folded and tensor in map(holder.tensor, node.outputs):
                    return holder, node
        return None

    def fold(self, optimized: onnx.GraphProto, within: Collection[str] = ()) -> None:
        """Enter each If that the optimized graph holds one branch of, where its names show which."""
        made = [(name, node) for node in optimized.node for name in node.output if name]
        for own in self.graph.nodes if self.graph else ():
            if own.operator != "If":
                continue
            outputs = set(map(self.tensor, own.outputs))
            makers = [node for name, node in made if self.tensor(name) in outputs]
            if any(node.op_type == "If" and not _FOLDED.fullmatch(node.name) for node in makers):
                continue
            keys = [key for key in own.bodies if _shows(key, own, made, makers, within)]
            if len(keys) == 1:
                body = own.bodies[keys[0]]
                pairs = zip(body.outputs, own.outputs, strict=False)
                results = {inner: self.names[outer] for inner, outer in pairs if inner in body.producers and outer}
                branch = self.folded[own.name] = Inlined(body, f"{self.path}{own.name}/{keys[0]}/", results, self)
                branch.first = self.first
                branch.fold(optimized, [*within, keys[0]])

    def _branches(self) -> list["Inlined"]:
        return [self, *(inner for branch in self.folded.values() for inner in branch._branches())]


def _shows(
    key: str,
    own: Node,
    made: Sequence[tuple[str, onnx.NodeProto]],
    makers: Sequence[onnx.NodeProto],
    within: Collection[str],
) -> bool:
    """Whether a tensor, or the node that makes the If's output, comes from this branch."""

    def is_from_branch(name: str, names: Collection[str]) -> bool:
        found = _FOLDED.fullmatch(name)
        return found is not None and found[1].count(key) > list(within).count(key) and found[2] in names

    nodes = list(own.bodies[key].all_nodes())
    tensors, labels = {x for n in nodes for x in n.outputs}, {x for n in nodes for x in (n.name, n.op_type)}
    return any(is_from_branch(name, tensors) for name, _ in made) or any(is_from_branch(n.name, labels) for n in makers)


class TakenPath:
    """A flat graph, in which a node with a body follows the nodes of that body and reads their results."""

    def __init__(self, main: Inlined) -> None:
        assert main.graph is not None
        self.on_host: set[str] = set()
        self.earliest: dict[str, int] = {}  # for each node, `first` of its body
        self._nodes: list[Node] = []
        self._hosts: dict[BaseGraph, Collection[Node]] = {}
        self._add(main, False)
        whole = main.graph
        self.graph = BaseGraph(whole.name, self._nodes, whole.inputs, whole.declared_outputs, whole.weights, {})

    def _add(self, body: Inlined, on_host: bool) -> None:
        if body.graph is None:
            return
        if body.graph not in self._hosts:
            self._hosts[body.graph] = host_nodes(body.graph)
        for own in body.graph.nodes:
            is_host = on_host or own in self._hosts[body.graph]
            paths: Mapping[str, tuple[str, ...]] = {
                part: tuple(body.tensor(name) or "" for name in getattr(own, part))
                for part in ("inputs", "outputs", "captures")
            }
            node = replace(own, name=body.path + own.name, **paths)  # type: ignore[arg-type]
            if branch := body.folded.get(own.name):
                self._add(branch, is_host)
                left = tuple(name for name in node.outputs if name not in branch.results())
                node = replace(node, inputs=tuple(branch.results()), outputs=left, captures=node.inputs)
            elif runs := body.entered.get(own.name):
                for run in runs:
                    self._add(run, is_host)
                node = replace(node, inputs=tuple(runs[-1].results()[own.operator == "Loop" :]), captures=node.reads)
            self._nodes.append(node)
            self.earliest[node.name] = body.first
            if is_host:
                self.on_host.add(node.name)
