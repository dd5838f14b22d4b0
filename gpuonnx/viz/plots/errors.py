"""Own and total error along the graph."""

import io
import math
import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.text import printable

_LOWEST, _HIGHEST = -9, 12  # powers of ten
_FLOOR = 10.0**_LOWEST
_MAX_LABELS = 3
_LONGEST_LABEL = 48


class ShownFigure(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")  # a node's name may be in any script
            self.savefig(picture, format="png", dpi=100, facecolor="white")
        return picture.getvalue()


def error_figure(judgements: Sequence[NodeVerdict]) -> ShownFigure:
    data = [done for done in judgements if done.step.placement != "host" or done.verdict in CULPRITS]
    own, total, ratio = (
        np.array([getattr(done, name) for done in data]) for name in ("own_error", "total_error", "bound_ratio")
    )
    with np.errstate(all="ignore"):
        bound = np.where(own / ratio > 0, own / ratio, np.nan)
    measured = np.concatenate([own, total])
    highest = min(math.ceil(math.log10(measured[np.isfinite(measured)].max(initial=1e-3))), _HIGHEST)
    ticks = {10.0**power: f"1e{power}" for power in range(_LOWEST, highest + 1, 3)} | {_FLOOR: f"≤1e{_LOWEST}"}
    culprits = [at for at, done in enumerate(data) if done.verdict in CULPRITS]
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
        total, color="#E69F00", drawstyle="steps-mid", linewidth=size / 3, label="total: against a CPU reference run"
    )
    axes.plot(own, "o", color="#0072B2", markersize=size, label="own: on the node's real inputs")
    axes.plot(bound, "_", color="#666666", markersize=2 * size, label="bound")
    heights = np.nan_to_num(own[culprits], nan=ceiling)
    if culprits:
        axes.plot(culprits, heights, "X", color="#D55E00", markersize=11, label="culprit")
    for rank, (at, height) in enumerate(zip(culprits[:_MAX_LABELS], heights, strict=False)):
        name, is_left = printable(data[at].step.node.name).replace("\n", "\\n"), at < len(data) / 2
        axes.annotate(
            name if len(name) <= _LONGEST_LABEL else f"…{name[-_LONGEST_LABEL:]}",
            (at, height),
            (at, 0.96 - 0.08 * rank),  # each on a line of its own, above the data
            textcoords=("data", "axes fraction"),
            ha="left" if is_left else "right",
            va="top",
            arrowprops={"arrowstyle": "-", "color": "#D55E00", "relpos": (0 if is_left else 1, 0)},
            parse_math=False,
            usetex=False,
        )
    headroom = 0.05 + 0.13 * min(len(culprits), _MAX_LABELS)
    axes.set_ylim(_FLOOR / 3, ceiling * (ceiling / _FLOOR) ** headroom)
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.minorticks_off()
    figure.legend(loc="upper center", ncols=4, frameon=False)
    return figure
