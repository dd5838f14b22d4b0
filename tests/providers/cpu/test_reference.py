"""The known errors of both CPU references, each against float64 arithmetic written here."""

import itertools
import math

import numpy as np
import pytest

import gpuonnx
from tests.support.graphs import ints, model_of, one_node, op, rand

pytestmark = pytest.mark.usefixtures("each_reference")
F16 = np.float16


def on_cpu(kind, *inputs, **options):
    model, feeds = one_node(kind, *inputs, **options)
    return gpuonnx.Session(model, "cpu").run(None, feeds)[0]


@pytest.mark.parametrize(("opset", "axis", "over"), [(11, 1, (1, 2)), (11, None, (1, 2)), (11, 0, None), (13, 1, 1)])
def test_the_softmax_family_follows_its_opset(opset, axis, over):
    x = rand(0, 2, 3, 4)
    exact = np.exp(x.astype(float))
    exact /= exact.sum(over, keepdims=True)
    np.testing.assert_allclose(on_cpu("Softmax", x, opset=opset, axis=axis), exact, rtol=1e-5)
    np.testing.assert_allclose(on_cpu("LogSoftmax", x, opset=opset, axis=axis), np.log(exact), rtol=1e-5)
    np.testing.assert_array_equal(on_cpu("Hardmax", x, opset=opset, axis=axis), x == x.max(over, keepdims=True))


@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_average_pool_with_an_overhanging_window(count_include_pad):
    x = rand(0, 1, 2, 9, 10) + 3
    exact = np.zeros((1, 2, 4, 4))
    for row, column in np.ndindex(4, 4):
        window = x[:, :, 3 * row : 3 * row + 4, 3 * column : 3 * column + 4].astype(float)
        padded_area = min(4, 9 + 2 - 3 * row) * min(4, 10 + 1 - 3 * column)
        exact[:, :, row, column] = window.sum((2, 3)) / (padded_area if count_include_pad else window[0, 0].size or 1)
    attributes = {"kernel_shape": [4, 4], "strides": [3, 3], "pads": [0, 0, 2, 1], "ceil_mode": 1}
    result = on_cpu("AveragePool", x, count_include_pad=count_include_pad, **attributes)
    # A fourth row of windows would start in the padding, which ONNX forbids.
    np.testing.assert_allclose(result, exact[:, :, :3], rtol=1e-6)


@pytest.mark.parametrize(("group", "filters"), [(2, 2), (6, 1), (1, 3)])
def test_grouped_conv_transpose_with_bias(group, filters):
    x, w, b = rand(0, 2, 6, 3, 3), rand(1, 6, filters, 3, 2), rand(2, group * filters)
    exact = np.zeros((2, group * filters, 8, 6)) + b[:, None, None]
    for channel, kernel, row, column in itertools.product(range(6), range(filters), range(3), range(3)):
        spread = x[:, channel, row, column, None, None].astype(float) * w[channel, kernel]
        target = channel // (6 // group) * filters + kernel
        exact[:, target, 2 * row : 2 * row + 3, 2 * column : 2 * column + 2] += spread
    result = on_cpu("ConvTranspose", x, w, b, group=group, strides=[2, 2], output_padding=[1, 0])
    np.testing.assert_allclose(result, exact, atol=1e-5)


def test_float16_sums_are_not_kept_in_float16():
    ones = np.ones((4096, 2), F16)
    np.testing.assert_array_equal(on_cpu("ReduceSum", ones, ints(0)), [[4096, 4096]])
    np.testing.assert_array_equal(on_cpu("CumSum", ones, np.int64(0))[-1], [4096, 4096])
    np.testing.assert_array_equal(on_cpu("MatMul", ones.T, ones), np.full((2, 2), 4096))
    np.testing.assert_array_equal(on_cpu("ReduceMean", ones * 60000, ints(0)), [[60000, 60000]])
    np.testing.assert_array_equal(on_cpu("Softmax", np.zeros((1, 90001), F16)), np.full((1, 90001), F16(1 / 90001)))


def test_float16_is_rounded_between_nodes():
    feeds = {"x": F16([300, 2])}
    model = model_of([op("Mul", "x x", "squared"), op("Div", "squared x", "y")], feeds)
    np.testing.assert_array_equal(gpuonnx.Session(model, "cpu").run(None, feeds)[0], [np.inf, 2])


@pytest.mark.parametrize(
    ("start", "end", "taken"), [(-1, 2**63 - 1, []), (-1, -(2**63), [3, 2, 1, 0]), (-9, -9, [0]), (9, 1, [3, 2])]
)
def test_a_backward_slice_is_clamped_as_specified(start, end, taken):
    result = on_cpu("Slice", np.arange(4.0), ints(start), ints(end), ints(0), ints(-1))
    np.testing.assert_array_equal(result, taken)


def test_erf_keeps_float64_accuracy():
    np.testing.assert_allclose(on_cpu("Erf", np.array([0.3, -2.0])), [math.erf(0.3), math.erf(-2)], rtol=1e-15)


def test_integer_division_truncates_and_survives_overflow():
    result = on_cpu("Div", ints(-7, 7, -(2**63), 2**62 + 1), ints(2, -2, -1, 1))
    np.testing.assert_array_equal(result, [-3, -3, -(2**63), 2**62 + 1])
    np.testing.assert_array_equal(on_cpu("Mod", ints(-7, -(2**63)), ints(2, -1)), [1, 0])


def test_the_newest_opset_is_served():
    from onnx.defs import onnx_opset_version

    np.testing.assert_array_equal(on_cpu("Relu", np.float32([-1, 2]), opset=onnx_opset_version()), [0, 2])
