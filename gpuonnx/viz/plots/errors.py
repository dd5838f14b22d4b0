"""Own and total error along the graph."""

import math
from collections.abc import Sequence

import numpy as np

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.viz.plots.style import BLUE, ORANGE, RED, ShownFigure, short

_Y_MIN, _Y_MAX = -9, 12  # powers of ten
_FLOOR = 10.0**_Y_MIN
_MAX_LABELS = 3


def error_figure(judgements: Sequence[NodeVerdict]) -> ShownFigure:
    data = [judged for judged in judgements if judged.step.placement != "host" or judged.verdict in CULPRITS]
    own, total, ratio = (
        np.array([getattr(judged, name) for judged in data]) for name in ("own_error", "total_error", "bound_ratio")
    )
    with np.errstate(all="ignore"):
        bound = np.where(own / ratio > 0, own / ratio, np.nan)
    measured = np.concatenate([own, total])
    highest = min(math.ceil(math.log10(measured[np.isfinite(measured)].max(initial=1e-3))), _Y_MAX)
    ticks = {10.0**power: f"1e{power}" for power in range(_Y_MIN, highest + 1, 3)} | {_FLOOR: f"≤1e{_Y_MIN}"}
    culprits = [at for at, judged in enumerate(data) if judged.verdict in CULPRITS]
    ceiling = 10.0**highest
    if np.isinf(measured).any() or np.isnan(own[culprits]).any():  # a node that failed goes there too
        ticks[ceiling := ceiling * 100] = "Inf"
    own, total, bound = (
        np.where(np.isinf(errors), ceiling, np.clip(errors, _FLOOR, 10.0**highest)) for errors in (own, total, bound)
    )

    figure = ShownFigure(figsize=(9, 3.4))
    figure.subplots_adjust(left=0.09, right=0.98, bottom=0.15, top=0.88)
    axes = figure.add_subplot(yscale="log", xlabel="data nodes, in running order", ylabel="relative error")
    size = float(np.clip(400 / (len(data) + 1), 2, 5))
    axes.plot(
        total, color=ORANGE, drawstyle="steps-mid", linewidth=size / 3, label="total: against a CPU reference run"
    )
    axes.plot(own, "o", color=BLUE, markersize=size, label="own: on the node's real inputs")
    axes.plot(bound, "_", color="#666666", markersize=2 * size, label="bound")
    heights = np.nan_to_num(own[culprits], nan=ceiling)
    if culprits:
        axes.plot(culprits, heights, "X", color=RED, markersize=11, label="culprit")
    for rank, (at, height) in enumerate(zip(culprits[:_MAX_LABELS], heights, strict=False)):
        is_left = at < len(data) / 2
        axes.annotate(
            short(data[at].step.node.name, 48),
            (at, height),
            (at, 0.96 - 0.08 * rank),  # each on a line of its own, above the data
            textcoords=("data", "axes fraction"),
            ha="left" if is_left else "right",
            va="top",
            arrowprops={"arrowstyle": "-", "color": RED, "relpos": (0 if is_left else 1, 0)},
            parse_math=False,
            usetex=False,
        )
    headroom = 0.05 + 0.13 * min(len(culprits), _MAX_LABELS)
    axes.set_ylim(_FLOOR / 3, ceiling * (ceiling / _FLOOR) ** headroom)
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.minorticks_off()
    figure.legend(loc="upper center", ncols=4, frameon=False)
    return figure
