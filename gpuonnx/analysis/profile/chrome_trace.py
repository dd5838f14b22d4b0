"""A profiled run in Chrome's trace format, which Perfetto opens."""

import math
from typing import Any

from gpuonnx.runtime.profiling.data import Measurement

_LANES = ("CPU", "GPU", "transfers")


def chrome_trace(run: Measurement) -> dict[str, Any]:
    """A time that is not known has no event."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": at, "args": {"name": lane}}
        for at, lane in enumerate(_LANES)
    ]

    def add(lane: str, name: str, category: str, start: float, seconds: float, **facts: Any) -> None:
        if not math.isnan(start + seconds):
            where = {"pid": 0, "tid": _LANES.index(lane), "ts": 1e6 * start, "dur": 1e6 * seconds}
            events.append({"ph": "X", "name": name, "cat": category, **where, "args": facts})

    for node in run.nodes:
        facts = {"placement": node.placement, "reason": node.reason}
        add("CPU", node.name, node.op_type, node.start, node.end - node.start, **facts)
        for timed in node.passes:
            add("GPU", node.name, timed.work.op_type, timed.start, timed.seconds, workgroups=timed.work.workgroups)
    for transfer in run.transfers:
        add("transfers", transfer.tensor, transfer.direction, transfer.start, transfer.seconds, bytes=transfer.nbytes)
    return {"traceEvents": events, "otherData": {"provider": run.provider, "device": run.device, "notes": run.notes}}
