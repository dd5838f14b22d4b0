"""What the inspector is told about a tensor, without a browser."""

import base64
import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import gpuonnx
from gpuonnx.viz.views.downsample import TensorView
from gpuonnx.viz.views.queries import QueryHandler, tensor_question
from tests.support.graphs import model_of, one_node, op, rand
from tests.viz.models import patched, setting


def opened(result, name="y", basis="own", item=0):
    """The tensor's summary and its opening slice, as the page receives them."""
    answered = list(QueryHandler(result._view_model).with_follow_ups([*tensor_question(name, basis)[:3], item]))
    return [answer for _, answer in json.loads(json.dumps(answered, allow_nan=False))]


def unpacked(packed):
    return np.frombuffer(base64.b64decode(packed["data"]), packed["dtype"])


@given(array_shapes(min_dims=2, max_dims=5, max_side=4), st.data())
def test_a_plane_is_the_slice_that_numpy_gives(shape, data):
    x = rand(0, *shape)
    rows, columns, *rest = data.draw(st.permutations(range(len(shape))))
    index = [data.draw(st.integers(0, size - 1)) for size in shape]
    expected = x.transpose(*rest, rows, columns)[tuple(index[axis] for axis in rest)]
    np.testing.assert_array_equal(TensorView(x).plane(rows, columns, index, None).got, expected)


def test_one_bad_element_in_16_million_is_in_the_picture():
    expected = np.tile(rand(0, 4096), (4096, 1))
    got = expected * np.float32(1 + 1e-7)
    got[3001, 77] += 1e-3
    view = TensorView(got, expected)
    assert view.notable(1) == [(3001, 77)]
    plane = view.plane(0, 1, (0, 0), None)
    cell = np.unravel_index(np.abs(plane.got - plane.expected).argmax(), plane.got.shape)
    assert (plane.got.shape, plane.rows[cell], plane.columns[cell]) == ((128, 128), 3001, 77)
    assert view.plane(0, 1, (0, 0), (3000, 70)).got[1, 7] == got[3001, 77]


def test_a_wrong_element_is_shown_before_a_larger_error_that_is_within_its_bound():
    expected, got, wrong = np.ones(1000), np.ones(1000), np.arange(1000) == 999
    got[998], got[999] = 5, 1.01
    plane = TensorView(got, expected, wrong).plane(None, 0, (0,), None)
    assert (plane.columns[0, -1], plane.wrong.sum()) == (999, 1)


def test_it_opens_on_the_slice_with_the_worst_error():
    x = rand(0, 3, 4, 5, 6)
    summary, plane = opened(patched(x, setting((2, 1, 3, 4), 99)))
    assert (summary["wrong"], summary["labels"]) == (1, ["GPU", "CPU"])
    assert summary["notable"] == [
        {"index": [2, 1, 3, 4], "cells": ["99.0", str(x[2, 1, 3, 4]), f"{99 - x[2, 1, 3, 4]:+.3g}"]}
    ]
    np.testing.assert_array_equal(unpacked(plane["values"][1]), x[2, 1].ravel())
    assert np.flatnonzero(unpacked(plane["wrong"])).tolist() == [3 * 6 + 4]


@pytest.mark.parametrize("shape", [(), (1,), (7,), (1, 1), (300, 1), (2,) * 9])
@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, np.float64, ml_dtypes.bfloat16, np.int64, np.uint8, np.int8, np.bool_]
)
def test_any_rank_and_dtype_has_a_picture(shape, dtype):
    summary, plane = opened(patched(np.zeros(shape, dtype), setting((-1,) * len(shape), 1)))
    assert summary["notable"][0]["index"] == [size - 1 for size in shape]
    assert sum(summary["histogram"]["counts"][0]) == summary["size"]
    assert (unpacked(plane["values"][0]).max(), unpacked(plane["values"][1]).max()) == (1, 0)


def test_large_integers_stay_exact():
    summary, plane = opened(patched(np.array([2**62, 5]), setting(0, 2**62 + 1)))
    assert summary["notable"][0]["cells"] == [str(2**62 + 1), str(2**62), "+1"]
    assert unpacked(plane["values"][0])[0] == 2**62 + 1


def test_nan_infinity_and_mask_values_are_counted_and_do_not_set_the_scale():
    x = np.array([1, 2, 3, -3.4e38, np.inf, -np.inf, 0], np.float32)
    summary, plane = opened(patched(x, setting(6, np.nan)))
    assert summary["statistics"][0] == {
        "special": {"NaN": 1, "+Inf": 1, "-Inf": 1, "extreme": 1},
        "min": 1,
        "max": 3,
        "mean": 2,
    }
    assert plane["range"] == [0, 3]


@pytest.mark.parametrize("values", [[np.nan, np.nan], [1.7e308, -1.7e308, 1.7e308], [5e-324, 0]])
def test_extreme_floats_still_make_valid_json(values):
    summary, _ = opened(patched(np.array(values), lambda y: np.ones_like(y)))
    assert summary["wrong"] == len(values)


def test_empty_tensors_strings_and_sequences_are_shown():
    feeds = {"x": rand(0, 0, 3), "words": np.array(["a", "<b>"], object), "z": rand(0, 2)}
    nodes = [op("Identity", "x", "y"), op("Identity", "words", "w"), op("SequenceConstruct", "x z", "s")]
    diff = gpuonnx.Session(model_of(nodes, feeds, outputs="y w s")).diff(feeds)
    assert opened(diff)[0]["texts"][0] == []
    assert opened(diff, "w")[0]["texts"][0] == ["a", "<b>"]
    summary, plane = opened(diff, "s", item=1)
    assert summary["items"] == 2
    np.testing.assert_array_equal(unpacked(plane["values"][0]), feeds["z"])


def test_a_wrong_shape_shows_each_side_alone():
    diff = patched(rand(0, 2, 3), np.transpose)
    summary, _ = opened(diff)
    assert (summary["shape"], summary["labels"]) == ([3, 2], ["GPU"])
    assert "float32[2, 3]" in summary["note"]
    summary, _ = opened(diff, basis="reference")
    assert (summary["shape"], summary["labels"]) == ([2, 3], ["CPU"])


def test_what_the_cpu_computed_is_neither_labelled_gpu_nor_compared_with_itself():
    model, feeds = one_node("Relu", rand(0, 4))
    summary, _ = opened(gpuonnx.Session(model, on_cpu=["Relu"]).diff(feeds))
    assert (summary["labels"], summary["bases"]) == (["This run"], [])


def test_a_culprit_is_held_against_the_cpu_on_its_real_inputs_and_against_the_pure_run():
    feeds = {"x": np.ones(4, np.float32)}
    model = model_of([op("Neg", "x", "a"), op("Neg", "a", "y")], feeds)
    diff = gpuonnx.Session(model).diff(feeds, patch={"a": lambda a: a * 2, "y": lambda y: y * 3})
    assert opened(diff)[0]["notable"][0]["cells"] == ["6.0", "2.0", "+4"]
    assert opened(diff, basis="total")[0]["notable"][0]["cells"] == ["6.0", "1.0", "+5"]
