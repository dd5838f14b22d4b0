"""The bars of the CPU, transfer and GPU lanes, for both the figure and the widget."""

import math
from typing import NamedTuple

from gpuonnx.runtime.profiling.data import Measurement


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
    kinds = ["driving" if node.placement == "gpu" else node.placement for node in run.nodes]
    bars = [Bar(kinds[at], at, 1e3 * node.start, 1e3 * (node.end - node.start)) for at, node in enumerate(run.nodes)]
    for at, node in enumerate(run.nodes):
        bars += [Bar("gpu", at, 1e3 * timed.start, 1e3 * timed.seconds) for timed in node.passes]
    bars += [Bar(copy.direction, copy.position, 1e3 * copy.start, 1e3 * copy.seconds) for copy in run.transfers]
    return "ms, waiting for the GPU after each node", [bar for bar in bars if not math.isnan(bar.width)]
