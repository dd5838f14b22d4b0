"""A run of ONNX Runtime's optimized model, told in the model's own nodes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpuonnx.analysis.optimized import COPIES, VIEWS, Executed, Origins
from gpuonnx.graph.graph import Graph
from gpuonnx.measurement import UNKNOWN, Allocation, Measurement, NodeRun, Transfer

_MEASURES = ("Shape", "Size")  # they are listed on the GPU, but leave their result on the host


def fill_measurement(
    result: Measurement,
    graph: Graph,
    on_host: Collection[str],
    executed: Sequence[Executed],
    given: Mapping[str, int],
    reasons: Mapping[str, str],
) -> None:
    """`given` holds the bytes of feeds and weights; `reasons` why a node, or else an op type, is on the CPU."""
    origins = Origins(graph, executed, on_host)
    turns: dict[str, int] = {}
    for node in graph.nodes:
        earlier = (turns[graph.producers[name].name] for name in node.reads if name in graph.producers)
        turns[node.name] = origins.owners.get(node.name, max(earlier, default=-1))
    last_of: dict[int, int] = {}
    sharing = Counter(origins.owners.values())
    for node in sorted(graph.nodes, key=lambda node: turns[node.name]):
        run = NodeRun(node.name, node.op_type, "host", "onnxruntime optimizes it away", node.reads, node.outputs)
        if (at := origins.owners.get(node.name)) is not None:
            owner, last_of[at] = executed[at], len(result.nodes)
            if (owner.name or node.name, owner.op_type, sharing[at]) != (node.name, node.op_type, 1):
                run.ran_as = f"{owner.op_type} {owner.name}".strip()
            if node.name in on_host and (not owner.on_gpu or owner.op_type in _MEASURES):
                run.reason = "constant or shape arithmetic, on the host by design"
            elif owner.on_gpu:
                run.placement, run.reason, run.gpu, run.cpu = "gpu", "", UNKNOWN, UNKNOWN
            else:
                why = reasons.get(owner.name) or reasons.get(owner.op_type) or "its log gives no reason"
                run.placement, run.reason = "cpu", f"onnxruntime places it on the CPU: {why}"
            run.compile = UNKNOWN if owner.on_gpu else 0.0
        result.nodes.append(run)
    positions = [len(result.nodes) - 1] * (len(executed) + 1)
    for at in reversed(range(len(executed))):  # what it inserted counts towards the next of the model's nodes
        positions[at] = last_of.get(at, positions[at + 1])
        owner, run = executed[at], result.nodes[positions[at]] if result.nodes else NodeRun("", "", "", "", (), ())
        if at in last_of:
            run.result = owner.result
        if at in last_of and not owner.on_gpu:
            run.start, run.end, run.cpu = owner.start, owner.start + owner.seconds, owner.seconds
    _Lifetimes(result, origins, given).follow(executed, positions)


class _Lifetimes:
    """Each tensor on the GPU lives from its node to its last reader. Its kernels' scratch cannot be seen."""

    def __init__(self, result: Measurement, origins: Origins, given: Mapping[str, int]) -> None:
        self._result, self._origins, self._given = result, origins, given
        self._held: dict[str, int] = {}  # for each tensor, an index of the allocations
        self._users: Counter[int] = Counter()
        self._ticks = 0

    def follow(self, executed: Sequence[Executed], positions: Sequence[int]) -> None:
        result, end = self._result, len(self._result.nodes)
        last_use = {name: at for at, node in enumerate(executed) for name in (*node.outputs, *node.inputs)}
        # A view's other inputs are shapes and axes, which are read on the host.
        reads = (
            n.inputs[: 1 if n.op_type in VIEWS else None] for n in executed if n.on_gpu and n.op_type not in COPIES
        )
        for name in dict.fromkeys(name for names in reads for name in names if name in self._given):
            self._take(name, "input" if name in result.inputs else "weight", self._given[name], 0)
            if name in result.inputs:
                self._copy(0, name, "upload", self._given[name])
        for at, node in enumerate(executed):
            if node.op_type in COPIES:
                self._copy(
                    positions[at], node.inputs[0], "upload" if "From" in node.op_type else "download", *node.sizes
                )
            if node.op_type in VIEWS and node.on_gpu and node.inputs[0] in self._held:
                self._held[node.outputs[0]] = self._held[node.inputs[0]]
                self._users[self._held[node.inputs[0]]] += 1
            elif node.on_gpu and node.op_type not in ("MemcpyToHost", *_MEASURES):
                for name, size in zip(filter(None, node.outputs), node.sizes, strict=False):
                    self._take(name, "input" if node.op_type in COPIES else "activation", size, positions[at])
            for name in dict.fromkeys((*node.inputs, *node.outputs)):
                if last_use[name] == at and name not in result.outputs:
                    self._release(name, positions[at])
        for name in result.outputs:
            if name in self._held:
                self._copy(end, name, "download", result.allocations[self._held[name]].requested)
                self._release(name, end)

    def _copy(self, position: int, name: str, direction: str, nbytes: int = 0) -> None:
        way = Transfer(position, self._origins.tensor(name), "upload" if direction == "upload" else "download", nbytes)
        self._result.transfers.append(way)

    def _take(self, name: str, kind: str, size: int, position: int) -> None:
        allocations, end = self._result.allocations, len(self._result.nodes)
        if size:
            at = self._held[name] = len(allocations)
            self._users[at] = 1
            own = self._origins.tensor(name)
            allocations.append(Allocation(at, own, kind, size, size, position, end, self._tick(), None))

    def _release(self, name: str, position: int) -> None:
        allocations = self._result.allocations
        if (at := self._held.pop(name, None)) is not None:
            self._users[at] -= 1
            if not self._users[at] and allocations[at].kind != "weight":
                allocations[at] = replace(allocations[at], death=position, returned=self._tick())

    def _tick(self) -> int:
        self._ticks += 1
        return self._ticks
