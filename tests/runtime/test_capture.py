import numpy as np
import pytest
from onnx import helper

import gpuonnx
from gpuonnx.providers.wgpu.provider import WgpuProvider
from tests.support.deep_models import TENSOR_BYTES, layers, off
from tests.support.graphs import blamed, model_of, op, rand


@pytest.mark.parametrize(
    ("capture", "kept"),
    [("Sin", "s0 s1 s2"), (["m1", "Add_a0"], "a0 m1"), (["*2"], "m2 s2 a2"), (["Mat*_m0", "x"], "m0"), ([], "")],
)
def test_a_trace_keeps_what_is_asked_for_and_the_feeds_and_outputs(capture, kept):
    model, feeds = layers(depth=3, rows=4)
    session = gpuonnx.Session(model)
    trace, whole = session.trace(feeds, capture=capture), session.trace(feeds)
    assert list(trace) == ["x", *kept.split(), "y"]
    for name in trace:
        np.testing.assert_array_equal(trace[name], whole[name])
    with pytest.raises(KeyError, match="`capture` left it out"):
        trace["a1"]


def test_a_trace_reads_back_nothing_else(monkeypatch):
    model, feeds = layers(depth=3, rows=4)
    fetched, download = [], WgpuProvider.download
    monkeypatch.setattr(WgpuProvider, "download", lambda self, handle: fetched.append(1) or download(self, handle))
    gpuonnx.Session(model).trace(feeds, capture="s1")
    assert len(fetched) == 2


def test_paths_into_functions_can_be_captured():
    feeds = {"x": rand(0, 4)}
    body = [op("Neg", "a", "b"), op("Exp", "b", "c")]
    function = helper.make_function("local", "F", ["a"], ["c"], body, [helper.make_opsetid("", 21)])
    session = gpuonnx.Session(model_of([op("F", "x", "y", domain="local")], feeds, functions=[function]))
    for capture in ("Neg", "F_y/b", "F_y/Neg*"):
        assert list(session.trace(feeds, capture=capture)) == ["x", "F_y/b", "y"]
        assert list(session.diff(feeds, capture=capture).trace) == ["x", "F_y/b", "y"]


@pytest.mark.parametrize("provider", ["wgpu", "ort:webgpu"])
def test_a_diff_judges_every_node_and_keeps_the_evidence(provider, request, tmp_path):
    model, feeds = layers(depth=4)
    session = gpuonnx.Session(model) if provider == "wgpu" else request.getfixturevalue("webgpu")(model)
    diff = session.diff(feeds, patch={"s2": off}, capture=["a0"])
    assert diff.table.equals(session.diff(feeds, patch={"s2": off}).table)
    assert "inherited" in set(diff.table.verdict)
    assert list(diff.trace) == list(diff.reference) == ["x", "a0", "m2", "s2", "y"]
    diff.to_html(tmp_path / "report.html")


def test_an_overflow_is_found_whatever_is_captured():
    feeds = {"x": rand(0, 8, scale=400, dtype=np.float16)}
    nodes = [op("Neg", "x", "a"), op("Mul", "a a", "b"), op("Add", "b a", "c"), op("Sqrt", "c", "y")]
    assert blamed(gpuonnx.Session(model_of(nodes, feeds)).diff(feeds, capture=[])) == [("Mul_b", "overflow")]


def test_a_healthy_diff_that_captures_little_needs_no_disk():
    model, feeds = layers(depth=20)
    diff = gpuonnx.Session(model, memory_budget=24 * TENSOR_BYTES).diff(feeds, capture=[])
    assert diff.ok
    assert diff._record.budget.spilled == 0


@pytest.mark.parametrize(
    ("capture", "message"), [("Matmul", "Did you mean 'MatMul'"), (["q*"], "no node, tensor"), (3, "must list")]
)
def test_a_choice_that_matches_nothing_is_refused(capture, message):
    with pytest.raises(gpuonnx.InputError, match=message):
        gpuonnx.Session(layers()[0]).trace(capture=capture)
