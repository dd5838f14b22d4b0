from pathlib import Path

import pytest
from playwright.sync_api import expect

import gpuonnx
from gpuonnx import demo
from tests import ROOT
from tests.viz.driving import Lab, NoBrowser, chromium, command, run_cell


@pytest.fixture(scope="module")
def browser():
    try:
        with chromium() as launched:
            yield launched
    except NoBrowser as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def flawed():
    return gpuonnx.Session(demo.MODEL, kernels=[demo.flawed_softmax])


@pytest.fixture(scope="module")
def offline(browser):
    return browser.new_context(offline=True, viewport={"width": 1200, "height": 1200})


@pytest.fixture
def report(offline, tmp_path):
    """Opens a diff's report, or a written one. A script error or a request for anything else fails the test."""
    page, complaints = offline.new_page(), []
    page.on("pageerror", lambda error: complaints.append(error.stack))
    page.on("console", lambda message: complaints.append(message.text) if message.type == "error" else None)
    page.on("request", lambda request: None if request.is_navigation_request() else complaints.append(request.url))

    def open_report(source):
        path = tmp_path / "report.html" if not isinstance(source, Path) else source
        if path is not source:
            source.to_html(path)
        page.goto(path.as_uri())
        expect(page.locator(".gx-inspector")).to_have_attribute("aria-busy", "false")
        return page

    yield open_report
    page.close()
    assert complaints == []


SETUP = f"""
import gc, sys, weakref
sys.path.insert(0, {str(ROOT)!r})
import gpuonnx
from gpuonnx import demo
session = gpuonnx.Session(demo.MODEL, kernels=[demo.flawed_softmax])
"""


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as started:
        yield started


@pytest.fixture(scope="module")
def page(browser, lab):
    """One notebook and kernel for all tests, since each takes long to start."""
    page = browser.new_page(viewport={"width": 1280, "height": 1400})
    lab.open(page, "gpuonnx-demo.ipynb")
    yield page
    page.close()


@pytest.fixture
def run(page):
    """Runs code in a new cell at the end of an emptied notebook, and returns its output area."""

    def run_code(source):
        add = """source => {
            const notebook = jupyterapp.shell.currentWidget.content.model.sharedModel;
            notebook.addCell({ cell_type: "code", source, metadata: { trusted: true } });
            return notebook.cells.length - 1;
        }"""
        return run_cell(page, page.evaluate(add, source)).locator(".jp-OutputArea")

    command(page, "notebook:clear-all-cell-outputs")
    run_code(SETUP)
    return run_code
