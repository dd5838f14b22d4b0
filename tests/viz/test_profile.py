"""The profile's page, opened from a file with the network off."""

import numpy as np
import pytest
from playwright.sync_api import expect

import gpuonnx
from gpuonnx import demo
from gpuonnx.text import size_text, time_text
from tests.providers.wgpu.test_custom_kernels import FEEDS, MODEL, as_kernel, square_then_project
from tests.support.graphs import model_of, one_node, op, rand
from tests.viz.driving import canvas_texts, click_in_graph, cut_numbers, find
from tests.viz.models import HOSTILE, hostile_session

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
        expect(selected).to_have_text("(outputs)")
        chart.click(position={"x": 84, "y": 60})
        expect(selected).to_have_text("/embedding/Gather")

    open_tab(page, "Partitions").nth(2).click()
    expect(selected).to_have_text("/attention/Softmax")
    tables = {"Transfers": profile.transfers, "Op types": profile.totals(), "Scopes": profile.totals("scope")}
    for name, table in (tables | {"Fallbacks": profile.fallbacks, "What if": profile.policies()}).items():
        expect(open_tab(page, name)).to_have_count(len(table) + 1 + (name in ("Op types", "Scopes")))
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


def alive_line(alive):
    return f"Alive here: {size_text(alive.requested.sum())} in {len(alive)} tensors"


def test_a_peak_at_the_outputs_is_selected_by_its_name_its_marker_and_from_python(show):
    feeds, outputs = {"x": rand(0, 272)}, [f"y{at}" for at in range(12)]  # 1.0625 KiB, which is a tie to round
    nodes = [op("Neg", "x", name) for name in outputs] + [op("Tile", "x n", "large")]
    model = model_of(nodes, feeds, {"n": np.array([256])}, outputs=" ".join([*outputs, "large"]))
    profile = gpuonnx.Session(model).profile(feeds)
    memory, page = profile.memory(), show(profile)
    profile.explore().selected = memory.peak_node
    assert memory.peak_node == "(outputs)"
    chart, links = page.locator(".gx-memory"), page.get_by_title("Select the peak")
    for select in (
        links.first.click,
        links.last.click,
        lambda: chart.click(position=chart.evaluate("c => c.locateMarker()")),
    ):
        find(page, "Neg_y3")
        expect(page.locator("aside .gx-headline")).to_have_text("Neg_y3")
        select()
        expect(page.locator("aside")).to_contain_text(alive_line(memory.alive()))
    sizes = page.locator("aside table").last.locator("td:last-child")
    expect(sizes).to_have_text([size_text(size) for size in memory.alive().requested])


def test_what_is_alive_in_a_node_of_many_passes_is_at_most_the_peak(show):
    @gpuonnx.kernel("", "Neg")
    def in_five_passes(ctx, x):
        for _ in range(5):
            x = ctx.op("Sub", ctx.op("Sub", x, x), x)
        return x

    model, feeds = one_node("Neg", rand(0, 4096))
    profile = gpuonnx.Session(model, kernels=[in_five_passes]).profile(feeds)
    memory = profile.memory()
    assert memory.peak_node == "Neg_y" and memory.alive("Neg_y").requested.sum() > memory.peak_live
    expect(show(profile).locator("aside")).to_contain_text(alive_line(memory.alive()))


def test_fallbacks_are_listed_and_found_and_the_tables_add_up_at_any_width(show):
    profile = gpuonnx.Session(demo.MODEL, on_cpu=["Softmax", "Transpose"]).profile()
    page, on_cpu = show(profile), list(profile.nodes.node[profile.nodes.placement == "cpu"])
    expect(open_tab(page, "On the CPU").locator(".gx-name")).to_have_text(on_cpu)
    page.get_by_label("Find a node").fill("fallback")
    expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(len(on_cpu))
    copying = profile.transfers.ms.sum()
    for table in (profile.nodes, profile.partitions, profile.totals(), profile.totals("scope")):
        assert table.transfer_ms.sum() == pytest.approx(copying)
    expect(page.locator("header")).to_contain_text(f"copies {time_text(copying)}")
    expect(open_tab(page, "Op types").last).to_contain_text(time_text(copying))
    for tab in ("Overview", "Lifetimes", "Fallbacks", "Partitions", "Transfers", "What if"):
        open_tab(page, tab)
        for width in (320, 430, 600, 760, 1200):
            page.set_viewport_size({"width": width, "height": 1100})
            assert cut_numbers(page.locator(".gx-explorer")) == [], (tab, width)


def test_an_axis_label_never_runs_into_the_number_beside_it(show):
    page, gaps = show(gpuonnx.Session(demo.MODEL).profile()), []
    for width in range(280, 340, 4):  # around the width at which the label is left out
        page.set_viewport_size({"width": width, "height": 1100})
        texts = canvas_texts(page.locator(".gx-memory"))
        if label := texts.get("nodes, in running order"):
            gaps.append(texts["29"][0] - label[1])
    assert 0 < len(gaps) < 15 and min(gaps) > 5
