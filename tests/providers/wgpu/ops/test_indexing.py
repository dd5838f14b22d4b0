"""Gathers, scatters, NonZero and Compress."""

import math
from functools import reduce

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.providers.wgpu.ops.drawing import anything, axes_of, numbers
from tests.support.engines import assert_near
from tests.support.graphs import agrees, ints, rand, refusal
from tests.support.strategies import shapes, tensors

REDUCTIONS = st.sampled_from(["none", "add", "mul", "max", "min", "mean"])
INDEX_TYPES = st.sampled_from([np.int64, np.int32])


def indices_below(data, sizes, shape, dtype=np.int64):
    random = np.random.default_rng(data.draw(st.integers(0, 2**16)))
    return np.asarray(random.integers(np.negative(sizes), sizes, shape), dtype)


def element_indices(data, x, axis):
    shape = [data.draw(st.integers(1, size)) for size in x.shape]
    shape[axis] = data.draw(st.integers(0, 9))
    return indices_below(data, x.shape[axis], shape, data.draw(INDEX_TYPES))


def assert_scattered(y, x, places, updates, reduction):
    """Against Python's own arithmetic. `places` has the flat position in `x` of each update."""
    groups = [[value] for value in x.ravel().tolist()]
    for place, update in zip(places.ravel(), updates.ravel().tolist(), strict=True):
        groups[place].append(update)
    is_float = x.dtype.kind == "f"
    combine = {
        "none": lambda group: group[-1],
        "add": sum,
        "mul": math.prod,
        "max": lambda group: reduce(np.maximum, group),
        "min": lambda group: reduce(np.minimum, group),
        "mean": lambda group: sum(group) / len(group) if is_float else sum(group) // len(group),
    }[reduction]
    want = [combine(group) for group in groups]
    if is_float:
        with np.errstate(over="ignore"):
            assert_near(y.ravel(), np.array(want).astype(x.dtype))
    else:
        assert_array_equal(y.ravel(), np.array([int(value) % 2**64 for value in want], np.uint64).astype(x.dtype))


@given(anything(shapes(1, 3, min_side=1)), shapes(max_dims=2), st.data())
def test_gather(each_reference, x, shape, data):
    axis = data.draw(axes_of(x))
    indices = indices_below(data, x.shape[axis], shape, data.draw(INDEX_TYPES))
    assert_array_equal(agrees("Gather", x, indices, axis=axis), np.take(x, indices, axis))


@given(anything(shapes(1, 3, min_side=1)), st.data())
def test_gather_elements(each_reference, x, data):
    axis = data.draw(axes_of(x))
    agrees("GatherElements", x, element_indices(data, x, axis), axis=axis)


@given(anything(shapes(1, 4, min_side=1)), shapes(max_dims=2), st.data())
def test_gather_nd(each_reference, x, shape, data):
    batch = data.draw(st.integers(0, x.ndim - 1))
    sizes = x.shape[batch : data.draw(st.integers(batch + 1, x.ndim))]
    agrees("GatherND", x, indices_below(data, sizes, (*x.shape[:batch], *shape, len(sizes))), batch_dims=batch)


@given(anything(shapes(1, 3, min_side=1)), REDUCTIONS, st.data())
def test_scatter_elements(each_reference, x, reduction, data):
    assume(x.dtype != np.bool_ or reduction != "mean")
    axis = data.draw(axes_of(x))
    indices = element_indices(data, x, axis)
    updates = data.draw(tensors(indices.shape, x.dtype, special=data.draw(st.booleans())))
    opset = 29 if reduction == "mean" else 18
    y = agrees("ScatterElements", x, indices, updates, axis=axis, reduction=reduction, opset=opset)
    places = list(np.indices(indices.shape))
    places[axis] = indices
    assert_scattered(y, x, np.ravel_multi_index(places, x.shape, "wrap"), updates, reduction)


@given(anything(shapes(1, 3, min_side=1, max_side=3)), shapes(max_dims=2), REDUCTIONS, st.data())
def test_scatter_nd(each_reference, x, shape, reduction, data):
    assume(x.dtype != np.bool_ or reduction != "mean")
    sizes = x.shape[: data.draw(st.integers(0, x.ndim))]
    indices = indices_below(data, sizes, (*shape, len(sizes)))
    updates = data.draw(tensors(shape + x.shape[len(sizes) :], x.dtype, special=data.draw(st.booleans())))
    y = agrees("ScatterND", x, indices, updates, reduction=reduction, opset=29 if reduction == "mean" else 18)
    places = np.array([np.arange(x.size).reshape(x.shape)[tuple(indices[at])] for at in np.ndindex(shape)])
    assert_scattered(y, x, places, updates, reduction)


