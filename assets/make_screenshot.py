"""Writes explorer.png and profile.png, the pictures in the docs: `uv run python -m assets.make_screenshot`."""

import tempfile
from pathlib import Path

import gpuonnx
from gpuonnx import demo
from tests.viz.driving import chromium, place_of

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        report = Path(folder) / "demo.html"
        gpuonnx.Session(demo.MODEL, kernels=[demo.flawed_softmax]).diff().to_html(report)
        page = browser.new_page(viewport={"width": 1150, "height": 1200}, color_scheme="light", device_scale_factor=1.5)
        page.goto(report.as_uri())
        page.locator(".gx-heatmap").first.wait_for()
        place_of(page, "/attention/Softmax")  # waits for the paint
        page.locator(".gx-explorer").screenshot(path=Path(__file__).with_name("explorer.png"))
        gpuonnx.Session(demo.MODEL, on_cpu=["Softmax"]).profile().to_html(report)
        page.reload()
        place_of(page, "/attention/Softmax")
        page.locator(".gx-explorer").screenshot(path=Path(__file__).with_name("profile.png"))
