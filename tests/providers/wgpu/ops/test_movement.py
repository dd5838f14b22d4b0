"""Views, data movement, generators and Pad."""

import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from onnx import TensorProto, numpy_helper

import gpuonnx
from tests.providers.wgpu.ops.drawing import anything, axes_of, numbers
from tests.support.graphs import agrees, ints, one_node, rand, refusal
from tests.support.strategies import FLOATS, INTEGERS, shapes, tensors


@given(anything(shapes(min_dims=1)), st.data())
def test_views(x, data):
    axis = data.draw(axes_of(x))
    assert_array_equal(agrees("Reshape", x, ints(*x.shape[::-1]), allowzero=1), x.reshape(x.shape[::-1]))
    assert agrees("Flatten", x, axis=axis).shape == (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    wider = agrees("Unsqueeze", x, ints(axis))
    assert wider.shape == np.expand_dims(x, axis).shape
    assert_array_equal(agrees("Squeeze", wider, axes=[axis], opset=11), x)


@given(anything(shapes(min_dims=1)), st.data())
def test_transpose(x, data):
    order = data.draw(st.permutations(range(x.ndim)))
    assert_array_equal(agrees("Transpose", x, perm=order), x.transpose(order))


@given(anything(shapes(min_dims=1)), st.data())
def test_slice(x, data):
    ends = st.integers(-7, 7) | st.sampled_from([-(2**63), 2**63 - 1])
    step = data.draw(st.sampled_from([1, 2, -1, -3, 2**63 - 1]))
    agrees("Slice", x, ints(data.draw(ends)), ints(data.draw(ends)), ints(data.draw(axes_of(x))), ints(step))


@given(anything(shapes(min_dims=1)), st.data())
def test_concat_undoes_split(each_reference, x, data):
    axis = data.draw(axes_of(x))
    cuts = sorted(data.draw(st.lists(st.integers(0, x.shape[axis]), max_size=3)))
    sizes, parts = np.diff([0, *cuts, x.shape[axis]]), np.split(x, cuts, axis)
    assert_array_equal(agrees("Split", x, sizes, axis=axis, outputs=len(sizes)), parts[0])
    assert_array_equal(agrees("Concat", *parts, axis=axis), x)


@pytest.mark.parametrize(
    ("size", "options", "first"),
    [
        (7, {"num_outputs": 3}, 3),
        (4, {"num_outputs": 3}, 2),
        (0, {"num_outputs": 3}, 0),
        (6, {"opset": 13}, 2),
        (6, {"opset": 11, "split": [1, 0, 5]}, 1),
    ],
)
def test_split_by_attributes(each_reference, size, options, first):
    assert agrees("Split", rand(0, size), outputs=3, **options).shape == (first,)


@given(anything(shapes(max_dims=3, max_side=3)), st.data())
def test_expand_and_tile(each_reference, x, data):
    target = [data.draw(st.integers(0, 3) if size == 1 else st.sampled_from([1, size])) for size in (1, *x.shape)]
    assert_array_equal(agrees("Expand", x, ints(*target)), np.broadcast_to(x, np.broadcast_shapes(x.shape, target)))
    repeats = data.draw(numbers(0, 3, x.ndim))
    assert_array_equal(agrees("Tile", x, ints(*repeats)), np.tile(x, repeats))


def test_no_axes_are_not_all_axes(each_reference):
    assert agrees("Squeeze", rand(0, 1, 2), ints()).shape == (1, 2)
    assert agrees("Squeeze", rand(0, 1, 2)).shape == (2,)
    assert agrees("Pad", np.float32(3), ints()) == 3


def test_rank_nine():
    x = rand(0, 2, 1, 2, 3, 1, 2, 2, 1, 2)
    agrees("Transpose", x)
    agrees("Tile", x, ints(2, 2, 1, 2, 1, 2, 1, 3, 2))
    agrees("Pad", x, ints(*[1, 0] * 9), mode="edge")


@given(shapes(4, 4, max_side=3), st.integers(1, 3), st.sampled_from(["DCR", "CRD"]), st.data())
def test_space_to_depth_undoes_depth_to_space(each_reference, shape, block, mode, data):
    x = data.draw(anything((shape[0], shape[1] * block**2, *shape[2:])))
    spread = agrees("DepthToSpace", x, blocksize=block, mode=mode)
    assert_array_equal(agrees("SpaceToDepth", spread, blocksize=block, mode=mode, opset=28), x)


@given(shapes(), anything((1,)))
def test_constant_of_shape(each_reference, shape, value):
    y = agrees("ConstantOfShape", ints(*shape), value=numpy_helper.from_array(value))
    assert_array_equal(y, np.full(shape, value[0]), strict=True)


@given(numbers(-20, 20, 3), st.sampled_from([np.int16, np.int32, np.int64, np.float32, np.float16]))
def test_range(values, dtype):
    assume(values[2])
    values = np.array(values) / (4 if dtype in FLOATS else 1)
    assert_array_equal(agrees("Range", *values.astype(dtype), opset=27), np.arange(*values).astype(dtype), strict=True)


def test_range_is_exact_in_int64_and_does_not_drift_in_float32():
    assert agrees("Range", *ints(2**62, 2**62 + 5, 2)).tolist() == [2**62, 2**62 + 2, 2**62 + 4]
    assert len(agrees("Range", *ints(0, 2**60 + 1, 2**59))) == 3
    model, feeds = one_node("Range", *np.float32([0, 2e4, 0.1]))
    diff = gpuonnx.Session(model).diff(feeds)
    assert diff.ok
    np.testing.assert_allclose(diff.reference["y"], np.arange(200_000) * 0.1, rtol=2e-7)


@given(anything(shapes(min_dims=2)), st.integers(-6, 6), st.booleans())
def test_trilu(each_reference, x, k, upper):
    assert_array_equal(agrees("Trilu", x, np.int64(k), upper=upper), (np.triu if upper else np.tril)(x, k))


def test_trilu_with_a_diagonal_beyond_32_bits():
    assert agrees("Trilu", rand(0, 3, 3), np.int64(2**40), upper=0).all()


@given(anything(shapes(2, 2)), st.integers(-6, 6), st.sampled_from([{}, {"dtype": TensorProto.INT64}]))
def test_eye_like(each_reference, x, k, options):
    assert_array_equal(agrees("EyeLike", x, k=k, **options), np.eye(*x.shape, k))


@given(st.sampled_from([*FLOATS, *INTEGERS]), st.booleans(), st.integers(1, 6), anything((2,)), st.data())
def test_one_hot(dtype, special, depth, values, data):
    indices = data.draw(tensors(shapes(max_dims=3), dtype, special))
    axis, opset = data.draw(st.integers(-1, indices.ndim)), data.draw(st.sampled_from([9, 11]))
    want = np.full((*indices.shape, depth), values[0])
    for at, index in np.ndenumerate(indices):
        if np.isfinite(index) and (-depth if opset > 9 else 0) <= int(index) < depth:
            want[(*at, int(index))] = values[1]
    y = agrees("OneHot", indices, np.int64(depth), values, axis=axis, opset=opset)
    assert_array_equal(y, np.moveaxis(want, -1, axis))


@given(anything(shapes(1, 3)), st.sampled_from(["constant", "reflect", "edge", "wrap"]), st.data())
def test_pad(each_reference, x, mode, data):
    axes = data.draw(st.lists(axes_of(x), min_size=1, unique_by=lambda axis: axis % x.ndim))
    pads = [[data.draw(st.integers(-(x.shape[axis] // 2), 7)) for axis in axes] for _ in "ab"]
    value, want = data.draw(tensors((), x.dtype, special=True)), x
    for axis, before, after in zip(axes, *pads, strict=True):
        want = np.moveaxis(want, axis, 0)[max(-before, 0) : after if after < 0 else None]
        assume(len(want) or mode == "constant")
        widths = [(max(before, 0), max(after, 0))] + [(0, 0)] * (x.ndim - 1)
        want = np.pad(want, widths, mode, **({"constant_values": value} if mode == "constant" else {}))
        want = np.moveaxis(want, 0, axis)
    assert_array_equal(agrees("Pad", x, ints(*pads[0], *pads[1]), value, ints(*axes), mode=mode), want)


def test_pad_by_attributes_and_beyond_the_data(each_reference):
    assert agrees("Pad", np.float32([1, 2, 3]), pads=[1, -1], value=7.0, opset=7).tolist() == [7, 1, 2]
    assert agrees("Pad", np.float32([1, 2, 3]), pads=[-1, 2], mode="reflect", opset=7).tolist() == [2, 3, 2, 3]
    assert agrees("Pad", np.float32([1, 2, 3]), ints(-4, 3)).tolist() == [0, 0]


def test_an_absurd_pad_is_declined_before_anything_is_allocated():
    model, feeds = one_node("Pad", rand(0, 0, 1), ints(0, 0, 0, 2**50))  # empty, so within the limit for tensors
    assert "a table of positions" in gpuonnx.Session(model).diff(feeds).table.reason[0]


X = rand(0, 2, 3)


def test_liberties_that_onnxruntime_allows():
    assert agrees("Squeeze", X[None], ints(0, -3)).shape == (2, 3)
    assert agrees("Reshape", X[:0], ints(0, -1), allowzero=1).shape == (0, 3)


@pytest.mark.parametrize(
    ("kind", "inputs", "options", "cause"),
    [
        ("Reshape", [X, ints(4, -1)], {}, "must divide the input's 6 elements"),
        ("Squeeze", [X, ints(0)], {}, "axis 0 has size 2"),
        ("Concat", [X, X.T], {"axis": 0}, "input 1 has shape [3, 2]"),
        ("Split", [X, ints(1, 2)], {"outputs": 2}, "add up to 2"),
        ("Split", [X], {"axis": 1, "outputs": 3, "num_outputs": 2}, "the node has 3 outputs"),
        ("Expand", [X, ints(2, 2)], {}, "do not broadcast"),
        ("Tile", [X, ints(2)], {}, "repeats is [2]"),
        ("DepthToSpace", [X[None, :, None]], {"blocksize": 2}, "its square must divide"),
        ("ConstantOfShape", [ints(-1)], {}, "at least 0"),
        ("Range", list(ints(0, 5, 0)), {}, "delta is 0"),
        ("OneHot", [ints(0), ints(3), ints(1, 2, 3)], {}, "values has 3 elements"),
        ("Pad", [X, ints(1, 1)], {}, "must hold 4 values"),
        ("Pad", [X, ints(-2, 0, -1, 0)], {}, "pads take 3 from axis 0"),
        ("Pad", [X[:0], ints(1, 0, 0, 0)], {"mode": "edge"}, "axis 0 keeps none"),
    ],
)
def test_invalid_nodes_name_their_fault(kind, inputs, options, cause):
    assert cause in refusal(kind, *inputs, **options)
