"""A promise to users: if this fails, fix the reader, and leave the files and the values as they are."""

import numpy as np
import pytest

import gpuonnx
from tests.results.format_1 import DIFF, SAMPLES, TRACE
from tests.results.shown import exact, explored, round_trip
from tests.support.graphs import verdicts


def test_the_verdicts():
    diff = gpuonnx.load(DIFF)
    assert [(found.sample, found.node, found.verdict, found.cpu_rejects) for found in diff.culprits] == [
        ("small", "scale", "mismatch", False),
        (7, "scale", "mismatch", False),
        (7, "narrow", "overflow", False),
        ("small", "invalid", "error", True),
        (7, "invalid", "error", True),
    ]
    small = diff.samples["small"]
    assert verdicts(small).items() >= {"call/neg": "inherited", "narrow": "ok", "after": "unchecked"}.items()
    row = small.table.set_index("node").loc["scale"]
    assert (row.placement, row.own_error) == ("gpu", pytest.approx(1 / (9 + np.sqrt(538 / 6))))
    assert "Worst at [0, 2]: 10.0 where the CPU gives 9.0" in row.message
    assert (small.provider, small.environment["packages"]["gpuonnx"]) == ("wgpu", "0.1.0")


def test_the_tensors():
    samples = gpuonnx.load(DIFF).samples
    for name, feeds in SAMPLES.items():
        assert {key: exact(value) for key, value in samples[name].trace.feeds.items()} == {
            key: exact(value) for key, value in feeds.items()
        }
    trace, reference = samples["small"].trace, samples["small"].reference
    assert exact(trace["y"]) == exact(np.float32([[-0.5, -3.5, -9.5], [-3.5, -9.5, -18.5]]))
    assert exact(reference["y"]) == exact(np.float32([[-0.5, -3.5, -8.5], [-3.5, -9.5, -17.5]]))
    assert exact(trace["pair"]) == [exact(trace["x"]), exact(trace["scaled"])]
    assert trace["maps"] == [{"a": 1, "b": 2, "c": 3}, {"a": 4, "b": 5, "c": 6}]
    assert exact(samples[7].trace["huge"]) == exact(np.float16([[np.inf, 0, -1]]))


def test_the_explorer():
    overview, answered = explored(gpuonnx.load(DIFF).samples["small"])
    answers = {tuple(question[:3]): answer for question, answer in answered if question[0] != "plane"}
    assert not any("problem" in answer for answer in answers.values())
    nodes = {name: answers["node", at] for at, name in enumerate(overview["nodes"]["name"])}
    assert "last column" in nodes["scale"]["hints"][0]
    assert "@compute" in nodes["scale"]["shaders"][0]
    assert nodes["invalid"]["attributes"] == [["axis", "7"]]
    assert answers["tensor", "scaled", "own"]["wrong"] == 2
    assert answers["tensor", "gain", "own"]["statistics"][0]["mean"] == 2
    assert answers["tensor", "noise", "own"]["bases"] == []  # the reference adopted it


def test_the_trace_and_its_graph():
    trace = gpuonnx.load(TRACE)
    assert isinstance(trace, gpuonnx.Trace)
    assert [error.node for error in trace.errors] == ["invalid"]
    assert exact(trace["y"]) == exact(np.float32([[-0.5, -3.5, -8.5], [-3.5, -9.5, -17.5]]))
    # The CPU computes the function, the branch and the weight from what the file holds.
    assert gpuonnx.compare(trace, {"y": trace["y"] + np.float32(1)}).partings[0].nodes == [
        "scale",
        "call/neg",
        "choose/then_branch/add",
    ]


def test_both_can_be_saved_again():
    round_trip(gpuonnx.load(DIFF))
    round_trip(gpuonnx.load(TRACE))
