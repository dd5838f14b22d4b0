"""A saved file in a real JupyterLab that has no GPU, and a comparison's report."""

import pytest
from playwright.sync_api import expect

import gpuonnx
from tests.results.format_1 import DIFF
from tests.viz.driving import Lab, find, run_cell


@pytest.fixture
def page(browser):
    page, complaints = browser.new_page(viewport={"width": 1300, "height": 1200}), []
    page.on("pageerror", lambda error: complaints.append(error.stack) if "modules." in error.stack else None)
    yield page
    page.close()
    assert complaints == []


def test_format_1_opens_in_the_live_explorer_with_its_samples(page, tmp_path):
    with Lab(tmp_path) as lab:
        without_gpu = "import sys; sys.modules['wgpu.backends.wgpu_native'] = sys.modules['onnxruntime'] = None"
        lab.write("saved.ipynb", f"{without_gpu}\nimport gpuonnx\ngpuonnx.load({str(DIFF)!r})")
        lab.open(page, "saved.ipynb")
        cell = run_cell(page, 0)
        expect(cell.locator(".gx-headline")).to_contain_text("Sample 'small': Found 2 culprits")
        expect(cell.locator(".gx-notes")).to_contain_text("At fault only in other samples: 'narrow'")
        expect(cell.locator(".gx-inspector")).to_contain_text("2 of 6 elements wrong")
        cell.get_by_label("Sample").select_option(index=1)
        expect(cell.locator(".gx-headline")).to_contain_text("Sample 7: Found 3 culprits")
        find(cell, "narrow")
        expect(cell.locator(".gx-message")).to_contain_text("overflows float16")
        expect(cell.locator(".gx-inspector")).to_contain_text("float16[1, 3]")


def test_a_comparison_shows_the_two_runs_and_claims_no_more_than_it_knows(page, tmp_path):
    trace = gpuonnx.load(DIFF).samples["small"].reference
    gpuonnx.compare(trace, {"y": -trace["y"]}).to_html(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator(".gx-named")).to_contain_text("somewhere in 3 nodes")
    expect(page.locator(".gx-inspector")).to_contain_text("Run b − Run a")  # noqa: RUF001
    expect(page.locator(".gx-node-body")).not_to_contain_text("Ran on")
