"""Reports a run of ONNX Runtime's optimized model in terms of the original model's nodes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from numpy import fmax, fmin

from gpuonnx.graph.node import Node
from gpuonnx.providers.ort.profile.events import BY_DESIGN, ENTERED, with_facts
from gpuonnx.providers.ort.profile.node_mapping import COPIES, INLINED, VIEWS, Executed, Origins
from gpuonnx.providers.ort.profile.taken_path import TakenPath
from gpuonnx.runtime.profiling.data import UNKNOWN, Allocation, Measurement, NodeRun, Transfer

_SHAPE_READERS = ("Shape", "Size")  # they are listed on the GPU, but leave their result on the host


def fill_measurement(
    result: Measurement, taken: TakenPath, executed: Sequence[Executed], given: Mapping[str, int]
) -> None:
    """`given` holds the bytes of feeds and weights."""
    origins = Origins(taken.graph, executed, taken.on_host)
    rows = _Rows(origins, executed, taken.on_host)
    removed = _removed_rows(taken, origins)
    result.nodes += removed[-1]
    position_of = {}
    for at in range(len(executed)):
        if at not in origins.inserted:
            runs, main = rows.of(at)
            position_of[at] = len(result.nodes) + main
            result.nodes += runs + removed[at]
    positions = [max([0, *position_of.values()])] * (len(executed) + 1)
    for at in reversed(range(len(executed))):  # an inserted node counts towards the next of the model's nodes
        positions[at] = position_of.get(at, positions[at + 1])
    _Lifetimes(result, origins, given).follow(executed, positions)
    if result.has_gpu_time:
        _add_gpu_times(result.nodes, executed, positions)


def _add_gpu_times(rows: Sequence[NodeRun], executed: Sequence[Executed], positions: Sequence[int]) -> None:
    """The host's time in a GPU node stays unknown, since it may include waiting for earlier nodes."""
    for node, position in zip(executed, positions, strict=False):
        row = rows[position]
        row.passes += node.passes
        if node.on_gpu and row.placement == "gpu" and node.op_type not in COPIES:
            row.start, row.end = fmin(row.start, node.start), fmax(row.end, node.start + node.seconds)
    for row in rows:
        row.gpu = sum((timed.seconds for timed in row.passes), 0.0)


def _removed_rows(taken: TakenPath, origins: Origins) -> Mapping[int, list[NodeRun]]:
    """Rows for the nodes that were optimized away, by the executed node that they follow, or -1."""
    after: dict[str, int] = {}
    graph, on_host, removed = taken.graph, taken.on_host, defaultdict(list)
    for node in graph.nodes:
        earlier = (after[graph.producers[name].name] for name in node.reads if name in graph.producers)
        before_body = taken.earliest[node.name] - 1
        while before_body in origins.inserted:
            before_body -= 1
        after[node.name] = origins.owners.get(node.name, max([before_body, *earlier]))
        if node.name not in origins.owners:
            run = NodeRun(node.name, node.op_type, "host", "onnxruntime optimizes it away", node.reads, node.outputs)
            run.is_exit = node.name not in on_host and not origins.constant.issuperset(node.outputs)
            removed[after[node.name]].append(run)
    return removed


class _Rows:
    def __init__(self, origins: Origins, executed: Sequence[Executed], on_host: Collection[str]) -> None:
        self._origins, self._executed, self._on_host = origins, executed, on_host

    def of(self, at: int) -> tuple[list[NodeRun], int]:
        """Rows for the nodes that an executed node covers, and the index of the one that gets its time and copies."""
        origins, owner = self._origins, self._executed[at]
        members = origins.members.get(at, [])
        runs = [NodeRun(node.name, node.op_type, "gpu", "", node.reads, node.outputs) for node in members]
        if not runs:  # it gets a row of its own, so that every fallback is reported
            label = owner.name or f"{owner.op_type} {at}"
            name = owner.body_path or f"{self._scope(at)}({label})"
            runs = [NodeRun(name, owner.op_type, "gpu", "", (), tuple(map(origins.tensor, owner.outputs)))]
        runs[0].reads += self._extra_edges(at)
        # FusedMatMul stands for its MatMul, and less so for a Mul.
        likeness = [len(run.op_type) * (run.op_type in owner.op_type) for run in runs]
        main = likeness.index(max(likeness)) if any(likeness) else len(runs) - 1
        for run in runs:
            is_same = (not owner.name or owner.path == run.name) and (owner.op_type, len(runs)) == (run.op_type, 1)
            if members and not is_same:
                run.ran_as = f"{owner.op_type} {owner.name}".strip()
            self._set_placement(run, owner, members)
        runs[-1].result = owner.result
        if not owner.on_gpu:
            runs[main].start, runs[main].end = owner.start, owner.start + owner.seconds
            runs[main].cpu = owner.seconds
        return runs, main

    def _set_placement(self, run: NodeRun, owner: Executed, members: Sequence[Node]) -> None:
        is_shape_math = run.name in self._on_host or owner.reason == BY_DESIGN
        if (is_shape_math and not owner.on_gpu) or owner.op_type in _SHAPE_READERS:
            run.placement, run.reason = "host", BY_DESIGN
        elif owner.on_gpu and owner.body_path:
            run.placement, run.reason, run.is_exit = "host", ENTERED, len(run.reads) >= len(run.outputs)
        elif owner.on_gpu:
            run.gpu = run.cpu = run.compile = UNKNOWN
        else:
            run.placement = "cpu"
            run.reason = with_facts(owner.reason, owner.dtypes, [node.opset for node in members[:1]])

    def _extra_edges(self, at: int) -> tuple[str, ...]:
        """The inputs whose edges the model's graph lacks, because one of their ends is no node of the model."""
        origins = self._origins
        strangers = (self._executed[end] for end in origins.sources(at) if end not in origins.members)
        made = {origins.tensor(name) for node in strangers for name in node.outputs}
        inputs = map(origins.tensor, self._executed[at].inputs)
        return tuple(name for name in inputs if at not in origins.members or name in made)

    def _scope(self, at: int) -> str:
        """The path prefix of a node inlined from a function. The function's last node is matched to the call."""
        body = self._executed[at].scope
        if not self._executed[at].name.startswith(INLINED) and body:
            return body
        while at not in self._origins.members:
            if not (sinks := self._origins.sinks(at)):
                return body
            at = sinks[0]
        return f"{self._origins.members[at][-1].name}/"


