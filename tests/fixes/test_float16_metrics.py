"""Judging a float16 conversion on several samples, by its error or by a metric."""

import json
from functools import partial

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx import cli, demo
from gpuonnx.analysis.outputs.metrics import accuracy_goal
from gpuonnx.fixes.float16.error import DEFAULT_TOLERANCE, row_error
from tests.fixes.test_float16 import with_an_outlier
from tests.support.graphs import ints, model_of, op, rand

KEEP = ["Pow_squared", "ReduceMean_variance"]


def quiet_and_loud():
    model, loud = with_an_outlier()
    return model, {"quiet": {"x": rand(1, 1, 6, 96)}, "loud": loud, "other": {"x": rand(2, 1, 6, 96)}}


def test_one_sample_that_overflows_decides():
    model, samples = quiet_and_loud()
    session = gpuonnx.Session(model)
    assert session.float16(samples["quiet"]).survives
    report = session.float16(samples=samples)
    assert report.keep == KEEP and "Of 3 samples, float16 changes 'loud' most" in repr(report)
    assert (report.samples.error > 0.5).tolist() == [False, True, False] and report.samples.error_after.max() < 0.002
    assert [found.sample for found in report.diff.culprits] == ["loud"]
    assert report.table.set_index("tensor").largest["x"] == 700


def test_a_metric_takes_the_place_of_the_tolerance():
    model, samples = quiet_and_loud()
    float16 = partial(gpuonnx.Session(model).float16, list(samples.values()))
    report = float16(metric="cosine")
    assert (report.keep, report.score) == (KEEP, pytest.approx(np.sqrt(5 / 6), abs=1e-3))  # one row of six is zero
    assert report.score_after > 0.99999 and "Goal: a cosine of at least 0.999." in repr(report)
    assert float16(metric="cosine", at_least=0.9).survives
    assert float16(metric="cosine", at_least=0.9, tolerance=0.1).keep == KEEP
    report = float16(metric="top1")
    assert (report.keep, report.score, report.score_after) == (KEEP, 17 / 18, 1)


def test_a_function_is_averaged_over_the_samples():
    def live_rows(outputs, expected):
        expected["y"][:] = 0  # must not reach later trials
        return outputs["y"].any(-1).mean()

    model, samples = quiet_and_loud()
    report = gpuonnx.Session(model).float16(samples=samples, metric=live_rows, at_least=1)
    assert (report.keep, report.score) == (KEEP, pytest.approx(17 / 18))
    assert report.error_after < 0.002 and report.to_dict()["metric"] == "live_rows"


def test_top1_sees_a_tie_that_the_error_does_not():
    scores = np.float32([[1, 1.0001, 0], [0, 1, 2]])
    session = gpuonnx.Session(model_of([op("Abs", "x", "y")], {"x": scores}))
    assert session.float16(scores).survives
    assert session.float16(scores, metric="top1").score == 0.5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metric": "cosin"}, "Did you mean 'cosine'"),
        ({"metric": min}, "needs at_least"),
        ({"at_least": 0.9}, "no metric"),
        ({"metric": "top1", "at_least": 99}, "at most 1"),
        ({"metric": lambda got, want: got, "at_least": 1}, "returned dict"),
        ({"samples": []}, "at least one sample"),
    ],
)
def test_bad_arguments_name_their_cause(options, cause):
    with pytest.raises(gpuonnx.InputError, match=cause):
        gpuonnx.Session(demo.MODEL, "cpu").float16(**options)


def test_lost_outputs_score_nothing_and_labels_are_compared_as_they_are():
    scores = np.float32([[5, 1], [5, 1]])
    for metric in ("cosine", "top1"):
        pairs = [(scores * np.nan, scores), (scores[:1], scores), (ints(7, 8), ints(7, 9))]
        assert [accuracy_goal(metric).score([({"y": got}, {"y": want})]) for got, want in pairs] == [0, 0, 0.5]


def test_the_error_sees_one_lost_row_but_not_one_noisy_element_or_a_clamped_mask():
    want = rand(0, 1, 4000, 384)
    lost, noisy, masked = want.copy(), want.copy(), want.copy()
    lost[0, 9], masked[..., :9] = 0, -3e38
    noisy[0, 9, 9] += 0.1
    assert row_error(lost, want) > 0.9 and row_error(noisy, want) < DEFAULT_TOLERANCE / 3
    assert row_error(np.maximum(masked, -65504), masked) == 0
    assert row_error(np.where(masked < -1e30, 0, masked), masked) > 0.9


def test_the_command_line_takes_several_inputs_and_a_metric(tmp_path, capsys):
    model, samples = quiet_and_loud()
    onnx.save(model, tmp_path / "model.onnx")
    command = ["float16", str(tmp_path / "model.onnx"), "--json"]
    for name, feeds in samples.items():
        np.savez(tmp_path / name, **feeds)
        command += ["--inputs", str(tmp_path / f"{name}.npz")]
    assert cli.main([*command, "--top1", "0.9"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["metric"], result["score"], len(result["samples"])) == ("top1", 17 / 18, 3)
    assert cli.main([*command, "--cosine", "0.99"]) == 1


@pytest.mark.parametrize("x", [np.full((2, 4), np.nan, np.float32), np.zeros((0, 4), np.float32)])
def test_outputs_that_hold_no_value_confirm_nothing(x):
    session = gpuonnx.Session(model_of([op("Exp", "x", "y")], {"x": x}, dims={"x": ["n", 4]}), "cpu")
    report = session.float16({"x": x})
    assert not report.survives and report.keep is None and "'y' is NaN or empty in every sample" in repr(report)
    assert session.float16(samples=[{"x": x}, {"x": np.ones((2, 4), np.float32)}]).survives
    with pytest.raises(gpuonnx.InputError, match="tolerance is True"):
        session.float16({"x": x}, tolerance=True)
