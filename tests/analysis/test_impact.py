"""What matters comes first."""

import numpy as np
import pytest

import gpuonnx
from gpuonnx.analysis.diff import impact
from gpuonnx.providers.ort.provider import HostTensor, OrtProvider
from tests.support.cases import CASES
from tests.support.graphs import ints, model_of, op, rand
from tests.support.lowered import replace_execute

F32 = np.float32


def layers(count=12):
    nodes = [op("Erf", f"h{at}", f"h{at + 1}") for at in range(count)] + [op("Softmax", f"h{count}", "y")]
    feeds = {"h0": rand(0, 8, 16)}
    return model_of(nodes, feeds), feeds


def test_each_culprit_has_the_impact_that_it_has_alone():
    model, feeds = layers(3)
    session, faults = gpuonnx.Session(model), {"h1": lambda h: h * F32(1.2), "h3": lambda h: h * F32(1.01)}
    alone = [session.diff(feeds, patch={name: fault}) for name, fault in faults.items()]
    assert [diff.culprits[0].impact for diff in alone] == pytest.approx([diff.outputs.error[0] for diff in alone], 1e-3)
    together = [finding.impact for finding in session.diff(feeds, patch=faults).culprits]
    assert together == pytest.approx([diff.outputs.error[0] for diff in alone], 0.1)


def test_the_summary_groups_like_culprits_and_leads_with_the_most_harmful():
    model, feeds = layers()
    patch = {f"h{at + 1}": lambda h: h * F32(1.001) for at in range(12)} | {"y": lambda y: y * F32(1.3)}
    diff = gpuonnx.Session(model).diff(feeds, patch=patch)
    assert [finding.op_type for finding in diff.culprits] == ["Erf"] * 12 + ["Softmax"]
    first, second = (line for line in repr(diff).splitlines() if line.startswith("mismatch"))
    assert "Softmax_y" in first
    assert max(diff.culprits[:12], key=lambda finding: finding.impact).node in second
    assert "11 more Erf nodes" in repr(diff)


def test_past_the_limit_each_kind_is_still_measured(monkeypatch):
    monkeypatch.setattr(impact, "_MAX_REPLAYS", 3)
    monkeypatch.setattr(impact, "_MAX_REPLAYED_BYTES", 0)
    model, feeds = layers()
    patch = {f"h{at + 1}": lambda h: h * F32(1.1) for at in range(12)} | {"y": lambda y: y * F32(1.001)}
    culprits = gpuonnx.Session(model).diff(feeds, patch=patch).culprits
    assert [finding.op_type for finding in culprits if finding.impact > 0] == ["Erf", "Erf", "Softmax"]


def test_a_culprit_that_changes_no_output_says_so_and_borrows_nothing(webgpu, monkeypatch):
    """Both faults lead to the output, but the first lies in a row that is sliced off."""
    model, feeds = CASES["matmul_fp16_long_inner_dimension"]()
    model.graph.node[0].output[0] = "product"
    more = [op("Neg", "side", "negated"), op("Slice", "negated zero one", "kept"), op("Add", "product kept", "y")]
    feeds["side"] = np.ones((2, 1), np.float16)
    execute = OrtProvider.execute

    def wrong_in_the_last_row(self, node, *arguments):
        results = execute(self, node, *arguments)
        return [HostTensor(results[0].value * np.float16([[1], [2]]))] if node.op_type == "Neg" else results

    replace_execute(monkeypatch, wrong_in_the_last_row)
    nodes = [*more[:2], model.graph.node[0], more[2]]
    harmless, harmful = webgpu(model_of(nodes, feeds, {"zero": ints(0), "one": ints(1)})).diff(feeds).culprits
    assert (harmless.impact, harmless.node, harmful.impact > 0.1) == (0, "Neg_negated", True)
    assert "It changes no output" in harmless.message
    assert "wrong too" not in harmless.message
    assert "The whole model is wrong too" in harmful.message


def test_failures_overflows_and_wrong_shapes_have_impacts(webgpu):
    def impacts(name):
        model, feeds = CASES[name]()
        return [(finding.cause, finding.impact) for finding in webgpu(model).diff(feeds).culprits]

    assert impacts("matmul_empty_inner_dimension") == [("crash", np.inf)]
    assert impacts("slice_reverse_to_int64_max") == [("shape", 1)]  # its output is the slice's size
    assert impacts("layernorm_decomposed_fp16_outlier") == [("overflow", pytest.approx(0.58, abs=0.05))]
    model, feeds = CASES["layernorm_decomposed_large_mean"]()
    diff = webgpu(model).diff(feeds)
    assert (diff.culprits[0].cause, diff.culprits[0].impact) == ("fusion", pytest.approx(diff.outputs.error[0], 0.05))
