"""A profiled run as rows: its nodes, its partitions, the copies between CPU and GPU, and what they cost."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from gpuonnx.runtime.profiling.data import UNKNOWN, Measurement, NodeRun, Transfer
from gpuonnx.text import count, size_text, time_text

Row = dict[str, Any]
OUTPUTS = "(outputs)"  # the position after the last node, where the outputs are read back
_EACH_RUN = ("gpu_ms", "cpu_ms", "transfer_ms")
TIMES = (*_EACH_RUN, "compile_ms")


class Breakdown:
    def __init__(self, run: Measurement) -> None:
        self.run = run
        self._unseen_copies = UNKNOWN if run.is_compiled else 0.0  # their time
        self.producers = {name: at for at, node in enumerate(run.nodes) for name in node.outputs if name}
        self.readers: dict[str, list[int]] = defaultdict(list)
        for at, node in enumerate(run.nodes):
            for name in dict.fromkeys(node.reads):
                self.readers[name].append(at)

    def name_at(self, position: int) -> str:
        return self.run.nodes[position].name if position < len(self.run.nodes) else OUTPUTS

    @cached_property
    def partition_members(self) -> list[list[int]]:
        """The positions in each partition. Shape arithmetic belongs to none, and splits none."""
        nodes = self.run.nodes
        calls = {at: call for call in self.run.compiled for at in range(call.first, call.last + 1)}
        data = [at for at, node in enumerate(nodes) if node.placement != "host"]
        return [list(group) for _, group in groupby(data, lambda at: (nodes[at].placement, calls.get(at)))]

    @cached_property
    def nodes(self) -> list[Row]:
        partition = {at: number for number, members in enumerate(self.partition_members) for at in members}
        copying: dict[int, float] = defaultdict(lambda: self._unseen_copies)
        for transfer, (_, blamed) in zip(self.run.transfers, self.causes, strict=True):
            at = transfer.position if blamed is None else blamed
            if at == len(self.run.nodes):  # an output's download counts towards the node that made it
                at = self._producer(transfer.tensor, at - 1)
            copying[at] += transfer.seconds
        return [
            {
                "node": node.name,
                "op_type": node.op_type,
                "placement": node.placement,
                "reason": node.reason,
                "partition": partition.get(at),
                "gpu_ms": 1e3 * node.gpu,
                "cpu_ms": 1e3 * node.cpu,
                "transfer_ms": 1e3 * copying[at],
                "compile_ms": 1e3 * node.compile,
                "passes": len(node.passes),
                "scratch_bytes": sum(scratch.nbytes for scratch in node.scratch),
                "ran_as": node.ran_as,
            }
            for at, node in enumerate(self.run.nodes)
        ]

    def _producer(self, name: str, otherwise: int) -> int:
        """A node with a body only passes on its body's result."""
        while name in self.producers and (node := self.run.nodes[self.producers[name]]).is_exit:
            name = node.reads[node.outputs.index(name)]
        return self.producers.get(name, otherwise)

    @cached_property
    def partitions(self) -> list[Row]:
        calls = {call.first: call for call in self.run.compiled}
        return [
            {
                "partition": number,
                "placement": self.run.nodes[members[0]].placement,
                "nodes": len(members),
                "first": self.name_at(members[0]),
                "last": self.name_at(members[-1]),
                **_sums([self.nodes[at] for at in members]),
                "call_ms": 1e3 * call.seconds if (call := calls.get(members[0])) else UNKNOWN,
                "output_bytes": call.output_bytes if call else None,
            }
            for number, members in enumerate(self.partition_members)
        ]

    @cached_property
    def causes(self) -> list[tuple[str, int | None]]:
        """Why each transfer is made, and the position of the fallback that is to blame, if one is."""
        return [self._cause(transfer) for transfer in self.run.transfers]

    def _cause(self, transfer: Transfer) -> tuple[str, int | None]:
        nodes, name = self.run.nodes, transfer.tensor
        if transfer.host_side is not None:
            involved = list(transfer.host_side)
        elif transfer.direction == "upload":
            if name not in self.producers:
                return "input" if name in self.run.inputs else "parameter", None
            involved = [self._producer(name, -1)]
            if involved == [-1]:
                return "input", None
        elif transfer.position == len(nodes) or not self.run.has_pool_log:
            return "output", None
        else:
            involved = [transfer.position]  # a download is made when it is needed, and no earlier
        blamed = next((at for at in involved if nodes[at].placement == "cpu"), None)
        return ("parameter", None) if blamed is None else ("fallback", blamed)

    @cached_property
    def transfers(self) -> list[Row]:
        return [
            {
                "tensor": transfer.tensor,
                "direction": transfer.direction,
                "bytes": transfer.nbytes,
                "ms": 1e3 * transfer.seconds,
                "node": self.name_at(transfer.position),
                "cause": cause,
                "fallback": "" if blamed is None else self.name_at(blamed),
            }
            for transfer, (cause, blamed) in zip(self.run.transfers, self.causes, strict=True)
        ]

    @cached_property
    def fallbacks(self) -> list[Row]:
        """Costliest first: by time where copies are timed, else by the bytes copied, or else by their number."""
        nodes = self.run.nodes
        groups: dict[tuple[str, str], list[int]] = defaultdict(list)
        for at, node in enumerate(nodes):
            if node.placement == "cpu" and not self.run.is_cpu_only:
                groups[node.op_type, node.reason].append(at)
        caused = defaultdict(list)
        for transfer, (_, blamed) in zip(self.run.transfers, self.causes, strict=True):
            caused[blamed].append(transfer)
        rows: list[Row] = []
        for (op_type, reason), group in groups.items():
            copies = [transfer for at in group for transfer in caused[at]]
            rows.append(
                {
                    "op_type": op_type,
                    "nodes": len(group),
                    "copies": len(copies),
                    "bytes": sum(transfer.nbytes for transfer in copies),
                    "transfer_ms": 1e3 * sum(transfer.seconds for transfer in copies),
                    "cpu_ms": 1e3 * sum(nodes[at].cpu for at in group),
                    "reason": reason,
                    "first": nodes[group[0]].name,
                }
            )
        if self.run.is_compiled:
            unknown = {"copies": None, "bytes": None, "transfer_ms": UNKNOWN}
            return sorted((row | unknown for row in rows), key=lambda row: -row["nodes"])
        if any(math.isnan(row["transfer_ms"]) for row in rows):
            return sorted(rows, key=lambda row: (-row["bytes"], -row["copies"]))
        return sorted(rows, key=lambda row: -row["transfer_ms"] - row["cpu_ms"])

    @cached_property
    def passes(self) -> list[Row]:
        return [
            {
                "node": node.name,
                "pass": number,
                "op_type": timed.work.op_type,
                "workgroups": timed.work.workgroups,
                "gpu_ms": 1e3 * timed.seconds,
                "reads": tuple(timed.work.reads.values()),
                "writes": tuple(timed.work.writes.values()),
                "kernel": timed.kernel,
            }
            for node in self.run.nodes
            for number, timed in enumerate(node.passes)
        ]

    @cached_property
    def scratch(self) -> list[Row]:
        return [
            {
                "node": node.name,
                "tensor": s.name,
                "op_type": s.op_type,
                "dtype": s.dtype,
                "shape": s.shape,
                "bytes": s.nbytes,
            }
            for node in self.run.nodes
            for s in node.scratch
        ]

    def outside_partitions(self) -> Row:
        rows = [row for row in self.nodes if row["partition"] is None]
        return {"nodes": len(rows), **_sums(rows)}

    def by_op_type(self) -> list[Row]:
        return self._totals("op_type", lambda node: node.op_type)

    def by_scope(self, depth: int) -> list[Row]:
        return self._totals("scope", lambda node: _scope(node, depth) or "(top)")

    def _totals(self, column: str, key: Callable[[NodeRun], str]) -> list[Row]:
        groups = defaultdict(list)
        for node, row in zip(self.run.nodes, self.nodes, strict=True):
            groups[key(node)].append(row)
        rows = [{column: name, "nodes": len(group), **_sums(group)} for name, group in groups.items()]
        return sorted(rows, key=lambda row: -sum(row[name] for name in _EACH_RUN if not math.isnan(row[name])))

    @property
    def total(self) -> dict[str, float]:
        return _sums(self.nodes) | {"transfer_ms": sum((row["ms"] for row in self.transfers), self._unseen_copies)}


