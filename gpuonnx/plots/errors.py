"""Own and total error along the graph."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from gpuonnx.analysis.judge import CULPRITS, Judgement
from gpuonnx.text import printable

_FLOOR = 1e-9
_MOST_LABELS = 3


def error_figure(judgements: Sequence[Judgement]) -> Figure:
    data = [judgement for judgement in judgements if judgement.step.placement != "host"]
    own, total = (np.array([getattr(done, name) for done in data]) for name in ("own_error", "total_error"))
    finite = np.concatenate([own, total])
    ceiling = 10 * max(1e-3, finite[np.isfinite(finite)].max(initial=0))
    own, total = np.clip(own, _FLOOR, ceiling), np.clip(total, _FLOOR, ceiling)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.add_subplot(yscale="log", xlabel="data nodes, in running order", ylabel="relative error")
    axes.plot(total, color="#E69F00", drawstyle="steps-mid", label="total: against a pure CPU run")
    axes.plot(own, "o", color="#0072B2", markersize=4, label="own: on the node's real inputs")
    culprits = [at for at, done in enumerate(data) if done.verdict in CULPRITS]
    heights = np.nan_to_num(own[culprits], nan=ceiling)
    if culprits:
        axes.plot(culprits, heights, "X", color="#D55E00", markersize=11, label="culprit")
    for at, height in zip(culprits[:_MOST_LABELS], heights, strict=False):
        label, side = printable(data[at].step.node.name)[-40:], 1 if at < len(data) / 2 else -1
        align = "left" if side > 0 else "right"
        axes.annotate(label, (at, height), (8 * side, 6), textcoords="offset points", ha=align, parse_math=False)
    axes.set_ylim(_FLOOR / 3, ceiling * 5)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
