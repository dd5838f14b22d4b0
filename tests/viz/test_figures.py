"""The figures show the numbers of the tables."""

import numpy as np
import pytest

import gpuonnx
from tests.analysis.test_memory import FEEDS, MODEL, T, W, Y
from tests.support.graphs import model_of, op, rand

KIB = 1024


@pytest.fixture(scope="module")
def profile():
    return gpuonnx.Session(MODEL).profile(FEEDS)


def labelled(figure):
    artists, labels = figure.axes[0].get_legend_handles_labels()
    return dict(zip(labels, artists, strict=True))


def every_figure(profile, growth):
    memory = profile.memory()
    plots = [profile.plot, profile.plot_time, lambda: profile.plot_time("scope"), profile.plot_policies, growth.plot]
    return [plot() for plot in [*plots, memory.plot, memory.plot_lifetimes, memory.plot_alive, memory.plot_buckets]]


def test_the_stack_reaches_the_reserved_peak_and_marks_the_live_one(profile):
    memory = profile.memory("ort:dml")
    figure = memory.plot()
    live, waste, idle, peak = labelled(figure).values()
    tops = [layer.get_paths()[0].vertices[:, 1].max() * KIB for layer in (live, waste, idle)]
    assert tops == [W + 2 * Y, W + 3 * 64 * KIB, memory.peak_reserved]
    assert peak.get_xydata().tolist() == [[5.5, (W + 2 * Y) / KIB]]
    assert "ort:dml (simulated)" in figure.texts[0].get_text()


def test_lifetimes_lanes_and_bars(profile):
    memory = profile.memory()
    boxes = [path.vertices for path in labelled(memory.plot_lifetimes())["activation"].get_paths()]
    assert [(box[:, 0].min(), box[:, 0].max()) for box in boxes] == [(0, 4), (2, 4), (3, 5), (4, 6)]
    assert [bar.get_width() * KIB for bar in labelled(memory.plot_alive("Sub_c"))["activation"]] == [T] * 3
    assert [bar.get_height() for bar in labelled(memory.plot_buckets())["new buffer"]] == [3, 2]
    assert [bar.get_width() * KIB for bar in profile.plot_policies().axes[0].patches] == list(
        profile.policies().peak_reserved
    )
    passes = [np.ptp(path.vertices[:, 0]) for path in labelled(profile.plot())["on the GPU"].get_paths()]
    assert passes == pytest.approx(list(profile.passes.gpu_ms))


@pytest.mark.parametrize("provider", ["wgpu", "cpu"])
def test_every_figure_is_drawn_with_names_that_look_like_formulas(provider):
    feeds, name = {"x": rand(0, 3)}, "$\\frac$/$\\frac$"
    node = op("Neg", "x", name)
    node.name = name
    session = gpuonnx.Session(model_of([node, op("Shape", name, "y")], feeds), provider)
    for figure in every_figure(session.profile(feeds), session.growth([feeds])):
        assert figure._repr_png_().startswith(b"\x89PNG")
