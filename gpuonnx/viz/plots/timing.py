"""Plots of where a run's time goes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuonnx.analysis.profile.timeline import lanes
from gpuonnx.runtime.profiling.data import Measurement
from gpuonnx.viz.plots.style import BLUE, GREEN, GREY, ORANGE, RED, SKY, ShownFigure, add_legend, canvas, label_rows

# The lane, colour and label of each kind of bar. Later ones are drawn over earlier ones.
_BARS = {
    "host": (0, GREY, "shapes"),
    "driving": (0, SKY, "driving the GPU"),
    "cpu": (0, ORANGE, "on the CPU"),
    "upload": (1, GREEN, "upload"),
    "download": (1, RED, "download"),
    "gpu": (2, BLUE, "on the GPU"),
}
_TIMES = {"gpu_ms": (BLUE, "GPU"), "cpu_ms": (ORANGE, "CPU"), "transfer_ms": (RED, "copies")}
_MAX_ROWS = 14


def lane_figure(run: Measurement) -> ShownFigure:
    figure, axes = canvas(f"Where the run goes, on {run.provider}", 2.8)
    label, bars = lanes(run)
    for kind, (lane, colour, name) in _BARS.items():
        if spans := [(bar.start, bar.width) for bar in bars if bar.kind == kind]:
            extent = {"upload": (lane, 0.35), "download": (lane - 0.35, 0.35)}.get(kind, (lane - 0.35, 0.7))
            axes.broken_barh(
                spans, extent, color=colour, linewidth=0 if kind in ("host", "driving") else 0.4, label=name
            )
    label_rows(axes, ["CPU", "copies", "GPU"])
    axes.set(xlabel=label, xmargin=0.01)
    add_legend(figure, axes)
    return figure


def time_figure(rows: Sequence[Mapping[str, Any]], column: str, run: Measurement) -> ShownFigure:
    caveat = "" if run.has_gpu_time else f": {run.provider} gives no GPU time, so only the CPU's is shown"
    shown = rows[:_MAX_ROWS]
    longest = max((len(row[column]) for row in shown), default=0)
    figure, axes = canvas(f"Time by {column.replace('_', ' ')}{caveat}", 4.2, min(0.36, 0.1 + longest / 130))
    left = np.zeros(len(shown))
    for name, (colour, label) in _TIMES.items():
        widths = np.nan_to_num([row[name] for row in shown])
        if widths.any():
            axes.barh(range(len(shown)), widths, left=left, color=colour, label=label)
        left += widths
    label_rows(axes, [f"{row[column]} ({row['nodes']:,})" for row in shown])
    axes.set_xlabel("ms, without compiling")
    add_legend(figure, axes)
    return figure
