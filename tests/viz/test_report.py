"""The front end, opened from a file with the network off."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import gpuonnx
from gpuonnx import cli, demo
from tests.support import reported_cases
from tests.support.graphs import ints, model_of, one_node, op, rand
from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence
from tests.viz.driving import click_in_graph, find, place_of
from tests.viz.models import HOSTILE, hostile_session, looping_session, patched, setting

SOFTMAX = "/attention/Softmax"
COUNT_PIXELS = """(canvas, colour) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const matches = (at) => colour.every((value, channel) => data[at + channel] === value);
    return data.filter((_, at) => at % 4 === 0 && matches(at)).length;
}"""


def selected(page):
    return page.locator(".gx-node-name")


def test_the_demo_writes_a_report_that_opens_on_the_culprit(report, tmp_path, monkeypatch, flawed):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["demo"]) == 0
    page = report(tmp_path / "gpuonnx-demo.html")
    expect(page.locator(".gx-headline")).to_have_text("Found 1 culprit. Checked 28 of 28 data nodes.")
    expect(selected(page)).to_have_text(SOFTMAX)
    expect(page.locator(".gx-hint")).to_contain_text("times a factor of its own")
    page.get_by_role("button", name="WGSL").click()
    expect(page.locator(".gx-wgsl")).to_contain_text("THE FLAW")

    page.get_by_label("Rows", exact=True).select_option(label="axis 1 (4)")
    page.get_by_label("Axis 2 index").fill("7")
    expect(page.locator(".gx-slice")).to_have_text("Slice [0, :, 7, :]")
    page.locator(".gx-heatmap").first.hover(position={"x": 2, "y": 2})
    expect(page.locator(".gx-where")).to_contain_text("at [0, 0, 7, 0]")
    assert (
        np.float32(page.locator(".gx-value").first.inner_text()) == flawed.diff().trace[f"{SOFTMAX}_output"][0, 0, 7, 0]
    )


def test_a_nodes_passes_and_scratch_are_listed_under_it(report):
    @gpuonnx.kernel("", "Neg")
    def wrong(ctx, x):
        with ctx.encoder():
            pass
        return ctx.op("Abs", ctx.op("Exp", x))

    model, feeds = one_node("Neg", rand(0, 100))
    body = report(gpuonnx.Session(model, kernels=[wrong]).diff(feeds, sanitize=True)).locator(".gx-node-body")
    expect(body.locator(".gx-code")).to_have_text(
        [
            "1. Neg raw commands",
            "2. Exp: x0 → scratch 1 shader 1, workgroups [2, 1]",
            "3. Abs: scratch 1 → y shader 2, workgroups [2, 1]",
            "scratch 1: float32[100] 400 bytes, for Exp",
        ]
    )
    expect(body).to_contain_text("Sanitizer: Raw wgpu commands get no guard zones")


def test_the_command_line_writes_a_report_or_says_why_not(report, tmp_path, capsys):
    assert cli.main(["diff", str(demo.MODEL), "--html", str(tmp_path / "clean.html")]) == 0
    expect(report(tmp_path / "clean.html").locator(".gx-headline")).to_contain_text("Found no culprit")
    assert cli.main(["diff", str(demo.MODEL), "--html", str(tmp_path / "absent" / "a.html")]) == 2
    assert "Cannot write" in capsys.readouterr().err


def test_every_view_moves_the_one_selection(report, flawed):
    page = report(flawed.diff())
    assert place_of(page, "/attention/scores/Mul") is None
    click_in_graph(page, "attention/scores")
    click_in_graph(page, "/attention/scores/Mul")
    expect(selected(page)).to_have_text("/attention/scores/Mul")
    expect(page.locator(".gx-tensor-name")).to_have_text("/attention/scores/Mul_output")
    click_in_graph(page, "attention/scores")
    assert place_of(page, "/attention/scores/Mul") is None

    page.locator(".gx-errors").click(position={"x": 50, "y": 80})
    expect(selected(page)).to_have_text("/embedding/Gather")
    find(page, "relu")
    expect(selected(page)).to_have_text("/feed_forward/Relu")
    assert place_of(page, "/feed_forward/Relu")
    expect(page.locator(".gx-inspector")).to_contain_text("not in the report")

    page.get_by_label("View").select_option(label="Neighbourhood")
    assert place_of(page, "/feed_forward/up/MatMul")
    assert place_of(page, SOFTMAX) is None

    page.get_by_role("button", name="Table").click()
    page.get_by_role("button", name="own", exact=True).click()
    page.get_by_role("row").first.click()
    expect(selected(page)).to_have_text(SOFTMAX)
    page.get_by_label("Filter").fill("matmul inherited")
    expect(page.locator(".gx-table-body > *")).to_have_count(4)


def test_the_graph_pans_and_zooms(report, flawed):
    page = report(flawed.diff())
    before, box = place_of(page, SOFTMAX), page.locator(".gx-graph").bounding_box()
    page.mouse.move(box["x"] + 10, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 50, box["y"] + 130)
    page.mouse.up()
    assert place_of(page, SOFTMAX) == pytest.approx({"x": before["x"] + 40, "y": before["y"] + 30})
    assert place_of(page, "tokens")["y"] < 30
    page.keyboard.press("f")
    assert 0 < place_of(page, "tokens")["y"] < place_of(page, "hidden")["y"] < box["height"]
    page.keyboard.type("+++")
    page.locator(".gx-minimap").click(position={"x": 30, "y": box["height"] / 2 - 60})
    assert place_of(page, "hidden")["y"] > box["height"]


def test_names_stay_text_and_keys_go_from_culprit_to_culprit(report):
    session, feeds, patch = hostile_session()
    page = report(session.diff(feeds, patch=patch))
    for key, name in zip("nnnp", [*HOSTILE[1:], HOSTILE[0], HOSTILE[2]], strict=True):
        page.keyboard.press(key)
        expect(selected(page)).to_have_text(name)
        expect(page.locator(".gx-tensor-name")).to_have_text(name)
    page.get_by_role("button", name="Table").click()
    expect(page.locator(".gx-table .gx-name")).to_have_text(HOSTILE)
    page.get_by_label("Find a node").fill("<")
    expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(2)
    assert page.evaluate("[window.broken, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_a_lone_nan_in_a_large_tensor_has_its_colour_and_can_be_zoomed_to(report):
    page = report(patched(rand(0, 1000, 1000), setting((900, 17), np.nan)))
    expect(page.locator(".gx-where")).to_have_text("at [900, 17] ✕ wrong")
    page.locator(".gx-heatmap").first.hover(position={"x": 200, "y": 2})
    place_of(page, "")  # waits for the next paint
    magenta = [picture.evaluate(COUNT_PIXELS, [255, 61, 242]) > 0 for picture in page.locator(".gx-heatmap").all()]
    assert magenta == [True, False, True]
    page.locator(".gx-notable tr").nth(1).click()
    expect(page.locator(".gx-slice")).to_have_text("Slice [836:964, 0:128]")
    expect(page.locator(".gx-value").first).to_have_text("NaN")


@pytest.mark.parametrize(
    ("x", "wrong", "shown"),
    [
        (np.array(1.5, np.float16), 2, ["2", "1.5", "0.5"]),
        (np.array([True]), False, ["false", "true", "-1"]),
        (np.array([2**62]), 2**62 + 1, [str(2**62 + 1), str(2**62), "1"]),
    ],
)
def test_scalars_booleans_and_integers_are_spelled_exactly(report, x, wrong, shown):
    expect(report(patched(x, setting(..., wrong))).locator(".gx-value")).to_have_text(shown)


def test_a_failed_node_opens_on_its_input_and_an_empty_tensor_says_so(report):
    model, feeds = one_node("Reshape", rand(0, 0, 3), ints(5))
    page = report(gpuonnx.Session(model).diff(feeds))
    expect(page.locator(".gx-message")).to_contain_text("The CPU rejects this node")
    expect(page.locator(".gx-inspector")).to_contain_text(re.compile(r"x0.*float32\[0, 3\].*no elements"))


def test_the_theme_follows_the_page_and_its_switch(report, flawed):
    page = report(flawed.diff())
    page.emulate_media(color_scheme="dark")
    expect(page.locator(".gx-explorer")).to_have_css("background-color", "rgb(22, 24, 28)")
    page.get_by_role("button", name="Theme").click()
    expect(page.locator(".gx-explorer")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_scopes_that_feed_each_other_are_laid_out_and_a_long_edge_is_a_stub(report):
    nodes = [op("Neg", f"t{at}", f"t{at + 1}") for at in range(40)] + [op("Add", "t1 t40", "y")]
    for at, node in enumerate(nodes[:40]):
        node.name = f"/{'ab'[at % 2]}/Neg_{at}"
    feeds = {"t0": rand(0, 2)}
    page = report(gpuonnx.Session(model_of(nodes, feeds)).diff(feeds))
    assert place_of(page, "a")["y"] < place_of(page, "b")["y"] < place_of(page, "Add_y")["y"]
    page.get_by_label("View").select_option(label="All unfolded")
    find(page, "Neg_1")
    place = place_of(page, "/b/Neg_1")
    page.locator(".gx-graph").click(position={"x": place["x"] + 53, "y": place["y"] + 19})
    expect(selected(page)).to_have_text("/a/Neg_2")


def test_the_graph_leads_through_a_loop(report):
    session, feeds = looping_session()
    page = report(session.diff(feeds))
    page.locator("[data-tensor=y]").click()
    expect(page.locator(".gx-pictures b").first).to_have_text("GPU")
    page.get_by_label("View").select_option(label="Neighbourhood")
    assert place_of(page, "Loop_y/iteration 3/Add_doubled")["y"] < place_of(page, "Neg_z")["y"]


def test_the_table_holds_10000_rows_with_few_elements(report):
    feeds = {"t0": rand(0, 1)}
    nodes = [op("Neg", f"t{at}", f"t{at + 1}") for at in range(10_000)]
    page = report(gpuonnx.Session(model_of(nodes, feeds, outputs="t10000"), "cpu").diff(feeds))
    expect(page.locator(".gx-headline")).to_contain_text("Nothing was checked")
    assert place_of(page, "Neg_t10000")
    page.get_by_role("button", name="Table").click()
    expect(page.locator("[role=row][aria-selected=true]")).to_contain_text("Neg_t10000")
    assert page.locator(".gx-table-body > *").count() < 50
    page.get_by_label("Filter").fill("t999")
    expect(page.get_by_text("11 rows")).to_be_visible()


def test_the_header_tells_the_outputs_and_an_unstable_node_opens_on_what_it_magnified(report):
    model, feeds = reported_cases.topk_near_ties_before_gridsample()
    page = report(gpuonnx.Session(model).diff(feeds))
    expect(page.locator(".gx-outputs")).to_contain_text("from a float64 run")
    expect(page.locator(".gx-named")).to_contain_text("≈ TopK_best (impact 0.")
    expect(page.locator(".gx-tensor-head")).to_contain_text("chosen")


def test_minilm_with_many_culprits_stays_under_5_mb(report, tmp_path):
    session = gpuonnx.Session(downloaded("minilm"))
    products = [node.outputs[0] for node in session._graph.nodes if node.op_type == "MatMul"]
    diff = session.diff(padded_sentence(), patch=dict.fromkeys(products, lambda y: y * np.float32(1.01)))
    page = report(diff)
    assert (tmp_path / "report.html").stat().st_size < 5e6
    worst = max(diff.culprits, key=lambda finding: finding.impact)
    expect(selected(page)).to_have_text(worst.node)
    expect(page.locator(".gx-named")).to_contain_text(f"{len(products) - 1} more MatMul like it")
    page.keyboard.press("p")
    expect(selected(page)).to_have_text(diff.culprits[diff.culprits.index(worst) - 1].node)
    expect(page.locator(".gx-tensor-head")).to_contain_text("elements wrong")
