"""The timeline of a decoding loop, in a report."""

import pytest
from playwright.sync_api import expect

import gpuonnx
from tests.support.decoders import decoder_only, word_tokenizer
from tests.viz.driving import open_step, step_button

pytestmark = pytest.mark.slow

LATE_FAULT = {"shares": lambda x: -4 * x if x.shape[-1] >= 9 else x}


def test_a_click_on_a_token_opens_its_step(report):
    diff = gpuonnx.Session(decoder_only()).decode("w3 w1 w4 w1 w5", 10, patch=LATE_FAULT, tokenizer=word_tokenizer())
    page = report(diff)
    expect(page.locator(".gx-timeline")).to_contain_text("The first culprit is at step 4: the Softmax node 'softmax'.")
    expect(page.locator(".gx-step .gx-token > :first-child")).to_have_text(list(diff.steps.text))
    expect(step_button(page, 4)).to_have_attribute("aria-pressed", "true")
    expect(step_button(page, 4).locator(".gx-cpu")).to_have_text(diff.steps.reference_text[4])
    clean, wrong = (step_button(page, at).locator(".gx-meter span").bounding_box()["height"] for at in (3, 4))
    assert wrong > 25 > 10 > clean
    open_step(page, 1, "Found no culprit")
    expect(page.locator(".gx-notes")).to_contain_text("Of this step's tensors, only the inputs")
    open_step(page, 8, "Found 1 culprit")
    expect(page.locator(".gx-tensor-name")).to_have_text("shares")


def test_tokens_stay_text_and_a_step_without_a_diff_cannot_be_opened(report):
    class Markup:
        encode = None

        def decode(self, ids, skip_special_tokens):
            return "<img src=x>\n" * len(ids)

    page = report(gpuonnx.Session(decoder_only()).decode([3, 1], 4, tokenizer=Markup(), quick=True))
    expect(step_button(page, 0).locator(".gx-token")).to_have_text("<img src=x>↵")
    expect(step_button(page, 1)).to_be_enabled()
    expect(step_button(page, 2)).to_be_disabled()


def test_an_ordinary_diff_has_no_timeline(report, flawed):
    expect(report(flawed.diff()).locator(".gx-timeline")).to_be_hidden()
