"""TopK and Unique."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import gpuonnx
from tests.support.graphs import agrees, ints, one_node, rand, refusal
from tests.support.strategies import FLOATS, INTEGERS, shapes, tensors


def outputs_of(kind, *inputs, **options):
    model, feeds = one_node(kind, *inputs, **options)
    return gpuonnx.Session(model).run(None, feeds), ReferenceEvaluator(model).run(None, feeds)


@given(st.data(), st.sampled_from(FLOATS + INTEGERS), st.booleans(), st.booleans(), st.booleans())
def test_top_k(data, dtype, special, largest, in_order):
    x = data.draw(tensors(shapes(1, 3, max_side=9), dtype, special))
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    k = ints(data.draw(st.integers(0, x.shape[axis])))
    agrees("TopK", x, k, axis=axis, largest=int(largest), sorted=int(in_order), outputs=2)


def test_top_k_as_an_attribute():
    assert agrees("TopK", np.float32([1, 3, 2]), k=2, outputs=2, opset=9).tolist() == [3, 2]


@pytest.mark.parametrize("largest", [0, 1])
def test_ties_keep_their_order_in_a_long_row(largest):
    x = rand(0, 2, 70_001, scale=20).round()
    got, want = outputs_of("TopK", x, ints(70_001), largest=largest, outputs=2)
    np.testing.assert_array_equal(got[1], want[1])


def test_nan_is_greatest_and_the_zeros_tie():
    x = np.float32([0.0, -np.nan, -0.0, np.inf, -1e-40, np.nan, 0.0])
    agrees("TopK", x, ints(7), outputs=2)
    assert outputs_of("TopK", x, ints(7), outputs=2)[0][1].tolist() == [1, 5, 3, 0, 2, 6, 4]


def test_k_beyond_the_axis_is_explained():
    assert "must be one number in [0, 3]" in refusal("TopK", rand(0, 3), ints(4), outputs=2)


@given(st.data(), st.sampled_from([*FLOATS, *INTEGERS, np.bool_]), st.booleans(), st.booleans())
def test_unique(data, dtype, special, in_order):
    x = data.draw(tensors(shapes(1, 3), dtype, special))
    axis = data.draw(st.none() | st.integers(-x.ndim, x.ndim - 1))
    repeated = np.concatenate([x, np.flip(x, axis or 0), x], axis or 0)
    agrees("Unique", repeated, axis=axis, sorted=int(in_order), outputs=4)


@pytest.mark.parametrize(("shape", "axis"), [((80_000,), None), ((3, 500, 3), 1)])
@pytest.mark.parametrize("in_order", [0, 1])
def test_unique_of_many(shape, axis, in_order):
    x = np.random.default_rng(0).integers(0, 2 if axis else 30_000, shape) << 33
    for got, want in zip(*outputs_of("Unique", x, axis=axis, sorted=in_order, outputs=4), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
