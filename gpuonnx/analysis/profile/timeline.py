"""A profiled run's CPU, GPU and transfer tracks: as bars for the figure and the widget, and as a Chrome trace."""

import math
from typing import Any, NamedTuple

from gpuonnx.runtime.profiling.data import Measurement

_LANES = ("CPU", "GPU", "transfers")


class Bar(NamedTuple):
    kind: str  # a placement; "driving" for the host's part in a GPU node; "removed"; "upload" or "download"
    position: int
    start: float
    width: float


def lanes(run: Measurement) -> tuple[str, list[Bar]]:
    """The axis's label, and the bars, one for each node first. Without true GPU times, time would mislead."""
    if not run.has_gpu_time:
        kinds = ["removed" if n.placement == "host" and math.isnan(n.start) else n.placement for n in run.nodes]
        bars = [Bar(kind, at, at, 1) for at, kind in enumerate(kinds)]
        for copy in run.transfers:
            bars.append(Bar(copy.direction, copy.position, copy.position - 0.3 * (copy.direction == "download"), 0.3))
        return "nodes in running order (no GPU time is known)", bars
    bars, end = [], 0.0
    for at, node in enumerate(run.nodes):
        # A node that is fused, optimized away or only holds a body has no time of its own.
        start, end = (end, end) if math.isnan(node.start + node.end) else (node.start, node.end)
        bars.append(Bar("driving" if node.placement == "gpu" else node.placement, at, 1e3 * start, 1e3 * (end - start)))
    for at, node in enumerate(run.nodes):
        bars += [Bar("gpu", at, 1e3 * timed.start, 1e3 * timed.seconds) for timed in node.passes]
    bars += [Bar(copy.direction, copy.position, 1e3 * copy.start, 1e3 * copy.seconds) for copy in run.transfers]
    label = "ms" if run.is_optimized else "ms, waiting for the GPU after each node"
    return label, [bar for bar in bars if not math.isnan(bar.start + bar.width)]


def chrome_trace(run: Measurement) -> dict[str, Any]:
    """In Chrome's trace format, which Perfetto opens. An unknown time has no event."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": at, "args": {"name": lane}}
        for at, lane in enumerate(_LANES)
    ]

    def add(lane: str, name: str, category: str, start: float, seconds: float, **facts: Any) -> None:
        if not math.isnan(start + seconds):
            where = {"pid": 0, "tid": _LANES.index(lane), "ts": 1e6 * start, "dur": 1e6 * seconds}
            events.append({"ph": "X", "name": name, "cat": category, **where, "args": facts})

    for node in run.nodes:
        facts: dict[str, Any] = {"placement": node.placement, "reason": node.reason}
        add("CPU", node.name, node.op_type, node.start, node.end - node.start, **facts)
        for timed in node.passes:
            facts = {"workgroups": timed.work.workgroups} | ({"kernel": timed.kernel} if timed.kernel else {})
            add("GPU", node.name, timed.work.op_type, timed.start, timed.seconds, **facts)
    for transfer in run.transfers:
        add("transfers", transfer.tensor, transfer.direction, transfer.start, transfer.seconds, bytes=transfer.nbytes)
    return {"traceEvents": events, "otherData": {"provider": run.provider, "device": run.device, "notes": run.notes}}
