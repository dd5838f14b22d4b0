"""Reductions, running totals and the softmax family."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuonnx
from tests.support.graphs import agrees, blamed, ints, one_node, rand, refusal
from tests.support.strategies import FLOATS, INTEGERS, shapes, tensors

pytestmark = pytest.mark.usefixtures("each_reference")
few = settings(max_examples=max(5, settings().max_examples // 5))

WIDE = [*FLOATS, np.int32, np.int64]
REDUCTIONS = {
    **dict.fromkeys(["L1", "Mean", "Sum", "SumSquare"], WIDE),
    **dict.fromkeys(["L2", "LogSum", "LogSumExp"], FLOATS),
    **dict.fromkeys(["Max", "Min"], (*FLOATS, *INTEGERS)),
    "Prod": [np.float32, np.int32, np.int64],
}


@st.composite
def along_an_axis(draw, dtypes, min_side=0):
    """A tensor and an axis of it, which may be longer than one thread's run."""
    shape = list(draw(shapes(min_dims=1, max_dims=3, min_side=min_side, max_side=4)))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] = draw(st.sampled_from([shape[axis], shape[axis], 64, 65, 130]))
    return draw(tensors(shape, draw(st.sampled_from(dtypes)), special=draw(st.booleans()))), axis


@pytest.mark.parametrize("kind", REDUCTIONS)
@few
@given(data=st.data(), opset=st.sampled_from([12, 18, 28]), keepdims=st.integers(0, 1), noop=st.integers(0, 1))
def test_reduction(kind, data, opset, keepdims, noop):
    x = data.draw(tensors(shapes(), data.draw(st.sampled_from(REDUCTIONS[kind])), special=data.draw(st.booleans())))
    axes = [axis - data.draw(st.sampled_from([0, x.ndim])) for axis in range(x.ndim) if data.draw(st.booleans())]
    if opset < 13:
        agrees(f"Reduce{kind}", x, keepdims=keepdims, opset=opset, **({"axes": axes} if axes else {}))
    else:
        agrees(f"Reduce{kind}", x, ints(*axes), keepdims=keepdims, noop_with_empty_axes=noop, opset=opset)


def test_booleans_reduce_as_any_and_all():
    x = np.array([[1, 1], [1, 0], [0, 0]], bool)
    assert agrees("ReduceMax", x, ints(1), keepdims=0).tolist() == [True, True, False]
    assert agrees("ReduceMin", x, ints(1), keepdims=0).tolist() == [True, False, False]


@given(along_an_axis([*FLOATS, *INTEGERS], 1), st.sampled_from(["ArgMax", "ArgMin"]), st.booleans(), st.booleans())
def test_arg_reduction(drawn, kind, keepdims, last):
    x, axis = drawn
    agrees(kind, x, axis=axis, keepdims=int(keepdims), select_last_index=int(last))


@pytest.mark.parametrize(("kind", "dtypes"), [("CumSum", WIDE), ("CumProd", [np.int32, np.int64])])
@few
@given(data=st.data(), exclusive=st.integers(0, 1), reverse=st.integers(0, 1))
def test_running_total(kind, dtypes, data, exclusive, reverse):
    x, axis = data.draw(along_an_axis(dtypes))
    agrees(kind, x, np.int64(axis), exclusive=exclusive, reverse=reverse, opset=26)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_running_total_takes_an_axis_of_shape_one(dtype):
    x = np.array([[1, 2, 3]], dtype)
    assert agrees("CumProd", x, ints(1), opset=26).tolist() == [[1, 2, 6]]
    assert agrees("CumSum", x, ints(-1), exclusive=1, reverse=1).tolist() == [[5, 3, 0]]


@few
@given(along_an_axis(FLOATS))
def test_running_product_and_log_sum_exp_of_floats(drawn):
    x, axis = drawn
    agrees("CumProd", x / 4, np.int32(axis), opset=26)
    agrees("LogCumSumExp", x * 30, axis=axis, opset=29)


@pytest.mark.parametrize("kind", ["Softmax", "LogSoftmax", "Hardmax"])
@few
@given(drawn=along_an_axis(FLOATS), opset=st.sampled_from([11, 13]))
def test_softmax_family(kind, drawn, opset):
    agrees(kind, drawn[0], axis=drawn[1], opset=opset)


