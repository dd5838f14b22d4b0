"""The widgets in a real JupyterLab, started by `gpuonnx lab`."""

from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.explorer.driving import Lab, click_in_graph, command, find, run_cell
from tests.explorer.models import HOSTILE

SETUP = f"""
import gc, sys, weakref
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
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


def test_the_ready_notebook_leads_from_a_click_to_the_values(page, flawed):
    command(page, "notebook:run-all-cells")
    explorer = page.locator(".gx-explorer")
    expect(explorer.locator(".gx-node-name")).to_have_text("/attention/Softmax")
    expect(page.get_by_alt_text("Error along the graph")).to_be_hidden()
    expect(page.locator(".jp-RenderedImage img")).to_be_visible()

    click_in_graph(explorer, "attention/scores")
    click_in_graph(explorer, "/attention/scores/MatMul")
    expect(explorer.locator(".gx-tensor-name")).to_have_text("/attention/scores/MatMul_output")
    scores = flawed.diff().trace["/attention/scores/MatMul_output"]
    for head in (1, 2):
        explorer.get_by_label("Axis 1 index").fill(str(head))
        expect(explorer.locator(".gx-slice")).to_have_text(f"Slice [0, {head}, :, :]")
        explorer.locator(".gx-heatmap").first.hover(position={"x": 2, "y": 2})
        expect(explorer.locator(".gx-where")).to_have_text(f"at [0, {head}, 0, 0]")
        assert np.float32(explorer.locator(".gx-value").first.inner_text()) == scores[0, head, 0, 0]
        page.mouse.move(0, 0)

    explorer.locator("[data-tensor]").first.click()
    expect(explorer.locator(".gx-tensor-name")).to_have_text("/attention/query/Transpose_output")
    page.keyboard.press("n")
    page.keyboard.press("j")  # JupyterLab's own key for the next cell
    expect(explorer.locator(".gx-node-name")).to_have_text("/attention/mix/MatMul")

    explorer.get_by_role("button", name="Close").click()
    expect(explorer).to_have_count(0)
    expect(page.get_by_alt_text("Error along the graph")).to_be_visible()


def test_the_selection_is_shared_with_python(run):
    output = run("explorer = session.diff().explore()\nexplorer")
    run("explorer.selected = '/feed_forward/Relu'")
    expect(output.locator(".gx-tensor-name")).to_have_text("/feed_forward/Relu_output")
    output.get_by_role("button", name="Next").click()
    expect(output.locator(".gx-tensor-name")).to_have_text("/attention/Softmax_output")
    expect(run("print(explorer.selected)")).to_contain_text("/attention/Softmax")


def test_a_profile_shares_its_selection_with_python_and_with_an_explorer(run):
    explorer = run("explorer = session.diff().explore()\nexplorer")
    profile = run("view = session.profile().explore(beside=explorer)\nview")
    expect(profile.locator("aside .gx-headline")).to_have_text("/attention/Softmax")
    click_in_graph(profile, "/attention/Add")
    expect(explorer.locator(".gx-node-name")).to_have_text("/attention/Add")
    run("explorer.selected = '/feed_forward/Relu'")
    expect(profile.locator("aside .gx-headline")).to_have_text("/feed_forward/Relu")
    expect(run("session.profile()").get_by_text("28 nodes on the GPU").locator("visible=true")).to_have_count(1)


def test_a_trace_shows_its_tensors_without_a_comparison(run):
    output = run("session.trace()")
    expect(output.locator(".gx-headline")).to_contain_text("Trace of 29 tensors")
    expect(output.locator(".gx-heatmap")).to_have_count(1)
    expect(output.locator(".gx-errors")).to_be_hidden()


def test_the_stepper_steps_breaks_replaces_and_goes_on(run):
    output = run("session.step()")
    headline = output.locator(".gx-headline")

    def press(name):
        output.get_by_role("button", name=name, exact=True).click()

    expect(output.locator(".gx-tensor-name")).to_have_text("tokens")
    press("Next")
    expect(headline).to_contain_text("Paused after '/embedding/Gather' (ok)")
    output.get_by_placeholder("a node or tensor").fill("nowhere")
    press("Run")
    expect(output).to_contain_text("is called 'nowhere'")
    output.get_by_placeholder("a node or tensor").fill("/attention/key/Add")
    press("Run")
    expect(headline).to_contain_text("Paused after '/attention/key/Add'")
    output.get_by_label("Live tensor").select_option(label="/embedding/Gather_output")
    expect(output.locator(".gx-tensor-name")).to_have_text("/embedding/Gather_output")
    press("Run")
    expect(headline).to_contain_text("Paused after '/attention/Softmax' (mismatch)")
    press("Replace")
    expect(output.locator(".gx-tensor-head")).to_contain_text("You replaced this tensor")
    press("Run")
    expect(headline).to_contain_text("Finished. Found 1 culprit.")
    expect(output.locator(".gx-tally button")).to_have_text(["✕ 1 mismatch", "✓ 27 ok"])
    press("Close")
    expect(output.get_by_role("button")).to_have_count(0)


def test_names_stay_text(page, run):
    run("from tests.explorer.models import hostile_session\nhostile, feeds, patch = hostile_session()")
    output = run("hostile.step(feeds, patch=patch).run()")
    for name in HOSTILE:  # their impacts are nearly equal, and set their order
        expect(output.locator(".gx-named")).to_contain_text(name)
    output = run("hostile.diff(feeds, patch=patch)")
    output.get_by_role("button", name="Close").click()
    for name in HOSTILE[:2]:
        expect(output.locator("pre").last).to_contain_text(name)
    expect(output.locator("pre").last).to_contain_text("frac$")
    assert page.evaluate("[window.broken, document.querySelectorAll('img[src=x], mjx-container').length]") == [None, 0]


@pytest.mark.parametrize("result", ["session.diff()", "session.step()"])
def test_clearing_the_output_frees_the_tensors(page, run, result):
    output = run(f"shown = {result}\nrecord = weakref.ref(shown._record)\ndisplay(shown)\ndel shown")
    expect(output.locator(".gx-heatmap").first).to_be_visible()
    expect(run("gc.collect()\nprint('held:', record() is not None)")).to_contain_text("held: True")
    command(page, "notebook:clear-all-cell-outputs")
    wait = "import asyncio\nfor _ in range(100):\n    gc.collect()\n    await asyncio.sleep(0.1 if record() else 0)\n"
    expect(run(f"{wait}    if not record():\n        break\nprint('held:', record() is not None)")).to_contain_text(
        "held: False"
    )


def test_the_theme_follows_jupyterlab(page, run):
    explorer = run("session.diff()").locator(".gx-explorer")
    expect(explorer).to_have_attribute("data-theme", "light")
    command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(explorer).to_have_attribute("data-theme", "dark")


def test_the_button_writes_a_reproducer_to_a_new_folder_each_time(run, lab):
    explorer = run("session.diff()").locator(".gx-explorer")
    result = explorer.locator(".gx-reproducer [role=status]")
    explorer.get_by_role("button", name="Reproducer").click()
    expect(result).to_contain_text("gpuonnx-repro-1", timeout=120_000)
    expect(result).to_contain_text("Reproduced with 1 node")
    explorer.get_by_label("anonymize").check()
    explorer.get_by_role("button", name="Reproducer").click()
    expect(result).to_contain_text("gpuonnx-repro-2", timeout=120_000)
    names = [b"/attention" in (lab.folder / f"gpuonnx-repro-{at}" / "model.onnx").read_bytes() for at in (1, 2)]
    assert names == [True, False]
    explorer.locator(".gx-graph").focus()
    find(explorer, "scores/MatMul")
    expect(explorer.locator(".gx-reproducer")).to_have_count(0)
