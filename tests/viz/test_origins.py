"""PyTorch modules and source lines in the explorer."""

import pytest

pytest.importorskip("torch")

from playwright.sync_api import expect

import gpuonnx
from tests.support.exported import encoder, with_second_softmax_wrong
from tests.support.graphs import model_of, op, rand
from tests.viz.driving import find, place_of
from tests.viz.models import HOSTILE


def test_the_panel_the_graph_the_table_and_the_search_know_the_modules(report):
    page = report(with_second_softmax_wrong(encoder(dynamo=True)))
    origin = page.locator(".gx-origin .gx-code")
    expect(origin).to_contain_text(["blocks.1.attn", "weights = scores.softmax(-1)"])
    assert place_of(page, "blocks.0") and place_of(page, "blocks.1.attn") and not place_of(page, "blocks.0.attn")

    find(page, "blocks.0.ln_1")
    expect(origin.first).to_have_text("blocks.0.ln_1")
    expect(page.locator(".gx-inspector")).to_have_attribute("aria-busy", "false")

    page.get_by_role("button", name="Table").click()
    page.get_by_label("Filter").fill("scores.softmax")
    expect(page.locator(".gx-table-body .gx-table-row")).to_contain_text(["blocks.0.attn", "blocks.1.attn"])


def test_markup_in_a_module_or_a_line_stays_text(report):
    node, feeds = op("Neg", "x", "y"), {"x": rand(0, 3)}
    module, code = "<img src=x onerror=alert(1)>", HOSTILE[0].replace("\n", " ")
    node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr([module, "neg"]))
    node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=f'File "m.py", line 1, in f\n    {code}')
    page = report(gpuonnx.Session(model_of([node], feeds)).diff(feeds, patch={"y": abs}))
    expect(page.locator(".gx-origin .gx-code")).to_have_text([module, f"m.py:1: {code}"])
