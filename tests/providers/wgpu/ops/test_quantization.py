"""Quantization, and products of quantized values."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.graphs import agrees, rand, refusal
from tests.support.strategies import FLOATS, shapes, tensors

pytestmark = pytest.mark.usefixtures("each_reference")
few = settings(max_examples=max(8, settings().max_examples // 3))
bytes_types = st.sampled_from([np.uint8, np.int8])


def scales(shape, dtype=np.float32, size=0.05):
    return np.asarray(size * (0.2 + np.abs(rand(7, *shape)))).astype(dtype)


@given(
    st.data(),
    shapes(1, 3, max_side=6),
    st.sampled_from(FLOATS),
    st.sampled_from([np.uint8, np.int8, np.int16, ml_dtypes.int4, ml_dtypes.float8_e4m3fn]),
    st.sampled_from(["tensor", "axis", 1, 2, 4, 100]),
)
def test_quantize_and_dequantize(data, shape, source, target, grain):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    options, sizes = {"axis": axis}, [] if grain == "tensor" else [shape[axis]]
    if isinstance(grain, int):
        options["block_size"], sizes = grain, list(shape)
        sizes[axis] = -(-shape[axis] // grain)
    scale = scales(sizes, source)
    zero = (data.draw(tensors(sizes, np.uint8)) // 2 * (target != ml_dtypes.float8_e4m3fn)).astype(target)
    zero = None if target == np.uint8 and data.draw(st.booleans()) else zero
    y = agrees("QuantizeLinear", data.draw(tensors(shape, source, special=True)), scale, zero, **options)
    agrees("DequantizeLinear", y, scale, zero, **options)


@pytest.mark.parametrize("opset", [10, 13, 21])
def test_ties_go_to_even_and_large_values_saturate(opset):
    steps = np.append(np.arange(-140, 140, 0.5), [1e12, -1e12, np.inf, -np.inf])
    y = agrees("QuantizeLinear", (steps * 41).astype(np.float32), np.float32(41), np.int8(3), opset=opset)
    np.testing.assert_array_equal(y, np.clip(np.rint(steps) + 3, -128, 127))
    np.testing.assert_array_equal(
        agrees("DequantizeLinear", y, np.float32(41), np.int8(3), opset=opset), (y - 3.0) * 41
    )


def test_the_division_is_correctly_rounded():
    scale = scales([5000])
    x = ((np.arange(5000) * 6 + 0.5) * scale).astype(np.float32)
    y = agrees("QuantizeLinear", x, scale, np.zeros(5000, np.int16), axis=0)
    np.testing.assert_array_equal(y, np.rint(x / scale))


@few
@given(tensors(shapes()), st.sampled_from([0, 9, -9]), st.sampled_from([1, 0, 1e-9, 1e20]))
def test_dynamic_quantization(x, shift, size):
    agrees("DynamicQuantizeLinear", (x + shift) * np.float32(size), outputs=3)


@st.composite
def quantized(draw, shape, parameter_shapes):
    """Values, their scale and their zero point."""
    dtype, sizes = draw(bytes_types), draw(st.sampled_from(parameter_shapes))
    return draw(tensors(shape, dtype, special=True)), scales(sizes), draw(tensors(sizes, dtype, special=True))


@few
@given(st.data(), shapes(0, 1, max_side=3), shapes(3, 3, max_side=6), bytes_types)
def test_matrix_products(data, batch, sizes, dtype):
    rows, depth, columns = sizes
    a = data.draw(quantized((*batch, rows, depth), [(), (1,), (rows,), (*batch, rows, 1)]) | quantized([depth], [()]))
    b = data.draw(quantized((depth, columns), [(), (columns,)]) | quantized([depth], [()]))
    agrees("MatMulInteger", a[0], b[0], *data.draw(st.sampled_from([[], [a[2]], [None, b[2]], [a[2], b[2]]])))
    agrees("QLinearMatMul", *a, *b, np.float32(0.4), dtype(5))


@few
@given(st.data(), shapes(1, 3, min_side=3), st.integers(1, 2), st.integers(1, 2), st.booleans())
def test_convolutions(data, sizes, group, stride, has_bias):
    rank = len(sizes)
    x = data.draw(quantized((2, 2 * group, *sizes), [()]))
    w = data.draw(quantized((3 * group, 2, *[2] * rank), [(), (3 * group,)]))
    options = {"group": group, "strides": [stride] * rank, "pads": [1] * rank + [0] * rank}
    agrees("ConvInteger", x[0], w[0], x[2], w[2], **options)
    bias = rand(0, 3 * group, scale=9000, dtype=np.int32) if has_bias else None
    agrees("QLinearConv", *x, *w, np.float32(0.9), x[2], bias, **options)


def test_products_do_not_saturate_in_16_bits():
    a, b, depth = np.full((2, 20_000), 255, np.uint8), np.full((20_000, 3), -128, np.int8), 20_000
    assert (agrees("MatMulInteger", a, b) == 255 * -128 * depth).all()
    assert (agrees("ConvInteger", a[..., None], b.T[..., None]) == 255 * -128 * depth).all()
    one, scale = np.float32(1), np.float32(255 * 2 * depth)
    assert (agrees("QLinearMatMul", a, one, np.uint8(0), b, one, np.int8(0), scale, np.uint8(100)) == 36).all()


def test_zero_points_for_each_row_of_a_square_matrix():
    y = agrees("MatMulInteger", np.uint8([[5, 6], [7, 9]]), np.eye(2, dtype=np.uint8), np.uint8([1, 7]))
    assert y.tolist() == [[4, 5], [0, 2]]


def test_convolution_rounds_before_adding_the_zero_point():
    x, one, zero = np.uint8([[[1, 3]]]), np.float32(1), np.uint8(0)
    y = agrees("QLinearConv", x, one, zero, x[..., :1], one, zero, np.float32(2), np.uint8(1))
    assert y.tolist() == [[[1, 3]]]


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "words"),
    [
        ("QuantizeLinear", [rand(0, 2, 3), scales([2])], {}, "the scale has shape [2], but must have [3]"),
        ("QuantizeLinear", [rand(0, 2, 5), scales([2, 2])], {"block_size": 2}, "must have [2, 3]"),
        ("MatMulInteger", [np.ones((2, 3), np.uint8), np.ones((3, 2), np.uint8), np.uint8([1, 2, 3])], {}, "a_zero"),
    ],
)
def test_invalid_node_is_explained(kind, inputs, attributes, words):
    assert words in refusal(kind, *inputs, **attributes)
