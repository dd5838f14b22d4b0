"""Drives the explorer in Chromium and JupyterLab. The tests, the benchmark and the screenshot script share this."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import Error, expect, sync_playwright

expect.set_options(timeout=30_000)

# A windowed notebook leaves out the cells that are not in sight, and a toast would cover the page.
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


class NoBrowser(Exception):
    pass


@contextmanager
def chromium():
    """The system's Chromium or Chrome, or else Playwright's own."""
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=path)
        except Error as error:
            raise NoBrowser("needs Chromium: install it, or run `uv run playwright install chromium`") from error
        yield browser
        browser.close()


class Lab:
    """`gpuonnx lab`, running in a folder with Jupyter settings of its own."""

    def __init__(self, folder: Path, python=sys.executable):
        self.folder = folder
        self._token = secrets.token_hex()
        home = folder / "jupyter"
        for name, settings in _SETTINGS.items():
            path = home / "config" / "lab" / "user-settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings))
        folders = {f"JUPYTER_{kind.upper()}_DIR": str(home / kind) for kind in ("config", "data", "runtime")}
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--LabApp.expose_app_in_browser=True"]
        self._log = folder / "lab.log"
        with self._log.open("w") as log:
            self._server = subprocess.Popen(
                [python, "-m", "gpuonnx", "lab", "--jupyter", *options, "--LabApp.extension_manager=readonly"],
                cwd=folder,
                env=os.environ | folders | {"IPYTHONDIR": str(home / "ipython"), "JUPYTER_TOKEN": self._token},
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        while not (found := re.search(r"http://127\.0\.0\.1:[1-9]\d*", self._log.read_text())):
            assert self._server.poll() is None, self._log.read_text()
            time.sleep(0.2)
        self.url = found[0]
        return self

    def __exit__(self, *_):
        self._server.terminate()
        self._server.wait(60)

    def write(self, name, *sources):
        kernel = {"kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"}}
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.folder / name)

    def open(self, page, name):
        """Returns once the notebook's kernel is idle."""
        page.goto(f"{self.url}/lab/workspaces/{secrets.token_hex(4)}/tree/{name}?token={self._token}")
        idle = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        page.wait_for_function(idle, timeout=120_000)
        page.evaluate("jupyterapp.shell.collapseLeft()")


def command(page, name, **arguments):
    page.evaluate("async ([name, given]) => void (await jupyterapp.commands.execute(name, given))", [name, arguments])


def run_cell(page, position):
    """Runs one cell to its end, and returns its locator."""
    page.evaluate("at => { jupyterapp.shell.currentWidget.content.activeCellIndex = at; }", position)
    command(page, "notebook:run-cell")
    return page.locator(".jp-Notebook .jp-Cell").nth(position)


def place_of(explorer, name):
    """Where the graph draws a node or a scope, in its canvas; None if it is folded away."""
    settled = """async (canvas, name) => {
        await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
        return canvas.locate(name);
    }"""
    graph = explorer.locator(".gx-graph")
    graph.scroll_into_view_if_needed()
    return graph.evaluate(settled, name)


def click_in_graph(explorer, name):
    place = place_of(explorer, name)
    assert place, f"the graph does not show {name}"
    explorer.locator(".gx-graph").click(position=place)


def find(explorer, words):
    explorer.get_by_label("Find a node").fill(words)
    explorer.get_by_label("Find a node").press("Enter")


_CUT_NUMBERS = """root => {
    const cut = [];
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
        const text = walker.currentNode;
        // A long name loses its start, and shows that it has.
        if (text.parentElement.closest(".gx-name, option, .gx-trail")) continue;
        for (const found of text.data.matchAll(/(?<![\\w.])\\d[\\d.,]*(e[-+]?\\d+)?/g)) {
            const range = new Range();
            range.setStart(text, found.index);
            range.setEnd(text, found.index + found[0].length);
            const boxes = [...range.getClientRects()];
            let isCut = boxes.some((box) => box.top !== boxes[0].top);
            for (let parent = text.parentElement; parent && boxes.length; parent = parent.parentElement) {
                const [outer, overflow] = [parent.getBoundingClientRect(), getComputedStyle(parent).overflowX];
                if (parent.matches(".gx-table")) break; // it scrolls sideways, under its headings
                const isEdge = overflow !== "visible" || parent.matches("figure, .gx-explorer");
                isCut ||= isEdge && (boxes[0].left < outer.left - 0.5 || boxes[0].right > outer.right + 0.5);
            }
            if (isCut) cut.push(text.data);
        }
    }
    return cut;
}"""


def cut_numbers(explorer):
    """The texts in which a number is clipped, or broken over two lines."""
    explorer.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return explorer.evaluate(_CUT_NUMBERS)


_CANVAS_TEXTS = """async canvas => {
    const [context, texts] = [canvas.getContext("2d"), []];
    context.fillText = (text, x) => {
        const { actualBoundingBoxLeft, actualBoundingBoxRight } = context.measureText(text);
        texts.push([text, [x - actualBoundingBoxLeft, x + actualBoundingBoxRight]]);
    };
    for (const padding of ["1px", ""]) { // a resize repaints it
        texts.length = 0;
        canvas.style.paddingTop = padding;
        await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
    }
    delete context.fillText;
    return texts;
}"""


def canvas_texts(canvas):
    """Each text that a canvas draws, with its left and right edge."""
    return dict(canvas.evaluate(_CANVAS_TEXTS))


def step_button(area, number):
    return area.locator(f".gx-step[data-step='{number}']")


def open_step(area, number, headline):
    step_button(area, number).click()
    expect(area.locator(".gx-headline")).to_contain_text(f"Step {number}: {headline}")
    expect(area.locator(".gx-step[aria-pressed='true']")).to_have_attribute("data-step", str(number))
    expect(area.locator(".gx-inspector")).to_have_attribute("aria-busy", "false")