def _scope(node: NodeRun, depth: int) -> str:
    """A number stays with the part before it, so blocks.1.attn has two parts, as /blocks.1/attn/Softmax has."""
    if node.module and not node.name.startswith("/"):
        return ".".join(re.split(r"\.(?!\d+(?:\.|$))", node.module)[:depth])
    return "/".join(node.name.strip("/").split("/")[:-1][:depth])


def _sums(rows: Sequence[Row]) -> Row:
    """A sum with an unknown part is unknown."""
    return {name: sum((row[name] for row in rows), 0.0) for name in TIMES}


def copies_text(number: int) -> str:
    return f"{number:,} {'copy' if number == 1 else 'copies'}"


def compiled_sentence(row: Row) -> str:
    nodes = repr(row["first"]) if row["nodes"] == 1 else f"{row['nodes']:,} nodes, {row['first']!r} to {row['last']!r}"
    call = f"takes {time_text(row['call_ms'])} and returns {size_text(row['output_bytes'])}"
    return f"Partition {row['partition']} is compiled from {nodes}. Its call {call}."


def fallback_sentence(row: Row) -> str:
    if row["copies"] is None:
        return f"{count(row['nodes'], row['op_type'] + ' node')} on the CPU: {row['reason']}"
    causing = f"{count(row['nodes'], row['op_type'] + ' node')} cause{'s' * (row['nodes'] == 1)}"
    return f"{causing} {copies_text(row['copies'])} ({size_text(row['bytes'])}): {row['reason']}"
