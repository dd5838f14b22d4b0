"""The explorer of a comparison of two models."""

from playwright.sync_api import expect

import gpuonnx
from tests.two_models.models import SAMPLES, mlp, quantized
from tests.viz.driving import canvas_texts, place_of


def test_the_plot_leads_to_a_layer_and_to_both_models_tensors(report, tmp_path):
    model = mlp(outlier=1)
    comparison = gpuonnx.compare_models(model, quantized(model, "dynamic", tmp_path), SAMPLES)
    rows, page = comparison.layers.set_index("layer"), report(comparison)
    measures, inspector = page.locator(".gx-measures b"), page.locator(".gx-inspector")
    expect(page.locator(".gx-node-name")).to_have_text("MatMul_h1")
    expect(measures.first).to_have_text(f"{rows.own_sqnr['MatMul_h1']:.1f} dB")
    expect(page.locator(".gx-node-body")).to_contain_text("MatMul_h1_quant")

    plot = page.get_by_label("Own and total SQNR by layer")
    assert "20 dB" in canvas_texts(plot)
    width = plot.bounding_box()["width"]
    plot.click(position={"x": 56 + 9.5 * (width - 68) / len(rows), "y": 40})
    expect(page.locator(".gx-node-name")).to_have_text("MatMul_h3")
    expect(measures.nth(1)).to_have_text(f"{rows.total_sqnr['MatMul_h3']:.1f} dB")
    expect(page.locator(".gx-tensor-name")).to_have_text("h3")
    expect(inspector).to_have_attribute("aria-busy", "false")
    expect(inspector).to_contain_text("bars: Candidate; line: Reference")
    assert place_of(page, "MatMul_h3")

    worst = inspector.locator(".gx-notable")
    own = worst.text_content()
    page.get_by_label("Against").select_option(label="the reference, in each model's own run")
    expect(worst).not_to_have_text(own)
    expect(worst).to_contain_text("Reference")

    page.get_by_role("button", name="Table").click()
    expect(page.locator(".gx-table-head")).to_contain_text("impact")
