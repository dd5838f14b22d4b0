"""Times the profile's pictures on Piper: `uv run python -m benchmarks.profile_pictures`.

Each figure is built and rendered to PNG. The peer is matplotlib drawing one line, in the same run.
"""

import os
import platform
import tempfile
import time
import timeit
from pathlib import Path

import gpuonnx
from gpuonnx.viz.plots.style import ShownFigure
from tests.support.hub import downloaded


def one_line():
    figure = ShownFigure(figsize=(9, 3.4))
    figure.add_subplot().plot([0, 1])
    return figure


def cpu_seconds(work):
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3))


if __name__ == "__main__":
    profile = gpuonnx.Session(downloaded("piper")).profile(dims={"phonemes": 4})
    memory, peer = profile.memory(), cpu_seconds(lambda: one_line()._repr_png_())
    print(f"{platform.platform()}, {os.cpu_count()} cores; {len(profile.nodes):,} nodes; one line: {peer:.2f} CPU s")
    plots = [profile.plot, profile.plot_time, profile.plot_policies]
    for plot in [*plots, memory.plot, memory.plot_lifetimes, memory.plot_alive, memory.plot_buckets]:
        seconds = cpu_seconds(lambda plot=plot: plot()._repr_png_())
        print(f"{plot.__qualname__}: {seconds:.2f} CPU s, {seconds / peer:.1f} times one line")
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "piper.html"
        print(f"to_html: {cpu_seconds(lambda: profile.to_html(page)):.2f} CPU s, {page.stat().st_size / 1e6:.1f} MB")
