"""Reports a run on a provider that compiles partitions, from ONNX Runtime's record of the nodes in each.

Such a model cannot be saved, so its tensors and edges are unknown, and nodes are matched by name alone.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import Node
from gpuonnx.providers.ort.device_selection import CPU
from gpuonnx.providers.ort.profile.events import BY_DESIGN, ENTERED, GraphEvent, KernelEvent, reason_for, with_facts
from gpuonnx.providers.ort.profile.names import named_after, unmarked
from gpuonnx.providers.ort.profile.node_mapping import COPIES
from gpuonnx.providers.ort.profile.taken_path import Inlined, TakenPath
from gpuonnx.runtime.profiling.data import UNKNOWN, CompiledCall, Measurement, NodeRun

Assignment = Sequence[tuple[str, Sequence[str]]]  # for each partition, its provider and the names of its nodes

_UNLISTED = "onnxruntime removes, merges or replaces it before it makes partitions, so none lists it"


@dataclass(frozen=True)
class _Step:
    event: KernelEvent
    scope: str
    is_compiled: bool
    members: list[Node]  # of the flat graph


class CompiledRun:
    def __init__(
        self,
        graph: Graph,
        by_name: Mapping[str, Node],
        assignment: Assignment,
        run: GraphEvent,
        reasons: Mapping[str, str],
    ) -> None:
        """`by_name` holds the model's nodes under the names that onnxruntime was given."""
        self._by_name, self._reasons, self._origin = by_name, reasons, run.start
        self._partitions: dict[str, list[Sequence[str]]] = defaultdict(list)
        for provider, names in assignment:
            self._partitions[provider].append(names)
        self._listed = {name for _, names in assignment for name in names}
        self._left = {by_name[name]: name for names in self._partitions[CPU] for name in names if name in by_name}
        self._steps: list[_Step] = []
        self._owners: dict[str, int] = {}  # for each node's path, the step that runs it
        self._on_cpu: dict[str, str] = {}  # for the path of each node that was left to the CPU, its given name
        self._entered: set[str] = set()
        self.closed: set[str] = set()  # the op types of nodes whose bodies ran, but cannot be shown
        main = Inlined.main(graph)
        self._follow(main, run)
        self._taken = TakenPath(main)

    def _follow(self, body: Inlined, run: GraphEvent) -> None:
        assert body.graph is not None
        body.first = len(self._steps)
        self._on_cpu |= {body.path + node.name: self._left[node] for node in body.graph.nodes if node in self._left}
        for event in (event for event in run.nodes if event.op_type not in COPIES):
            own = [node for node in self._nodes_of(event) if body.graph.nodes_by_name.get(node.name) is node]
            if event.bodies and not (own and self._enter(body, own[0], event)):
                self.closed.add(event.op_type)
            for node in own:
                self._owners.setdefault(body.path + node.name, len(self._steps))
            self._steps.append(_Step(event, body.path, self._partition(event) is not None, []))

    def _partition(self, event: KernelEvent) -> Sequence[str] | None:
        """A compiled node's name is its provider, its op type and a number that counts the compiled partitions."""
        found = re.fullmatch(re.escape(f"{event.provider}_{event.op_type}_") + r"(\d+)", event.name)
        if not found:
            return None
        partitions, number = self._partitions[event.provider], int(found[1])
        return partitions[number] if number < len(partitions) else ()

    def _nodes_of(self, event: KernelEvent) -> list[Node]:
        """A node that is listed under its own name is never guessed to be elsewhere, from a name that extends it."""
        names, found = self._partition(event), []
        for name in [event.name] if names is None else names:
            node = named_after(name, self._by_name)
            if node and (name in self._by_name or not self._is_listed(node, event)):
                found.append(node)
        return found

    def _is_listed(self, node: Node, event: KernelEvent) -> bool:
        return node.name in self._listed and (event.on_gpu or node not in self._left)

    def _enter(self, outer: Inlined, node: Node, event: KernelEvent) -> bool:
        """Follow the bodies that ran, if their nodes' names show which those are."""
        if node.operator == "If":
            ran = {own for inner in event.bodies[0].nodes for own in self._nodes_of(inner)}
            keys = [key for key, body in node.bodies.items() if not ran.isdisjoint(body.nodes)]
        else:
            keys = ["body"] * (node.operator in ("Loop", "Scan"))
        if len(keys) != 1:
            return False
        for number, run in enumerate(event.bodies):
            self._follow(outer.enter(node, keys[0], number), run)
        self._entered.add(outer.path + node.name)
        return True

    def fill(self, result: Measurement) -> None:
        result.is_compiled = True
        unowned = self._place_nodes()
        result.nodes += unowned[-1]
        for at, step in enumerate(self._steps):
            first, event = len(result.nodes), step.event
            result.nodes += self._rows(step, at)
            if step.is_compiled:
                result.compiled.append(CompiledCall(first, len(result.nodes) - 1, event.seconds, event.output_bytes))
            result.nodes += unowned[at]

    def _place_nodes(self) -> Mapping[int, list[NodeRun]]:
        """Give each step its members. Returns rows for the other nodes, by the step that they follow, or -1."""
        taken, unowned = self._taken, defaultdict(list)
        after: dict[str, int] = {}
        fed = {declared.name for declared in taken.graph.inputs}
        for node in taken.graph.nodes:
            if node.name in self._owners:
                after[node.name] = self._owners[node.name]
                self._steps[after[node.name]].members.append(node)
                continue
            sources = (taken.graph.producers[name].name for name in node.reads if name in taken.graph.producers)
            at = max([taken.earliest[node.name] - 1, *(after[name] for name in sources)])
            row = NodeRun(node.name, node.op_type, "host", _UNLISTED, node.reads, node.outputs)
            if node.name in taken.on_host:
                row.reason = BY_DESIGN
            elif node.name in self._on_cpu:  # it was fused there, so it has no event of its own
                why = reason_for(self._on_cpu[node.name], node.op_type, self._reasons)
                row.placement, row.reason, row.cpu = "cpu", with_facts(why, (), [node.opset]), UNKNOWN
                at = next((i for i in range(max(at, 0), len(self._steps)) if not self._steps[i].event.on_gpu), at)
            else:
                row.is_exit = any(name in taken.graph.producers or name in fed for name in node.reads)
            after[node.name] = at
            unowned[at].append(row)
        return unowned

    def _rows(self, step: _Step, at: int) -> list[NodeRun]:
        event, name = step.event, unmarked(step.event.name)
        rows = [NodeRun(node.name, node.op_type, "gpu", "", node.reads, node.outputs) for node in step.members]
        for row in rows:
            if step.is_compiled:
                row.ran_as = event.op_type
            elif (row.name, row.op_type) != (step.scope + name, event.op_type):
                row.ran_as = f"{event.op_type} {name}"
        label = event.op_type if step.is_compiled else name
        rows = rows or [NodeRun(f"{step.scope}({label or at})", event.op_type, "gpu", "", (), ())]
        row = rows[0]
        if event.on_gpu and row.name in self._entered:
            row.placement, row.reason, row.is_exit = "host", ENTERED, True
        elif event.on_gpu:
            for row in rows:
                row.gpu = row.cpu = row.compile = UNKNOWN
        else:
            why = reason_for(event.name, event.op_type, self._reasons)
            dtypes, opsets = [tensor.dtype for tensor in event.inputs], [node.opset for node in step.members]
            is_host = row.name in self._taken.on_host or why == BY_DESIGN
            row.placement, row.reason = ("host", BY_DESIGN) if is_host else ("cpu", with_facts(why, dtypes, opsets))
            row.start, row.cpu, row.result = event.start - self._origin, event.own_seconds, event.result
            row.end = row.start + row.cpu
        return rows