@pytest.mark.parametrize("kind", ["Softmax", "LogSoftmax"])
def test_softmax_of_large_and_masked_rows(kind):
    x = np.stack([rand(0, 99) + 1e6, rand(1, 99) - 1e4, np.where(rand(2, 99) > 0, rand(3, 99), -3.4e38)])
    assert np.isfinite(agrees(kind, x)).all()


def test_a_log_probability_near_zero_is_kept():
    np.testing.assert_allclose(agrees("LogSoftmax", np.float32([0, -30]))[0], -np.exp(-30), rtol=1e-5)


def test_axes_longer_than_the_loop_cap():
    n = 300_001
    assert agrees("ReduceSum", np.ones(n, np.float32)) == n
    assert agrees("ReduceMean", np.ones((n, 2), np.float16), ints(0)).tolist() == [[1, 1]]
    assert agrees("ArgMax", np.arange(n, dtype=np.int32) % (n - 2)) == n - 3
    np.testing.assert_array_equal(agrees("CumSum", np.ones(n, np.int64), np.int64(0), reverse=1), np.arange(n, 0, -1))
    y = agrees("LogCumSumExp", np.zeros(n, np.float32), opset=29)
    np.testing.assert_allclose(y, np.log(np.arange(1, n + 1)), rtol=5e-6)
    agrees("CumSum", rand(0, n), np.int64(0))
    agrees("Softmax", rand(4, 2, 90001, scale=0.02, dtype=np.float16))


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_a_running_product_comes_back_from_beyond_float64(exclusive, reverse):
    def along(x):
        return x[:, ::-1] if reverse else x

    powers = np.array([[-100] * 12 + [100] * 12, [100] * 12 + [-100] * 12])
    x, want = np.float32(2.0**powers), np.cumsum(powers, 1) - exclusive * powers
    x[1, 20] = 0
    with np.errstate(over="ignore"):
        want = np.float32(2.0**want)
    want[1, 20 + exclusive :] = 0
    model, feeds = one_node("CumProd", along(x), np.int64(-1), opset=26, exclusive=exclusive, reverse=reverse)
    diff = gpuonnx.Session(model).diff(feeds)
    np.testing.assert_array_equal(diff.trace["y"], along(want))
    assert blamed(diff) == [("CumProd_y", "overflow")], diff


def test_partial_results_beyond_float32_do_no_harm():
    tens = np.full(400, 10, np.float32)
    assert not agrees("CumProd", np.insert(tens, 0, 0), np.int64(0), opset=26).any()
    assert agrees("ReduceProd", np.append(tens, np.float32(0))) == 0
    assert agrees("ReduceProd", np.tile(np.float32([2**100, 2**-100]), 128)) == 1
    largest = np.full(9, 3e38, np.float32)
    np.testing.assert_allclose(agrees("ReduceMean", largest), 3e38, rtol=1e-6)
    np.testing.assert_allclose(agrees("ReduceLogSum", largest), np.log(27e38), rtol=1e-6)
    norms = agrees("ReduceL2", np.float32([[3e30, 4e30], [3e-30, 4e-30]]), ints(1), keepdims=0)
    np.testing.assert_allclose(norms, [5e30, 5e-30], rtol=1e-6)
    sums = agrees("ReduceLogSumExp", np.float32([[900, 900], [-np.inf, -np.inf], [np.inf, 0]]), ints(1), keepdims=0)
    np.testing.assert_allclose(sums, [900 + np.log(2), -np.inf, np.inf])


def test_int64_reductions_are_exact():
    x = ints(2**60 + 1, 2**60 + 3, -(2**40))
    assert agrees("ReduceSum", x).item() == sum(x.tolist())
    assert agrees("ReduceMean", x).item() == sum(x.tolist()) // 3
    assert agrees("ReduceMean", ints(1 - 2**63, 4 - 2**63)).item() == 3 - 2**63
    assert agrees("ReduceMax", x).item() == 2**60 + 3


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "words"),
    [
        ("ReduceSum", [rand(0, 2, 3), ints(2)], {}, "axes[0] is 2"),
        ("ArgMax", [rand(0, 0, 3)], {}, "axis 0 has size 0"),
        ("CumSum", [rand(0, 3), ints(0, 0)], {}, "must be a scalar"),
        ("Softmax", [rand(0, 3)], {"axis": 1}, "axis is 1"),
    ],
)
def test_invalid_node_is_explained(kind, inputs, attributes, words):
    assert words in refusal(kind, *inputs, **attributes)
