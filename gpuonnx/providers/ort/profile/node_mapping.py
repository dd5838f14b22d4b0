"""Maps the nodes that ONNX Runtime ran back to the model's own, through its fusions and the nodes that it inserts."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from gpuonnx.graph.node import BaseGraph, Node
from gpuonnx.providers.ort.profile.names import named_after
from gpuonnx.runtime.profiling.data import TimedPass

COPIES = ("MemcpyFromHost", "MemcpyToHost")
VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_ADAPTERS = (*COPIES, *VIEWS, "Transpose", "Cast")  # what onnxruntime inserts around a node that it rewrites
_NO_OPS = ("Identity", "Dropout")  # what it removes without fusing it
INLINED = "_inlfunc_"


@dataclass(frozen=True)
class Executed:
    """A node of the optimized model."""

    name: str
    op_type: str
    on_gpu: bool
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    sizes: tuple[int, ...]  # of the outputs, in bytes
    result: str = ""
    dtypes: tuple[str, ...] = ()  # of the inputs
    start: float = 0.0
    seconds: float = 0.0
    reason: str = ""  # why it is on the CPU, if it is
    scope: str = ""  # the path of the body that it is in, with a final "/"
    body_path: str = ""  # if the nodes of its bodies come before it, the path that theirs begin with
    passes_on: int = 0  # this many of its inputs are its bodies' results, and become its first outputs
    fallback: str = ""  # for a copy into or out of the body of a node on the CPU, that node's `body_path`
    passes: tuple[TimedPass, ...] = ()

    @property
    def path(self) -> str:
        return self.body_path or self.scope + self.name


class Origins:
    def __init__(self, graph: BaseGraph, executed: Sequence[Executed], on_host: Collection[str]) -> None:
        self._graph, self._executed, self._on_host = graph, executed, on_host
        self._known = {*graph.producers, *graph.weights, *(given.name for given in graph.inputs)}
        self._known.update(name for own in graph.nodes for name in own.reads)  # a loop's counters and slices
        self._renamed: dict[str, str] = {}
        self.owners: dict[str, int] = {}  # for each node that was not optimized away, the executed node that runs it
        self.members: dict[int, list[Node]] = {}  # the reverse, in model order; without a function's inner nodes
        self.constant = set(graph.weights)
        for own in graph.nodes:
            if all(name in self.constant for name in own.reads if name):
                self.constant.update(own.outputs)
        self.inserted = {at for at, node in enumerate(executed) if self._is_inserted(node)}
        self._producers = {name: at for at, node in enumerate(executed) for name in node.outputs if name}
        self._readers: dict[str, list[int]] = defaultdict(list)
        for at, node in enumerate(executed):
            for name in node.inputs:
                self._readers[name].append(at)
        self._carry_names()
        working = {at: node for at, node in enumerate(executed) if at not in self.inserted}
        self._match_by_name(working)
        plain = {at: node for at, node in working.items() if not node.body_path}
        self._match_fusions(plain)
        self._guess_fusions(plain)
        self._unmatch_removed()
        for own in graph.nodes:
            if own.name in self.owners:
                self.members.setdefault(self.owners[own.name], []).append(own)
        self._name_outputs()

    def tensor(self, name: str) -> str:
        """The model's name for a tensor, if it has one."""
        return self._renamed.get(name, name)

    def sources(self, at: int) -> list[int]:
        """The executed nodes that feed this one, skipping inserted ones."""
        direct = [self._producers[name] for name in self._executed[at].inputs if name in self._producers]
        return [found for near in direct for found in (self.sources(near) if near in self.inserted else [near])]

    def sinks(self, at: int) -> list[int]:
        direct = [reader for name in self._executed[at].outputs if name for reader in self._readers[name]]
        return [found for near in direct for found in (self.sinks(near) if near in self.inserted else [near])]

    def _name_outputs(self) -> None:
        """A renamed output is that of the last model node that its producer covers."""
        for at, members in self.members.items():
            for new, old in zip(self._executed[at].outputs, members[-1].outputs, strict=False):
                if self.tensor(new) not in self._known:
                    self._renamed[new] = old
        self._carry_names()

    def _carry_names(self) -> None:
        """Both ends of an inserted node are the same tensor of the model."""
        for at in [*sorted(self.inserted, reverse=True), *sorted(self.inserted)]:
            ends = self._executed[at].inputs[0], self._executed[at].outputs[0]
            for new, old in (ends, ends[::-1]):
                if self.tensor(old) in self._known and self.tensor(new) not in self._known:
                    self._renamed[new] = self.tensor(old)

    def _is_inserted(self, node: Executed) -> bool:
        if node.op_type not in _ADAPTERS or node.op_type in COPIES or node.name.startswith(INLINED):
            return node.op_type in COPIES
        originals = self._graph.nodes_by_name.get(node.path), self._graph.producers.get(node.outputs[0])
        return not any(own and own.op_type == node.op_type for own in originals)

    def _match_by_name(self, working: Mapping[int, Executed]) -> None:
        """The best evidence comes first: the same node name, the same output, a name derived from the node's."""
        graph, owners = self._graph, self.owners
        owners |= {node.path: at for at, node in working.items() if node.path in graph.nodes_by_name}
        for at, node in working.items():
            for name in map(self.tensor, node.outputs):
                if name in graph.producers:
                    owners.setdefault(graph.producers[name].name, at)
        for at, node in working.items():
            if original := named_after(node.path, graph.nodes_by_name):
                owners.setdefault(original.name, at)

    def _match_fusions(self, working: Mapping[int, Executed]) -> None:
        """A fused node whose inputs are all known covers every node between those and its outputs."""
        matched = defaultdict(list)
        for name, at in self.owners.items():
            matched[at].append(self._graph.nodes_by_name[name])
        produced = {name for node in self._executed for name in node.outputs}
        surviving = set(map(self.tensor, produced))
        for at, node in working.items():
            pending = matched[at] if self._known.issuperset(map(self.tensor, produced & set(node.inputs))) else []
            while pending:
                for name in pending.pop().reads:
                    source = self._graph.producers.get(name)
                    if source and name not in surviving and self._is_unmatched(source):
                        self.owners[source.name] = at
                        pending.append(source)

    def _guess_fusions(self, working: Mapping[int, Executed]) -> None:
        """Where names do not show a fusion's end, as after a layout change, assume a node has joined its producer."""
        graph, has_gpu = self._graph, any(node.on_gpu for node in self._executed)
        open_ended = {
            at
            for at, node in working.items()
            if node.on_gpu == has_gpu  # a guess must never report a CPU fallback
            and self.tensor(node.outputs[0]) not in self._known
        }
        for own in filter(self._is_unmatched, graph.nodes):
            sources = {graph.producers[name].name for name in own.reads if name in graph.producers}
            if before := open_ended & {self.owners.get(name, -1) for name in sources if name not in self._on_host}:
                self.owners[own.name] = max(before)

    def _unmatch_removed(self) -> None:
        """No-ops, and adapters next to a CPU node, were optimized away and not fused."""
        for name, at in list(self.owners.items()):
            op_type, owner = self._graph.nodes_by_name[name].op_type, self._executed[at]
            if op_type != owner.op_type and (op_type in _NO_OPS or (op_type in _ADAPTERS and not owner.on_gpu)):
                del self.owners[name]

    def _is_unmatched(self, node: Node) -> bool:
        is_folded = node.name in self._on_host or self.constant.issuperset(node.outputs)
        return node.name not in self.owners and not is_folded
