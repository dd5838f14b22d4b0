"""Pictures of GPU memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator

from gpuonnx.analysis.memory import Usage
from gpuonnx.plots.errors import ShownFigure
from gpuonnx.plots.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    SKY,
    add_legend,
    canvas,
    label_rows,
    short,
    unit_for,
)
from gpuonnx.text import size_text

_KINDS = {"weight": SKY, "input": GREEN, "activation": BLUE, "scratch": RED, "staging": PURPLE}
_ORDER = "nodes, in running order"
_MOST_ROWS = 14


def usage_figure(usage: Usage, names: Sequence[str]) -> ShownFigure:
    """Weights would flatten all else, so the axis begins above them."""
    figure, axes = canvas(f"GPU memory along the run: {usage.label}")
    unit, unit_name = unit_for(usage.peak_reserved)
    weights = sum(held.requested for held in usage.allocations if held.kind == "weight")
    stacks = np.vstack([usage.by_position, usage.by_position[-1:]]).T / unit
    labels = ["live", "rounding waste", "idle in the pool"]
    axes.stackplot(np.arange(usage.positions + 1), stacks, labels=labels, colors=[BLUE, ORANGE, GREY], step="post")
    peak = f"peak: {size_text(usage.peak_live)} at {short(names[usage.peak_position])}"
    axes.plot(usage.peak_position + 0.5, usage.peak_live / unit, "v", color=RED, markersize=9, label=peak)
    floor = weights if weights > usage.peak_reserved / 2 and weights < usage.peak_reserved else 0
    axes.set_ylim(floor / unit, (floor + 1.08 * (usage.peak_reserved - floor) or 1) / unit)
    axes.set(
        xlim=(0, usage.positions), xlabel=_ORDER, ylabel=f"{unit_name}, from the weights up" if floor else unit_name
    )
    axes.ticklabel_format(useOffset=False)
    add_legend(figure, axes)
    for text in figure.legends[0].get_texts():
        text.set(parse_math=False, usetex=False, fontsize=9)
    return figure


def lifetime_figure(usage: Usage) -> ShownFigure:
    figure, axes = canvas(f"Lifetimes of run-time buffers: {usage.label}", 4.4)
    sizes = {held.buffer: held.reserved for held in usage.requests}
    unit, unit_name = unit_for(sum(sizes.values()))
    ordered = sorted(sizes, key=lambda buffer: -sizes[buffer])
    tops = dict(zip(ordered, np.cumsum([sizes[buffer] for buffer in ordered]), strict=True))
    for kind, colour in _KINDS.items():
        boxes = []
        for held in usage.requests:
            if held.kind == kind:
                low = (tops[held.buffer] - held.reserved) / unit
                high, end = low + held.requested / unit, held.death + 1
                boxes.append([(held.birth, low), (end, low), (end, high), (held.birth, high)])
        if boxes:
            edge = "white" if usage.positions < 200 else colour
            axes.add_collection(PolyCollection(boxes, facecolor=colour, edgecolor=edge, linewidth=0.4, label=kind))
    axes.axvline(usage.peak_position + 0.5, color="black", linestyle=":", linewidth=1, label="peak")
    axes.set(xlim=(0, usage.positions), ylim=(0, sum(sizes.values()) / unit or 1), xlabel=_ORDER)
    axes.set_ylabel(f"buffers, stacked by size ({unit_name})")
    add_legend(figure, axes)
    return figure


def alive_figure(rows: Sequence[Mapping[Any, Any]], node: str, label: str) -> ShownFigure:
    total, shown = size_text(sum(row["requested"] for row in rows)), rows[:_MOST_ROWS]
    figure, axes = canvas(f"Largest of the {total} alive at {short(node)}: {label}", 4.2, 0.34)
    unit, unit_name = unit_for(max((row["requested"] for row in rows), default=0))
    for kind, colour in _KINDS.items():
        if places := [at for at, row in enumerate(shown) if row["kind"] == kind]:
            bars = axes.barh(places, [shown[at]["requested"] / unit for at in places], color=colour, label=kind)
            axes.bar_label(bars, [size_text(shown[at]["requested"]) for at in places], padding=3, fontsize=8)
    label_rows(axes, [row["tensor"] for row in shown])
    axes.set(xlabel=unit_name, xmargin=0.12)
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
    axes.set(xlabel=unit_name, xmargin=0.45, ylim=(len(usages) - 0.4, -0.6))
    add_legend(figure, axes)
    return figure


def growth_figure(policies: Sequence[Sequence[Usage]]) -> ShownFigure:
    figure, axes = canvas("Peak GPU memory reserved in each run")
    unit, unit_name = unit_for(max(usage.peak_reserved for series in policies for usage in series))
    for series, colour in zip(policies, [BLUE, ORANGE, GREEN], strict=False):  # the last is the floor itself
        style = ".--" if series[0].simulated else ".-"
        axes.plot([usage.peak_reserved / unit for usage in series], style, color=colour, label=series[0].label)
    axes.plot([usage.peak_live / unit for usage in policies[0]], ".-", color=GREY, label="live")
    axes.set(xlabel="run", ylabel=unit_name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, axes)
    return figure
