"""Own and total SQNR by layer."""

from collections.abc import Sequence

import numpy as np

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict, ranked
from gpuonnx.analysis.two_models.noise import sqnr
from gpuonnx.viz.plots.style import BLUE, ORANGE, RED, ShownFigure, short

_STEP = 20  # dB
_WORST, _BEST, _ROUNDING = -40, 160, 100


def sqnr_figure(layers: Sequence[NodeVerdict]) -> ShownFigure:
    own, total = (np.array([sqnr(getattr(layer, name)) for layer in layers]) for name in ("own_error", "total_error"))
    both = np.concatenate([own, total])
    lossy = both[both < _ROUNDING]
    # Where some layers lose more than rounding, the scale is theirs, and the others sit at its top.
    high = _STEP * (max(lossy.max(), 0) // _STEP + 2) if lossy.size else _BEST
    low = max(_STEP * (lossy.min(initial=0) // _STEP), _WORST) if not np.isneginf(both).any() else _WORST
    own, total = np.clip(own, low, high), np.clip(total, low, high)

    figure = ShownFigure(figsize=(9, 3.4))
    figure.subplots_adjust(left=0.09, right=0.98, bottom=0.15, top=0.88)
    axes = figure.add_subplot(xlabel="layers, in running order", ylabel="SQNR in dB; lower is worse")
    size = float(np.clip(400 / (len(layers) + 1), 3, 5))
    axes.plot(total, color=ORANGE, drawstyle="steps-mid", linewidth=size / 3, label="total: in the candidate's run")
    axes.plot(own, "o", color=BLUE, markersize=size, label="own: on the reference's inputs")
    if culprits := [at for at, layer in enumerate(layers) if layer.verdict in CULPRITS]:
        axes.plot(culprits, own[culprits], "X", color=RED, markersize=9, label="culprit")
        worst = next(at for at in culprits if layers[at] is ranked(layers)[0][0])
        is_left = worst < len(layers) / 2
        axes.annotate(
            short(layers[worst].step.node.name, 48),
            (worst, own[worst]),
            (worst, 0.03),
            textcoords=("data", "axes fraction"),
            ha="left" if is_left else "right",
            arrowprops={"arrowstyle": "-", "color": RED, "relpos": (0 if is_left else 1, 1)},
            parse_math=False,
            usetex=False,
        )
    ticks = np.arange(low, high + 1, _STEP)
    axes.set_ylim(low - (high - low) / 7, high + (high - low) / 20)
    axes.set_yticks(ticks, [f"{'≥' if tick == high else ''}{tick:g}" for tick in ticks.tolist()])
    figure.legend(loc="upper center", ncols=3, frameon=False)
    return figure