def test_scatter_of_opset_9(each_reference):
    assert agrees("Scatter", np.float32([1, 2, 3]), ints(2, 0), np.float32([7, 8]), opset=9).tolist() == [8, 2, 7]


@pytest.mark.parametrize(("reduction", "dtype"), [("none", np.int8), ("add", np.int64), ("add", np.float32)])
def test_more_updates_to_one_place_than_a_loop_may_take(reduction, dtype):
    x, updates = np.zeros(3, dtype), rand(1, 100_000, scale=9).astype(dtype)
    indices = (rand(2, 100_000) > 1).astype(np.int64)
    assert_scattered(
        agrees("ScatterElements", x, indices, updates, reduction=reduction), x, indices, updates, reduction
    )


def test_a_mean_survives_a_sum_that_overflows():
    for big in np.float32([3e38] * 3), ints(*[2**63 - 1] * 3), ints(*[-(2**63)] * 3):
        assert_near(agrees("ScatterElements", big[:1], ints(0, 0, 0), big, reduction="mean", opset=29), big[:1])


@given(anything(shapes(2, 4)), st.sampled_from(["linear", "circular"]), st.data())
def test_tensor_scatter(each_reference, cache, mode, data):
    axis = data.draw(st.integers(1, cache.ndim - 1))
    room, length = cache.shape[axis], data.draw(st.integers(0, cache.shape[axis]))
    update = data.draw(tensors((*cache.shape[:axis], length, *cache.shape[axis + 1 :]), cache.dtype))
    starts = data.draw(st.none() | numbers(0, room - length if mode == "linear" else 2**40, len(cache)))
    agrees("TensorScatter", cache, update, None if starts is None else ints(*starts), axis=axis, mode=mode, opset=24)


@given(anything(shapes(2, 3)), st.integers(0, 1), st.data())
def test_reverse_sequence(each_reference, x, time, data):
    lengths = ints(*data.draw(numbers(0, x.shape[time], x.shape[1 - time])))
    agrees("ReverseSequence", x, lengths, time_axis=time, batch_axis=1 - time)


@given(anything(shapes()))
def test_non_zero(each_reference, x):
    assert_array_equal(agrees("NonZero", x), np.argwhere(x).T)


@given(anything(shapes(1, 3)), st.data())
def test_compress(each_reference, x, data):
    axis = data.draw(st.none() | axes_of(x))
    length = data.draw(st.integers(0, x.size if axis is None else x.shape[axis]))
    condition = data.draw(tensors((length,), np.bool_))
    assert_array_equal(agrees("Compress", x, condition, axis=axis), np.compress(condition, x, axis))


def test_non_zero_of_a_million_elements():
    x = rand(0, 1001, 1003) > 1
    assert_array_equal(agrees("NonZero", x), np.nonzero(x))


X = rand(0, 2, 3)


def test_liberties_that_onnxruntime_allows():
    assert_array_equal(agrees("Compress", X, np.ones(3, bool), axis=0), X)
    assert_array_equal(agrees("Compress", X, X > 0), X[X > 0])
    assert_array_equal(agrees("GatherND", X[:1], ints(2, 0)[:, None], batch_dims=1), X[0, [2, 0]])


@pytest.mark.parametrize(
    ("kind", "inputs", "options", "cause"),
    [
        ("Gather", [X, ints(0, 2**32)], {}, "indices[1] is 4294967296"),
        ("GatherElements", [X, ints(0)], {}, "indices has rank 1"),
        ("GatherND", [X, ints(1, -4)], {}, "indices[1] is -4, but must be in [-3, 2]"),
        ("ScatterND", [X, ints(1), X], {}, "updates has shape [2, 3], but must have [3]"),
        ("ScatterND", [X, ints(1), X[0]], {"reduction": "sum"}, "reduction is 'sum'"),
        ("ScatterElements", [X[0], ints(3), X[0, :1]], {}, "indices[0] is 3"),
        ("TensorScatter", [X, X, ints(0, 1)], {"axis": 1, "opset": 24}, "write_indices[1] is 1"),
        ("ReverseSequence", [X, ints(1, 2, 3)], {}, "sequence_lens[2] is 3"),
        ("Compress", [X, np.ones(2, bool)], {"axis": 2}, "axis is 2"),
    ],
)
def test_invalid_nodes_name_their_fault(kind, inputs, options, cause):
    assert cause in refusal(kind, *inputs, **options)
