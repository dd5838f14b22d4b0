"""Plots of GPU memory."""

from collections.abc import Sequence

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator

from gpuonnx.analysis.profile.usage import Usage
from gpuonnx.runtime.profiling.data import Allocation
from gpuonnx.text import count, size_text
from gpuonnx.viz.plots.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    ShownFigure,
    add_legend,
    canvas,
    label_rows,
    short,
    unit_for,
)

_KINDS = {"input": GREEN, "activation": BLUE, "scratch": RED, "staging": PURPLE}
_ORDER = "nodes, in running order"
_MAX_ROWS = 14


def usage_figure(usage: Usage, names: Sequence[str]) -> ShownFigure:
    figure, axes = canvas(f"GPU memory along the run: {usage.label}")
    unit, unit_name = unit_for(usage.peak_reserved)
    stacks = np.vstack([usage.by_position, usage.by_position[-1:]]).T / unit
    labels = ["live", "rounding waste", "idle in the pool"]
    axes.stackplot(np.arange(usage.positions + 1), stacks, labels=labels, colors=[BLUE, ORANGE, GREY], step="post")
    peak = f"peak: {size_text(usage.peak_live)} at {short(names[usage.peak_position])}"
    axes.plot(usage.peak_position + 0.5, usage.peak_live / unit, "v", color=RED, markersize=9, label=peak)
    floor = usage.baseline
    axes.set_ylim(floor / unit, (floor + 1.08 * (usage.peak_reserved - floor) or 1) / unit)
    axes.set(xlim=(0, 1.01 * usage.positions), xlabel=_ORDER, ylabel=_from_baseline(usage, unit_name))
    axes.ticklabel_format(useOffset=False)
    add_legend(figure, axes)
    return figure


def _from_baseline(usage: Usage, unit_name: str) -> str:
    return f"{unit_name}, from the weights up" if usage.baseline else unit_name


def lifetime_figure(usage: Usage) -> ShownFigure:
    """Rows are equally tall, or a few large buffers would hide all the others."""
    figure, axes = canvas(f"Lifetimes, a row for each run-time buffer: {usage.label}", 4.4, 0.1)
    sizes = {each.buffer: each.reserved for each in usage.requests}
    rows = {buffer: row for row, buffer in enumerate(sorted(sizes, key=sizes.__getitem__))}
    for kind, colour in _KINDS.items():
        spans = [(h.birth, h.death + 1, rows[h.buffer]) for h in usage.requests if h.kind == kind]
        if boxes := [[(start, y - 0.4), (end, y - 0.4), (end, y + 0.4), (start, y + 0.4)] for start, end, y in spans]:
            edge = "white" if usage.positions < 200 else colour
            axes.add_collection(PolyCollection(boxes, facecolor=colour, edgecolor=edge, linewidth=0.4, label=kind))
    axes.axvline(usage.peak_position + 0.5, color="black", linestyle=":", linewidth=1, label="peak")
    labelled = list(rows)[:: -(len(rows) // _MAX_ROWS + 1)]
    axes.set_yticks(
        [rows[buffer] for buffer in labelled], [size_text(sizes[buffer]) for buffer in labelled], fontsize=9
    )
    axes.set(xlim=(0, 1.01 * usage.positions), ylim=(-0.6, max(len(rows), 1) - 0.4), xlabel=_ORDER)
    add_legend(figure, axes)
    return figure


def alive_figure(alive: Sequence[Allocation], node: str, label: str) -> ShownFigure:
    """Weights are the same at every node, so only their sum is shown."""
    others = [each for each in alive if each.kind != "weight"]
    shown, total = others[:_MAX_ROWS], sum(each.requested for each in others)
    figure, axes = canvas(f"Alive at {short(node)}: {label}", 1.5 + 0.2 * len(shown), 0.34)
    unit, unit_name = unit_for(max((each.requested for each in shown), default=0))
    for kind, colour in _KINDS.items():
        if places := [at for at, each in enumerate(shown) if each.kind == kind]:
            bars = axes.barh(places, [shown[at].requested / unit for at in places], color=colour, label=kind)
            axes.bar_label(bars, [size_text(shown[at].requested) for at in places], padding=3, fontsize=8)
    label_rows(axes, [each.tensor for each in shown])
    weights = size_text(sum(each.requested for each in alive) - total)
    sums = f"{size_text(total)} in {count(len(others), 'tensor')}, beside {weights} of weights"
    axes.set(xlabel=f"{unit_name} ({sums})", xmargin=0.12)
    add_legend(figure, axes)
    return figure


def bucket_figure(usage: Usage) -> ShownFigure:
    rows = usage.buckets()
    figure, axes = canvas(f"Bucket use, with a hit rate of {usage.hit_rate:.0%}: {usage.label}", 3.8)
    figure.subplots_adjust(bottom=0.24)
    places, hits = range(len(rows)), [row["hits"] for row in rows]
    axes.bar(places, hits, color=BLUE, label="served by the pool")
    axes.bar(places, [row["requests"] - row["hits"] for row in rows], bottom=hits, color=ORANGE, label="new buffer")
    every = len(rows) // 36 + 1
    axes.set_yscale("symlog" if max(hits, default=0) > 300 else "linear")
    axes.set_xticks(places[::every], [size_text(row["size"]) for row in rows[::every]], rotation=90, fontsize=8)
    axes.set_ylabel("requests")
    add_legend(figure, axes)
    return figure


def policy_figure(usages: Sequence[Usage]) -> ShownFigure:
    figure, axes = canvas("Peak GPU memory reserved under each policy", 2.9, 0.24)
    unit, unit_name = unit_for(max(usage.peak_reserved for usage in usages))
    colours = [GREY if usage.simulated else BLUE for usage in usages]
    bars = axes.barh(range(len(usages)), [usage.peak_reserved / unit for usage in usages], color=colours)
    axes.bar_label(bars, [f"{size_text(u.peak_reserved)}, {u.created:,} new buffers" for u in usages], padding=4)
    floor = usages[0].peak_live
    axes.axvline(floor / unit, color=RED, label=f"the floor: {size_text(floor)} live at the peak")
    axes.set_yticks(range(len(usages)), [usage.label.replace(", ", ",\n") for usage in usages], fontsize=8)
    left, most = usages[0].baseline, max(usage.peak_reserved for usage in usages)
    axes.set_xlim(left / unit, (left + 1.5 * (most - left) or 1) / unit)
    axes.set(xlabel=_from_baseline(usages[0], unit_name), ylim=(len(usages) - 0.4, -0.6))
    axes.ticklabel_format(axis="x", useOffset=False)
    add_legend(figure, axes)
    return figure


def growth_figure(policies: Sequence[Sequence[Usage]]) -> ShownFigure:
    figure, axes = canvas("Peak GPU memory reserved in each run")
    unit, unit_name = unit_for(max(usage.peak_reserved for series in policies for usage in series))
    rounding = [series for series in policies if not series[0].label.startswith("exact")]  # that is the floor itself
    for series, colour in zip(rounding, [BLUE, ORANGE, GREEN, PURPLE], strict=True):
        style = ".--" if series[0].simulated else ".-"
        axes.plot([usage.peak_reserved / unit for usage in series], style, color=colour, label=series[0].label)
    axes.plot([usage.peak_live / unit for usage in policies[0]], ".-", color=GREY, label="live")
    axes.set(xlabel="run", ylabel=unit_name)
    axes.ticklabel_format(useOffset=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, axes)
    return figure
