"""Times the explorer in a real JupyterLab: `uv run python -m benchmarks.explorer`.

First paint runs from the start of a cell that holds only `diff`, already computed, until the frame after
the inspector's pictures appear. A click runs from the pointer's release on the error plot until the frame
after the inspector shows that node's tensor. Both are clocked in the page.
"""

import os
import platform
import statistics
import tempfile
from pathlib import Path

from tests.support.hub import downloaded
from tests.viz.driving import Lab, chromium, command, run_cell

KERNELS, REPEATS, CLICKS = 3, 3, 30
# The feeds, and the node that is given a fault so that the explorer opens on a culprit.
MODELS = {
    "minilm": ("None, dims={'sequence_length': 32}", "/encoder/layer.3/attention/self/Softmax"),
    "piper": (
        "{'input': [list(range(1, 33))], 'input_lengths': [32], 'scales': [0.667, 1, 0.8]}",
        "/dp/flows.5/Softmax",
    ),
}

PAINTED = """(old) => new Promise((resolve) => {
    const check = () => {
        const picture = document.querySelector(".gx-heatmap");
        if (!picture || picture === old) return requestAnimationFrame(check);
        requestAnimationFrame(() => resolve(performance.now()));
    };
    check();
})"""
FIRST_PAINT = f"""async () => {{
    jupyterapp.shell.currentWidget.content.activeCellIndex = 1;
    const start = performance.now();
    const running = jupyterapp.commands.execute("notebook:run-cell");
    const end = await ({PAINTED})(null);
    await running;
    return end - start;
}}"""
AWAIT_CLICK = f"""() => {{
    const old = document.querySelector(".gx-heatmap");
    window.clicked = new Promise((resolve) => addEventListener("pointerup", async (event) => {{
        resolve((await ({PAINTED})(old)) - event.timeStamp);
    }}, {{ once: true, capture: true }}));
}}"""


def first_paint(page):
    page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 1")
    command(page, "notebook:clear-cell-output")
    page.locator(".gx-explorer").wait_for(state="detached")
    page.wait_for_timeout(1000)
    return page.evaluate(FIRST_PAINT)


def clicks(page):
    plot = page.locator(".gx-errors")
    width = plot.bounding_box()["width"]
    for turn in range(CLICKS):
        page.evaluate(AWAIT_CLICK)
        plot.click(position={"x": 52 + (width - 68) * turn / (CLICKS - 1), "y": 45})
        yield page.evaluate("clicked")


def measure(browser, lab, name):
    feeds, node = MODELS[name]
    patch = f"{{{node + '_output_0'!r}: lambda y: y * 1.01}}"
    setup = f"import gpuonnx\ndiff = gpuonnx.Session({downloaded(name)!r}).diff({feeds}, patch={patch})"
    times = {"first paint, new page and kernel": [], "first paint, again": [], "click to inspector": []}
    for turn in range(KERNELS):
        lab.write(f"{name}-{turn}.ipynb", setup, "diff", f"diff.to_html('{name}.html')")
        page = browser.new_page(viewport={"width": 1280, "height": 1400})
        lab.open(page, f"{name}-{turn}.ipynb")
        run_cell(page, 0)
        times["first paint, new page and kernel"].append(first_paint(page))
        times["first paint, again"] += [first_paint(page) for _ in range(REPEATS)]
        times["click to inspector"] += clicks(page)
        run_cell(page, 2)
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        page.close()
    for what, values in times.items():
        print(f"{name}: {what}: median {statistics.median(values):.0f} ms, slowest {max(values):.0f} of {len(values)}")
    print(f"{name}: report: {(lab.folder / f'{name}.html').stat().st_size / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chromium() as browser, Lab(Path(folder)) as lab:
        print(f"{platform.platform()}, {os.cpu_count()} cores, Chromium {browser.version}")
        for name in MODELS:
            measure(browser, lab, name)
