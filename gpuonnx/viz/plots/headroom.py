"""Each tensor's largest value against float16's range."""

from collections.abc import Collection, Sequence

import numpy as np

from gpuonnx.fixes.float16.ranges import LARGEST, SMALLEST, Range
from gpuonnx.viz.plots.style import BLUE, GREEN, GREY, RED, ShownFigure, add_legend, canvas, short

_Y_MIN, _Y_MAX = 1e-12, 1e9  # a mask of -3.4e38 would flatten the rest


def headroom_figure(ranges: Sequence[Range], keep: Collection[str]) -> ShownFigure:
    shown = [each for each in ranges if each.largest]
    places, heights = np.arange(len(shown)), np.clip([each.largest for each in shown], _Y_MIN, _Y_MAX)
    figure, axes = canvas("Headroom against float16", height=3.8, left=0.1)
    axes.set(yscale="log", xlabel="float32 tensors, in running order", ylabel="largest magnitude")
    axes.axhspan(SMALLEST, LARGEST, color=GREEN, alpha=0.1, linewidth=0, label="float16's range")
    size = float(np.clip(500 / (len(shown) + 1), 2.5, 6))
    series = [
        ("activation or input", [r.status == "fits" and r.kind != "constant" for r in shown], "o", BLUE, size),
        ("constant", [r.status == "fits" and r.kind == "constant" for r in shown], "s", GREY, size),
        ("does not fit", [r.status != "fits" for r in shown], "X", RED, 8),
    ]
    for label, chosen, marker, colour, width in series:
        if any(chosen):
            axes.plot(places[chosen], heights[chosen], marker, color=colour, markersize=width, label=label)
    if any(kept := [each.kind == "activation" and each.node in keep for each in shown]):
        axes.plot(places[kept], heights[kept], "o", color="black", fillstyle="none", ms=13, label="kept in float32")
    unfit = [at for at in places if shown[at].status != "fits"]
    fitting = [at for at in places if shown[at].status == "fits"]
    first_unfit = sorted(unfit, key=lambda at: not kept[at])[:1]
    tightest = sorted(fitting, key=lambda at: shown[at].headroom)[:1]
    for corner, at in enumerate(sorted(first_unfit + tightest)):
        axes.annotate(
            f"{short(shown[at].tensor)}: {shown[at].largest:.3g}",
            (at, heights[at]),
            ((0.01, 0.99)[corner], 0.99),  # in the two corners, so that their lines never cross
            textcoords="axes fraction",
            ha=("left", "right")[corner],
            va="top",
            fontsize=9,
            arrowprops={"arrowstyle": "-", "color": "#666666", "linewidth": 0.7, "relpos": (0.5, 0)},
            parse_math=False,
            usetex=False,
        )
    axes.set_ylim(_Y_MIN / 10, _Y_MAX * 1e4)
    ticks = {_Y_MIN: "≤1e-12", SMALLEST: "6e-8", 1e-4: "1e-4", 1.0: "1", LARGEST: "65,504", _Y_MAX: "≥1e9"}
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.minorticks_off()
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    add_legend(figure, axes)
    return figure
