"""What the explorer shows is whole, and is what its label says."""

import numpy as np
import pytest
from playwright.sync_api import expect

import gpuonnx
from gpuonnx import demo
from tests.support.graphs import model_of, op, rand
from tests.viz.driving import canvas_texts, cut_numbers, find
from tests.viz.models import patched, sensors, setting

WIDTHS = [320, 390, 430, 600, 720, 760, 900, 1200]


def test_no_number_is_cut_at_any_width(report):
    x = rand(0, 2, 3, 4, 8, 8, scale=1e-7)
    x[1, 1, 1, 1, :3] = [np.nan, np.inf, -np.inf]
    page = report(patched(x, lambda y: y * np.float32(1.0123)))
    explorer = page.locator(".gx-explorer")
    for view in ("Graph", "Table"):
        page.get_by_role("button", name=view).click()
        for width in WIDTHS:
            page.set_viewport_size({"width": width, "height": 1200})
            page.locator(".gx-errors").hover()
            assert cut_numbers(explorer) == [], width


def test_a_report_switches_sample_and_keeps_the_node(report):
    model = model_of([op("Exp", "x", "a"), op("Neg", "a", "b"), op("Exp", "b", "y")], {"x": np.ones(2, np.float16)})
    samples = {name: {"x": np.full(2, value, np.float16)} for name, value in [("low", 1), ("mid", 2), ("high", 3)]}
    patch = {"a": lambda a: a + (a < 3).astype(a.dtype), "b": lambda b: b * (1 + (b < -15)).astype(b.dtype)}
    page = report(gpuonnx.Session(model).diff(samples=samples, patch=patch))
    find(page, "Neg_b")
    expect(page.locator(".gx-node-body")).to_contain_text("At fault in another sample:✕ high")
    page.get_by_role("button", name="✕ high").click()
    expect(page.get_by_label("Sample")).to_have_value("✕ high")
    expect(page.locator(".gx-node-title")).to_contain_text("Neg✕ mismatch")
    expect(page.locator(".gx-tensor-head")).to_contain_text("2 of 2 elements wrong")
    page.get_by_label("Sample").select_option(label="✓ mid")
    expect(page.locator(".gx-headline")).to_contain_text("Sample 'mid': Found no culprit")
    expect(page.locator(".gx-node-title")).to_contain_text("Neg✓ ok")


@pytest.mark.parametrize(("side", "hint"), [(300, "Click to zoom in."), (1500, "nearest part that the report holds")])
def test_a_click_anywhere_on_the_worst_slice_zooms_in(report, side, hint):
    page = report(patched(rand(0, side, side), setting((200, 17), 9)))
    picture = page.locator(".gx-heatmap").first
    for across, down in [(0.02, 0.02), (0.5, 0.5), (0.98, 0.9)]:
        expect(page.locator(".gx-caption")).to_contain_text(hint)
        box = picture.bounding_box()
        picture.click(position={"x": box["width"] * across, "y": box["height"] * down})
        expect(page.locator(".gx-slice")).not_to_have_text("Slice [:, :]")
        expect(page.locator(".gx-heatmap")).to_have_count(3)
        page.get_by_role("button", name="Whole slice").click()


def test_a_fused_group_opens_on_the_element_in_its_message(report, webgpu):
    model, feeds = sensors()
    diff = webgpu(model).diff(feeds)
    page = report(diff)
    worst = diff.culprits[0].message.partition("Worst at ")[2].partition(":")[0]
    expect(page.locator(".gx-where")).to_have_text(f"at {worst} ✕ wrong")
    expect(page.locator(".gx-pictures b").nth(1)).to_have_text("GPU, node by node")
    (row,) = diff.table[diff.table.node == "shift"].itertuples()
    assert row.total_error == pytest.approx(row.own_error, rel=0.1)
    page.get_by_label("Against").select_option(label="CPU reference run")
    expect(page.locator(".gx-pictures b")).to_contain_text(["GPU, as one model", "CPU"])


def test_a_node_that_failed_in_one_run_shows_as_a_stand_in(report):
    @gpuonnx.kernel("", "Softmax")
    def failing(ctx, x):
        raise RuntimeError("no")

    good, failed = gpuonnx.Session(demo.MODEL).diff(), gpuonnx.Session(demo.MODEL, kernels=[failing]).diff()
    comparison = gpuonnx.compare(good, failed)
    assert "differs by" not in repr(comparison) and "has no outputs of its own" in repr(comparison)
    page = report(comparison)
    expect(page.locator(".gx-pictures b").first).to_have_text("Stand-in")
    expect(page.locator(".gx-tensor-head")).to_contain_text("no result in run b")
    expect(page.locator(".gx-measures b").nth(1)).to_have_text("\N{EN DASH}")
    for other, where in [(good, "run a"), (failed, "either run")]:
        expect(report(gpuonnx.compare(failed, other)).locator(".gx-tensor-head")).to_contain_text(
            f"no result in {where}"
        )


def test_a_fault_of_both_runs_is_not_green(report, flawed):
    comparison = gpuonnx.compare(flawed.diff(), flawed.diff())
    page = report(comparison)
    assert comparison.ok
    expect(page.locator(".gx-headline")).to_contain_text("Both runs have a fault at '/attention/Softmax'")
    expect(page.locator(".gx-named")).to_have_text("Wrong in both:✕ /attention/Softmax")
    expect(page.locator(".gx-node-title")).to_contain_text("mismatch")
    expect(page.locator(".gx-tensor-head")).to_contain_text("elements wrong")


def test_an_input_and_a_weight_that_differ_can_be_found_and_seen_side_by_side(report):
    def run(x, gain):
        feeds = {"x": np.float32([1, x])}
        return gpuonnx.Session(model_of([op("Mul", "x gain", "y")], feeds, {"gain": np.float32([gain, 1])})).trace(
            feeds
        )

    comparison = gpuonnx.compare(run(2, 5), run(3, 7))
    page = report(comparison)
    expect(page.locator(".gx-named button")).to_have_text(["✕ x", "✕ gain"])
    plotted = canvas_texts(page.locator(".gx-errors"))
    assert "✕" in plotted and "Inf" not in plotted
    for name, kind, values in [("gain", "Weight", ["7", "5", "2"]), ("x", "Input", ["3", "2", "1"])]:
        find(page, name if kind == "Weight" else "input")
        expect(page.locator(".gx-node-title")).to_contain_text(kind)
        expect(page.locator(".gx-value")).to_have_text(values)
    comparison.explore().selected = "gain"
