"""The widgets in a real JupyterLab, started by `gpuonnx lab`."""

import re

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

from tests.viz.driving import click_in_graph, command, find, open_step
from tests.viz.models import HOSTILE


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
    run("from tests.viz.models import hostile_session\nhostile, feeds, patch = hostile_session()")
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


def test_the_printed_address_opens_the_notebook(lab):
    assert re.search(r"http://\S+/lab/tree/gpuonnx-demo.ipynb", (lab.folder / "lab.log").read_text())


def test_the_keys_work_after_any_click(page, run):
    explorer = run("from tests.viz.models import large_fault\nlarge_fault()").locator(".gx-explorer")

    def button(name):
        return explorer.get_by_role("button", name=name, exact=True)

    for targets in [
        [explorer.get_by_text("shape nodes")],
        [explorer.get_by_title("Go to Neg_a")],
        [explorer.locator(".gx-heatmap").first, button("Whole slice")],
        [button("Table"), button("own")],
        [button("Reproducer")],
    ]:
        for target in targets:
            target.click()
        page.wait_for_timeout(300)  # for what the click rebuilds
        before = explorer.locator(".gx-node-name").inner_text()
        page.keyboard.press("j")
        expect(explorer.locator(".gx-node-name")).not_to_have_text(before)
        page.keyboard.press("n")
        expect(explorer.locator(".gx-node-name")).to_have_text("Abs_b")


def test_a_decodings_timeline_stays_while_steps_are_opened(run):
    source = """from tests.support.decoders import decoder_only
gpuonnx.Session(decoder_only(), kernels=[demo.flawed_softmax]).decode([3, 1, 4, 1], 3)"""
    explorer = run(source).locator(".gx-explorer")
    expect(explorer.locator(".gx-headline")).to_contain_text("Step 1: Found 1 culprit")
    expect(explorer.locator(".gx-tensor-name")).to_have_text("shares")
    open_step(explorer, 0, "Found no culprit")
    open_step(explorer, 2, "Found 1 culprit")
    expect(explorer.locator(".gx-tensor-name")).to_have_text("shares")


def test_the_arrow_keys_stay_in_a_menu_and_another_sample_keeps_the_node(page, run):
    explorer = run("session.diff(samples=3)").locator(".gx-explorer")
    run("'a cell to move on to'")
    find(explorer, "scores/MatMul")
    for label, values in [("Sample", ["✕ seed 1", "✕ seed 2"]), ("Rows", ["axis 3 (30)"])]:
        menu = explorer.get_by_label(label, exact=True)
        menu.focus()
        for value in values:
            page.keyboard.press("ArrowDown")
            expect(menu).to_have_value(value)
            expect(menu).to_be_focused()
    expect(explorer.locator(".gx-headline")).to_contain_text("Sample 'seed 2'")
    expect(explorer.locator(".gx-tensor-name")).to_have_text("/attention/scores/MatMul_output")


@pytest.mark.parametrize("box", ["w.HBox([a, b])", "w.HBox([w.VBox([a]), w.VBox([b])])", "w.HBox([c, b])"])
def test_widgets_share_a_row(run, box):
    run("import ipywidgets as w\na, b, c = (x.explore() for x in (session.diff(), session.profile(), session.step()))")
    widgets = run(box).locator(".gx-explorer")
    expect(widgets).to_have_count(2)
    first, second = (widget.bounding_box() for widget in widgets.all())
    assert min(first["width"], second["width"]) > 400
    assert first["x"] + first["width"] <= second["x"] + 1 < 1280 - second["width"]


def test_a_stepper_shows_its_progress_and_leaves_its_last_state(page, run):
    output = run(
        "import time\nsession.step(patch={'/attention/scores/Mul_output': lambda y: time.sleep(2) or y,"
        " '/attention/Softmax_output': lambda y: time.sleep(2) or y})"
    )
    output.get_by_role("button", name="Run", exact=True).click()
    expect(
        output.locator(".widget-label", has_text="node/s").or_(output.locator(".widget-label", has_text="s/node"))
    ).to_be_visible()
    expect(output.locator(".gx-headline")).to_contain_text("Paused after '/attention/Softmax'")
    saved = page.evaluate("JSON.stringify(jupyterapp.shell.currentWidget.content.model.toJSON().cells.at(-1).outputs)")
    assert "Paused after '/attention/Softmax'" in saved and "Ready" not in saved
    output.get_by_role("button", name="Close").click()
    expect(output.locator("pre").last).to_contain_text("Paused after '/attention/Softmax'")


def test_nothing_stale_shows_while_the_kernel_is_stalled_or_after_it_has_restarted(page, run):
    explorer = run("session.diff(samples=2)").locator(".gx-explorer")
    expect(explorer.locator(".gx-tensor-name")).to_have_text("/attention/Softmax_output")
    printed = run("import os\nprint('pid', os.getpid())").get_by_text(re.compile(r"pid \d+"))  # drawn after its prompt
    kernel = psutil.Process(int(printed.inner_text().split()[-1]))
    kernel.suspend()
    explorer.get_by_role("button", name="Reproducer").click()
    find(explorer, "relu")
    explorer.get_by_label("Sample").select_option(index=1)
    expect(explorer.locator(".gx-inspector")).to_contain_text("Waiting for the kernel")
    for part in (".gx-inspector", ".gx-node-body"):
        expect(explorer.locator(part)).not_to_contain_text("Softmax")
    expect(explorer.get_by_label("Sample")).to_have_value("✕ seed 0")
    kernel.resume()
    expect(explorer.get_by_label("Sample")).to_have_value("✕ seed 1")
    expect(explorer.locator(".gx-tensor-name")).to_have_text("/feed_forward/Relu_output")

    page.keyboard.press("n")
    expect(explorer.locator(".gx-reproducer")).to_be_visible()
    page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(explorer.get_by_role("alert")).to_contain_text("Run the cell again")
    expect(explorer.get_by_role("alert")).to_be_visible()
    explorer.get_by_role("button", name="Reproducer").click()
    expect(explorer.locator(".gx-reproducer")).to_contain_text("Run the cell again")
    find(explorer, "Gather")
    expect(explorer.locator(".gx-inspector")).to_have_text(
        "The kernel that held this result is gone. Run the cell again."
    )
    explorer.get_by_label("Sample").select_option(index=0)
    expect(explorer.get_by_label("Sample")).to_have_value("✕ seed 1")


def test_a_kernel_that_was_shut_down_is_told(page, run):
    explorer = run("session.diff()").locator(".gx-explorer")
    expect(explorer.locator(".gx-heatmap").first).to_be_visible()
    page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    find(explorer, "Gather")
    expect(explorer.locator(".gx-inspector")).to_contain_text("Run the cell again")
    page.evaluate(
        "async () => void (await jupyterapp.shell.currentWidget.sessionContext.changeKernel({ name: 'python3' }))"
    )