class _Lifetimes:
    """Each tensor on the GPU lives from its node to its last reader. Its kernels' scratch cannot be seen."""

    def __init__(self, result: Measurement, origins: Origins, given: Mapping[str, int]) -> None:
        self._result, self._origins, self._given = result, origins, given
        self._live: dict[str, int] = {}  # for each tensor, an index of the allocations
        self._users: Counter[int] = Counter()
        self._holders: dict[str, int] = {}  # the position of each node whose body was entered
        self._ticks = itertools.count(1)

    def follow(self, executed: Sequence[Executed], positions: Sequence[int]) -> None:
        result, end = self._result, len(self._result.nodes)
        last_use = {name: at for at, node in enumerate(executed) for name in (*node.outputs, *node.inputs)}
        self._holders = {node.body_path: positions[at] for at, node in enumerate(executed) if node.body_path}
        self._allocate_given(executed, positions[0])
        for at, node in enumerate(executed):
            if node.op_type in COPIES:
                self._copy(at, node, positions)
            if node.on_gpu and node.op_type not in ("MemcpyToHost", *_SHAPE_READERS):
                self._make_outputs(node, positions[at])
            for name in dict.fromkeys((*node.inputs, *node.outputs)):
                if last_use[name] == at and name not in result.outputs:
                    self._release(name, positions[at])
        for name in result.outputs:
            if name in self._live:
                result.transfers.append(Transfer(end, name, "download", result.allocations[self._live[name]].requested))
                self._release(name, end)

    def _make_outputs(self, node: Executed, position: int) -> None:
        """A view shares its source's buffer, and a node with a body those of the body's results."""
        sources = dict(zip(node.outputs, node.inputs[: node.passes_on or node.op_type in VIEWS], strict=False))
        sizes = dict(zip(filter(None, node.outputs), node.sizes, strict=False))
        for name in filter(None, node.outputs):
            if (shared := self._live.get(sources.get(name, ""))) is not None:
                self._live[name] = shared
                self._users[shared] += 1
            else:
                self._allocate(name, "input" if node.op_type in COPIES else "activation", sizes.get(name, 0), position)

    def _allocate_given(self, executed: Sequence[Executed], first: int) -> None:
        """Allocate the weights, and then the feeds, that GPU nodes read."""
        readers = [node for node in executed if node.on_gpu and node.op_type not in COPIES]
        # A view's other inputs are shapes and axes, which are read on the host.
        reads = [name for node in readers for name in node.inputs[: 1 if node.op_type in VIEWS else None]]
        given = dict.fromkeys(name for name in reads if name in self._given)
        for name in sorted(given, key=lambda name: name in self._result.inputs):
            if name in self._result.inputs:
                self._allocate(name, "input", self._given[name], first)
                self._result.transfers.append(Transfer(first, name, "upload", self._given[name]))
            else:
                self._allocate(name, "weight", self._given[name], 0)

    def _copy(self, at: int, node: Executed, positions: Sequence[int]) -> None:
        origins, result, is_upload = self._origins, self._result, node.op_type == "MemcpyFromHost"
        name = origins.tensor(node.inputs[0])
        host_side = tuple(positions[near] for near in (origins.sources(at) if is_upload else origins.sinks(at)))
        if node.fallback:
            host_side += (self._holders[node.fallback],)
        is_feed_or_output = not host_side and name in (result.inputs if is_upload else result.outputs)
        way: Literal["upload", "download"] = "upload" if is_upload else "download"
        copy = Transfer(positions[at], name, way, node.sizes[0], host_side=None if is_feed_or_output else host_side)
        result.transfers.append(copy)

    def _allocate(self, name: str, kind: str, size: int, position: int) -> None:
        allocations, end = self._result.allocations, len(self._result.nodes)
        if size:
            at = self._live[name] = len(allocations)
            self._users[at] = 1
            own = self._origins.tensor(name)
            allocations.append(Allocation(at, own, kind, size, size, position, end, next(self._ticks), None))

    def _release(self, name: str, position: int) -> None:
        allocations = self._result.allocations
        if (at := self._live.pop(name, None)) is not None:
            self._users[at] -= 1
            if not self._users[at] and allocations[at].kind != "weight":
                allocations[at] = replace(allocations[at], death=position, returned=next(self._ticks))
