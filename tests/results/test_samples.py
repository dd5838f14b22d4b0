import json

import numpy as np
import pytest

import gpuonnx
from gpuonnx import demo
from gpuonnx.testing import MatchFailed, assert_matches
from tests.results.shown import round_trip
from tests.support.graphs import model_of, op

# Squaring overflows float16 from 256 on.
CALM, LOUD, LOUDER = ({"x": np.float16(values)} for values in ([1, 2], [1, 300, 2], [900]))
MODEL = model_of([op("Mul", "x x", "square"), op("Sqrt", "square", "y")], CALM, dims={"x": ["n"]})


@pytest.fixture(scope="module")
def squaring():
    return gpuonnx.Session(MODEL)


def test_each_finding_names_its_sample(squaring):
    diff = squaring.diff(samples={"calm": CALM, "loud": LOUD, "louder": LOUDER})
    assert [(found.node, found.sample) for found in diff.culprits] == [("Mul_square", "loud"), ("Mul_square", "louder")]
    assert "in sample 'louder'" in repr(diff.culprits[1])
    assert (diff.ok, diff.coverage, diff.samples["calm"].ok) == (False, 1, True)
    assert (diff.sample, diff.trace["x"].tolist()) == ("loud", [1, 300, 2])
    assert diff.table[diff.table.verdict == "overflow"]["sample"].tolist() == ["loud", "louder"]
    assert repr(diff).startswith("Found 1 culprit. Checked 6 of 6 data nodes, over 3 samples.\n")
    assert "With a culprit: 'loud', 'louder'. Clean: 'calm'." in repr(diff)
    report = json.loads(json.dumps(diff.to_dict()))
    assert [found["sample"] for found in report["culprits"]] == ["loud", "louder"]
    assert [(each["sample"], each["ok"]) for each in report["samples"]][:2] == [("calm", True), ("loud", False)]
    assert round_trip(diff).culprits == diff.culprits


def test_the_forms_of_samples(squaring):
    for diff in (squaring.diff([CALM, LOUD]), squaring.diff(samples=(feeds["x"] for feeds in (CALM, LOUD)))):
        assert [found.sample for found in diff.culprits] == [1]
    generated = squaring.diff(samples=2, seed=5, dims={"n": 3})
    assert generated.ok
    assert list(generated.samples) == ["seed 5", "seed 6"]
    assert generated.samples["seed 6"].trace["x"].tolist() == squaring.trace(seed=6, dims={"n": 3})["x"].tolist()
    single = squaring.diff([1, 300])  # a bare array
    assert (single.samples, single.culprits[0].sample) == ({}, None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"samples": [CALM, {"z": 1}]}, "Sample 1: The model has no input 'z'"),
        ({"samples": [None]}, "Sample 0: "),
        ({"samples": CALM}, "the feeds of one run"),
        ({"samples": []}, "at least one"),
        ({"samples": 0}, "at least one"),
        ({"samples": "a.npz"}, "must be a list of feeds"),
        ({"samples": 2, "feeds": CALM}, "cannot both be given"),
    ],
)
def test_bad_samples_are_refused_before_any_runs(squaring, arguments, cause):
    with pytest.raises(gpuonnx.InputError, match=cause):
        squaring.diff(patch={"y": pytest.fail}, **arguments)


def test_assert_matches_returns_a_diff_that_is_ok(squaring):
    assert assert_matches(MODEL, CALM, provider="wgpu", min_coverage=1).trace["y"].tolist() == [1, 2]
    assert len(assert_matches(squaring, samples=2).samples) == 2


def test_assert_matches_fails_with_the_summary(flawed):
    with pytest.raises(AssertionError) as failure:
        assert_matches(demo.MODEL, kernels=[demo.flawed_softmax], save="failed.gpuonnx")
    assert str(failure.value) == f"{flawed}\n\nTo explore it: gpuonnx.load('failed.gpuonnx')"
    assert failure.value.diff.culprits == gpuonnx.load("failed.gpuonnx").culprits == flawed.culprits
    with pytest.raises(MatchFailed, match=r"(?s)overflow in sample 1.*Cannot write no/folder"):
        assert_matches(MODEL, [CALM, LOUD], save="no/folder")


def test_assert_matches_does_not_pass_what_was_not_checked():
    with pytest.raises(MatchFailed, match="Nothing was checked"):
        assert_matches(MODEL, CALM, "cpu")
    with pytest.raises(MatchFailed, match=r"The coverage is 0\.5, and min_coverage is 1"):
        assert_matches(MODEL, CALM, on_cpu=["Mul"], min_coverage=1)
    mostly_pinned = model_of([op("Abs", "x", "a"), op("Abs", "a", "b"), op("Neg", "b", "y")], CALM)
    with pytest.warns(UserWarning, match="little was checked"):
        assert_matches(mostly_pinned, on_cpu=["Abs"])


def test_assert_matches_refuses_bad_options(squaring):
    for options, cause in [
        ({"sampels": 2}, "Did you mean 'samples'"),
        ({"provider": "cpu"}, "cannot be given with a Session"),
        ({"min_coverage": 90}, "from 0 to 1"),
    ]:
        with pytest.raises(gpuonnx.InputError, match=cause):
            assert_matches(squaring, **options)
