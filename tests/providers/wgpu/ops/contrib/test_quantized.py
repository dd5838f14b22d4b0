"""onnxruntime's operators on 8-bit tensors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.providers.wgpu.ops.contrib.witnesses import agree, few, maybe
from tests.support.graphs import rand
from tests.support.strategies import tensors

BYTES = st.sampled_from([np.uint8, np.int8])
flags = st.integers(0, 1)


@st.composite
def parameters(draw, dtype, shape=()):
    scale = draw(st.sampled_from([0.03125, 0.0213, 0.07])) * (1 + np.arange(int(np.prod(shape)))).reshape(shape)
    return np.asarray(scale, np.float32), np.asarray(draw(tensors(shape, dtype)) + dtype(100 * (dtype == np.uint8)))


@st.composite
def quantized(draw, shape, dtype, parameter_shape=()):
    return draw(tensors(shape, dtype, special=True)), *draw(parameters(dtype, parameter_shape))


@few
@given(st.data(), BYTES, st.sampled_from([(), (5,), (4, 1), (3, 4, 5)]))
def test_elementwise(data, dtype, shape):
    a, b, y = data.draw(quantized((3, 4, 5), dtype)), data.draw(quantized(shape, dtype)), data.draw(parameters(dtype))
    agree("QLinearAdd", *a, *b, *y)
    agree("QLinearMul", *a, *b, y[0] * 9, y[1])
    agree("QLinearWhere", data.draw(tensors((4, 5), bool)), *a, *b, *y)
    agree("QLinearLeakyRelu", *a, *y, alpha=maybe(data.draw, 0.3))
    agree("QLinearSigmoid", *a, np.float32(1 / 256), y[1])
    agree("QLinearConcat", *y, *a, *data.draw(quantized((3, 2, 5), dtype)), axis=-2)
    (real,) = agree("DequantizeLinear", *a)
    agree("QuantizeLinear", real, *y)


@few
@given(st.data(), BYTES, st.sampled_from([11, 13]), st.sampled_from([None, 1]))
def test_softmax(data, dtype, opset, axis):
    x = data.draw(quantized((2, 3, 5), dtype))
    agree("QLinearSoftmax", *x, np.float32(1 / 256), dtype(np.iinfo(dtype).min), opset=opset, axis=axis)


@few
@given(st.data(), BYTES, flags, flags)
def test_means(data, dtype, channels_last, count_include_pad):
    x, y = data.draw(quantized((2, 4, 5, 6), dtype)), data.draw(parameters(dtype))
    window = {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1], "strides": [1, 2], "count_include_pad": count_include_pad}
    agree("QLinearAveragePool", *x, *y, channels_last=channels_last, **window)
    (pooled,) = agree("QLinearGlobalAveragePool", *x, *y, channels_last=channels_last)
    axes = [1, 2] if channels_last else [2, 3]
    np.testing.assert_array_equal(
        agree("QLinearReduceMean", *x, *y, axes=axes, keepdims=1, on_onnxruntime=False)[0], pooled
    )


@few
@given(st.data(), BYTES, st.sampled_from([(), (6,)]), flags, flags)
def test_products(data, dtype, columns, transA, transB):
    """The weights have 7 bits, with which onnxruntime does not saturate."""
    draw = data.draw
    (a, a_scale, a_zero), (b, b_scale, b_zero) = (
        draw(quantized((4, 9), np.uint8)),
        draw(quantized((9, 6), dtype, columns)),
    )
    b, bias = b // 2, maybe(draw, rand(0, 6))
    agree("MatMulIntegerToFloat", a[None], b, a_scale, b_scale, maybe(draw, a_zero), maybe(draw, b_zero), bias)
    agree("DynamicQuantizeMatMul", draw(tensors((2, 4, 9))), b, b_scale, maybe(draw, b_zero), bias)
    operands = a.T if transA else a, a_scale, a_zero, b.T if transB else b, b_scale, b_zero
    c, y = maybe(draw, rand(1, 6, scale=999, dtype=np.int32)), maybe(draw, (np.float32(0.9), np.uint8(120))) or ()
    agree("QGemm", *operands, c, *y, transA=transA, transB=transB, alpha=maybe(draw, 0.5))


@pytest.mark.parametrize("channels_last", [0, 1])
def test_convolution(channels_last):
    x, w = rand(0, 2, 4, 4, 4, scale=20, dtype=np.int8), rand(1, 3, 4, 2, 2, scale=20, dtype=np.int8)
    scale, zero = np.float32(0.1), np.int8(0)
    inputs = x, scale, np.int8(3), w, scale, zero, np.float32(0.37), zero, np.int32([50, -900, 0])
    agree("QLinearConv", *inputs, channels_last=channels_last, sanitize=True)


def test_products_do_not_saturate_in_16_bits():
    a, b, one = np.full((2, 64), 255, np.uint8), np.full((64, 3), -128, np.int8), np.float32(1)
    assert (agree("MatMulIntegerToFloat", a, b, one, one, on_onnxruntime=False)[0] == 255 * -128 * 64).all()
    assert (agree("DynamicQuantizeMatMul", np.float32(a), b, one, on_onnxruntime=False)[0] == 255 * -128 * 64).all()
