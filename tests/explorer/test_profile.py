"""The profile's page, opened from a file with the network off."""

import pytest
from playwright.sync_api import expect

import gpuonnx
from gpuonnx import demo
from gpuonnx.text import size_text
from tests.explorer.driving import click_in_graph, find
from tests.explorer.models import HOSTILE, hostile_session
from tests.support.graphs import model_of, op, rand
from tests.test_custom_kernels import FEEDS, MODEL, as_kernel, square_then_project

PICTURE = "async canvas => { await new Promise(requestAnimationFrame); return canvas.toDataURL(); }"


@pytest.fixture
def show(browser, tmp_path):
    """A script error or a request for anything else fails the test."""
    page, complaints = browser.new_page(offline=True, viewport={"width": 1200, "height": 1100}), []
    page.on("pageerror", lambda error: complaints.append(error.stack))
    page.on("request", lambda request: None if request.is_navigation_request() else complaints.append(request.url))

    def open_page(profile):
        profile.to_html(tmp_path / "profile.html")
        page.goto((tmp_path / "profile.html").as_uri())
        expect(page.locator("aside .gx-headline")).to_be_visible()
        return page

    yield open_page
    page.close()
    assert complaints == []


def open_tab(page, name):
    page.get_by_role("button", name=name, exact=True).click()
    return page.locator(".gx-below tr")


def test_the_graph_the_tables_and_the_charts_share_one_selection(show):
    profile = gpuonnx.Session(demo.MODEL, on_cpu=["Softmax"]).profile()
    page = show(profile)
    selected, panel = page.locator("aside .gx-headline"), page.locator("aside")
    expect(selected).to_have_text("/attention/Softmax")
    expect(panel).to_contain_text("on the CPU, in partition 1: kept on the CPU by on_cpu")
    expect(page.locator("header")).to_contain_text("1 Softmax node causes 2 copies")

    click_in_graph(page, "/attention/Add")
    alive = profile.memory().alive("/attention/Add")
    expect(panel).to_contain_text(f"Alive here: {size_text(alive.requested.sum())} in {len(alive)} tensors, measured")

    for chart in (page.locator(".gx-lanes"), page.locator(".gx-memory")):
        chart.click(position={"x": chart.bounding_box()["width"] - 15, "y": 60})
        expect(selected).to_have_text("/feed_forward/Add")
        chart.click(position={"x": 84, "y": 60})
        expect(selected).to_have_text("/embedding/Gather")

    open_tab(page, "Partitions").nth(2).click()
    expect(selected).to_have_text("/attention/Softmax")
    tables = {"Transfers": profile.transfers, "Op types": profile.totals(), "Scopes": profile.totals("scope")}
    for name, table in (tables | {"Fallbacks": profile.fallbacks, "What if": profile.policies()}).items():
        expect(open_tab(page, name)).to_have_count(len(table) + 1)
    graph = page.locator(".gx-graph")
    before = graph.evaluate(PICTURE)
    page.get_by_label("Colour").select_option(label="Colour: GPU time")
    assert graph.evaluate(PICTURE) != before


def test_another_policy_and_a_zoom_redraw_the_charts(show):
    feeds, names = {"t0": rand(0, 9)}, [f"t{at}" for at in range(101)]
    nodes = [op("Neg", names[at], names[at + 1]) for at in range(100)]
    page = show(gpuonnx.Session(model_of(nodes, feeds, outputs="t100")).profile(feeds))
    chart = page.locator(".gx-memory")
    before = chart.evaluate(PICTURE)
    page.get_by_label("Memory policy").select_option(label="Memory: ort:dml (simulated)")
    assert chart.evaluate(PICTURE) != before
    expect(page.locator("aside")).to_contain_text("simulated")
    expect(open_tab(page, "Buckets").nth(1)).to_contain_text("64 KiB102")

    open_tab(page, "Lifetimes")
    find(page, "Neg_t51")
    page.get_by_label("Zoom", exact=True).select_option(label="40 nearest nodes")
    page.locator(".gx-lifetimes").click(position={"x": 90, "y": 60})
    expect(page.locator("aside .gx-headline")).to_have_text("Neg_t31")


def test_a_custom_kernels_passes_and_scratch_show_under_its_node(show):
    page = show(gpuonnx.Session(MODEL, kernels=[as_kernel(square_then_project)]).profile(FEEDS))
    click_in_graph(page, "SquareThenProject_a")
    rows = page.locator("aside tr")
    expect(rows.filter(has_text="scratch 1")).to_contain_text(["SquareThenProject[1]", "float32[5, 7]140 B"])
    expect(rows.filter(has_text="MatMul")).to_contain_text(" ms")


def test_onnxruntimes_page_shows_no_gpu_time_and_no_measured_memory(show, webgpu):
    with webgpu(demo.MODEL) as session:
        page = show(session.profile())
    expect(page.locator("aside")).to_contain_text("unknown")
    expect(page.get_by_label("Memory policy")).to_have_value("Memory: ort:webgpu (simulated)")
    expect(page.get_by_label("Colour")).not_to_contain_text("GPU time")


def test_names_stay_text(show):
    session, feeds, _ = hostile_session()
    profile = session.profile(feeds)
    page = show(profile)
    expect(open_tab(page, "Partitions").nth(1)).to_contain_text(HOSTILE[0])
    page.keyboard.press("j")
    expect(page.locator("aside .gx-headline")).to_have_text(HOSTILE[1])
    assert page.evaluate("window.broken") is None
