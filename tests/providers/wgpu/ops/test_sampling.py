"""Resize, Upsample, GridSample, RoiAlign and DeformConv, also against the engines without our corrections."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuonnx
from tests.providers.wgpu.ops.drawing import anything, numbers
from tests.support.engines import assert_near, on_onnx_reference, on_onnxruntime
from tests.support.graphs import agrees, ints, one_node, rand, refusal
from tests.support.strategies import FLOATS, shapes, tensors

HALF = Fraction(1, 2)
COORDINATES = {
    "half_pixel": lambda at, size, count: (at + HALF) * size / count - HALF,
    "half_pixel_symmetric": lambda at, size, count: (at + HALF) * size / count - HALF,
    "pytorch_half_pixel": lambda at, size, count: (at + HALF) * size / count - HALF if count > 1 else 0,
    "align_corners": lambda at, size, count: Fraction(at * (size - 1), max(count - 1, 1)),
    "asymmetric": lambda at, size, count: Fraction(at * size, count),
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda at: math.ceil(at - HALF),
    "round_prefer_ceil": lambda at: math.floor(at + HALF),
}
NOTHING = np.zeros(0, np.float32)


def floats(shape, special=False):
    return st.sampled_from(FLOATS).flatmap(lambda dtype: tensors(shape, dtype, special))


@given(anything(shapes(1, 3, 1, 14)), st.sampled_from(list(COORDINATES)), st.sampled_from(list(ROUNDINGS)), st.data())
def test_nearest_resize_breaks_ties_as_exact_arithmetic_does(each_reference, x, coordinates, rounding, data):
    sizes, want = data.draw(numbers(1, 20, x.ndim)), x
    for axis, (size, count) in enumerate(zip(x.shape, sizes, strict=True)):
        sources = [ROUNDINGS[rounding](COORDINATES[coordinates](at, size, count)) for at in range(count)]
        want = want.take(sources, axis, mode="clip")
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    assert_array_equal(agrees("Resize", x, None, None, ints(*sizes), **options), want, strict=True)


@st.composite
def resizes(draw):
    """Scales and regions are sums of powers of two, so that no engine's rounding decides a size or an edge."""
    options = {
        "mode": draw(st.sampled_from(["linear", "cubic"])),
        "coordinate_transformation_mode": draw(st.sampled_from([*COORDINATES, "tf_crop_and_resize"])),
        "antialias": draw(st.integers(0, 1)),
        "exclude_outside": draw(st.integers(0, 1)),
        "cubic_coeff_a": draw(st.sampled_from([-0.75, -0.5])),
        "extrapolation_value": 7.0,
        "axes": draw(st.sampled_from([[2, 3], [3, 2], [-1], [1, 2, 3]])),
    }
    count = len(options["axes"])
    roi = np.float32(draw(numbers(-2, 3, count)) + draw(numbers(5, 10, count))) / 8
    if draw(st.booleans()):
        return (roi, np.float32(draw(numbers(3, 20, count))) / 8), options
    options["keep_aspect_ratio_policy"] = draw(st.sampled_from(["stretch", "not_larger", "not_smaller"]))
    return (roi, None, ints(*draw(numbers(2, 9, count)))), options


@given(floats(shapes(4, 4, 3, 6)), resizes())
def test_interpolating_resize(each_reference, x, resize):
    inputs, options = resize
    assert_near(agrees("Resize", x, *inputs, **options), on_onnx_reference("Resize", x, *inputs, **options))


@given(floats(shapes(4, 4, 1, 5), special=True), resizes())
def test_resize_of_special_values_and_short_axes(x, resize):
    agrees("Resize", x, *resize[0], **resize[1])


@given(st.sampled_from(["nearest", "linear"]), numbers(2, 30, 2), st.sampled_from([7, 9, 10, 11]))
def test_older_opsets_resize_as_onnxruntime_does(mode, tenths, opset):
    x, scales = rand(0, 1, 2, 10, 7), np.float32([10, 10, *tenths]) / 10
    assume(opset >= 10 or scales.min() >= 1)
    assume(tenths != [10, 11])  # onnxruntime copies its input whenever the shape stays
    inputs, options = {7: ([], {"scales": scales.tolist()}), 11: ([NOTHING, scales], {})}.get(opset, ([scales], {}))
    if opset == 11:
        options = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    kind, options = "Resize" if opset >= 10 else "Upsample", {**options, "mode": mode, "opset": opset}
    assert_near(agrees(kind, x, *inputs, **options), on_onnxruntime(kind, x, *inputs, **options))


def test_a_rounded_scale_gives_the_size_that_was_meant(each_reference):
    assert agrees("Resize", rand(0, 10), NOTHING, np.float32([0.7]), opset=11).shape == (7,)


def test_empty_resizes(each_reference):
    assert agrees("Resize", rand(0, 0, 1, 2, 2), None, np.float32([1, 1, 2, 2]), mode="linear").shape == (0, 1, 4, 4)
    assert agrees("Resize", rand(0, 1, 1, 2, 2), None, np.float32([1, 1, 0.1, 2]), mode="cubic").shape == (1, 1, 0, 4)


def test_an_antialiasing_filter_longer_than_a_loop_may_be():
    y = agrees("Resize", np.full((1, 40_000), 3, np.float32), None, None, ints(1, 1), mode="linear", antialias=1)
    assert_near(y, np.full((1, 1), 3))


def test_interpolated_integers_fall_back_with_the_reason():
    model, feeds = one_node("Resize", np.uint8([[0, 255]]), None, None, ints(1, 5), mode="linear")
    assert "rounded to uint8" in gpuonnx.Session(model).diff(feeds).table.reason[0]


@st.composite
def grid_options(draw):
    return {
        "mode": draw(st.sampled_from(["nearest", "linear", "cubic"])),
        "padding_mode": draw(st.sampled_from(["zeros", "border", "reflection"])),
        "align_corners": draw(st.integers(0, 1)),
    }


@given(floats(shapes(4, 4, 2, 6)), grid_options(), st.booleans(), st.data())
def test_grid_sample_as_onnxruntime_does(x, options, on_ties, data):
    grid = data.draw(tensors((len(x), 3, 4, 2), x.dtype))
    grid = np.round(grid * 4) / 4 if on_ties else grid
    want = on_onnxruntime("GridSample", x.astype(np.float32), grid.astype(np.float32), **options)
    assert_near(agrees("GridSample", x, grid, **options), want)


@given(tensors(shapes(3, 5, 1, 3), special=True), grid_options(), st.data())
def test_grid_sample_in_any_rank_and_of_special_values(each_reference, x, options, data):
    points = data.draw(numbers(0, 3, x.ndim - 2))
    agrees("GridSample", x, data.draw(tensors((len(x), *points, len(points)), special=True)), **options)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_grid_sample_far_along_an_axis(each_reference, mode):
    agrees("GridSample", rand(0, 1, 1, 3, 30_001), rand(1, 1, 50, 50, 2, scale=0.5), mode=mode, opset=16)


@given(st.sampled_from(["avg", "max"]), numbers(1, 3, 2), st.integers(0, 2), st.sampled_from([10, 16]), st.data())
def test_roi_align(each_reference, mode, bins, ratio, opset, data):
    x, count = data.draw(floats((2, 2, 7, 9))), data.draw(st.integers(0, 3))
    rois = np.sort(data.draw(tensors((count, 2, 2))) * 4 + 8, axis=1).reshape(count, 4).astype(x.dtype)
    options = {"output_height": bins[0], "output_width": bins[1], "sampling_ratio": ratio, "spatial_scale": 0.5}
    images = ints(*data.draw(numbers(0, 1, count)))
    agrees("RoiAlign", x, rois.round(), images, mode=mode, opset=opset, **options)  # samples on the image's very edge
    y = agrees("RoiAlign", x, rois, images, mode=mode, opset=opset, **options)
    options["coordinate_transformation_mode"] = "half_pixel" if opset == 16 else "output_half_pixel"
    assert_near(y, on_onnx_reference("RoiAlign", x.astype(float), rois.astype(float), images, mode=mode, **options))


def test_a_bin_with_more_samples_than_a_loop_may_take():
    x = rand(0, 1, 1, 300, 300) + 1
    assert_near(agrees("RoiAlign", x, np.float32([[0, 0, 300, 300]]), ints(0)), x.mean((2, 3), float, keepdims=True))


@given(numbers(1, 2, 6), st.booleans(), st.data())
def test_deform_conv(each_reference, choices, masked, data):
    group, sharing, stride, dilation, *pads = choices
    x = data.draw(floats((2, 4, 3, 4)))
    w, b = rand(0, 2, 4 // group, 2, 1, dtype=x.dtype), rand(1, 2, dtype=x.dtype)
    counts = 3 + pads[0] - dilation, (3 + pads[1]) // stride + 1
    offset, mask = (data.draw(tensors((2, sharing * each, *counts), x.dtype)) for each in (4, 2))
    inputs = [x, w, offset, b, mask][: 4 + masked]
    options = {"strides": [1, stride], "dilations": [dilation, 1], "pads": [pads[0], 0, 0, pads[1]]}
    options |= {"group": group, "offset_group": sharing}
    y = agrees("DeformConv", *inputs, **options)
    if each_reference == "onnxruntime":
        assert_near(y, on_onnxruntime("DeformConv", *(value.astype(np.float32) for value in inputs), **options))


@pytest.mark.parametrize("rank", [1, 3])
def test_deform_conv_by_whole_offsets_is_a_shifted_conv(rank):
    x, w = rand(0, 1, 2, *[4] * rank), rand(1, 3, 2, *[2] * rank)
    y = agrees("DeformConv", x, w, np.ones((1, 2**rank * rank, *[3] * rank), np.float32))
    assert_near(y, on_onnxruntime("Conv", x[:, :, *[slice(1, None)] * rank], w, pads=[0] * rank + [1] * rank))


X = rand(0, 1, 1, 2, 2)


def test_liberties_that_onnxruntime_allows():
    agrees("Resize", X, None, NOTHING, ints(1, 1, 4, 4), mode="linear", nearest_mode="unused")
    agrees("Resize", X, None, np.float32([1, 1, 1.5, 0.5]), nearest_mode="")
    agrees("RoiAlign", X, np.float32([[0, 0, 1, 1]]), ints(0), mode="AVG")


@pytest.mark.parametrize(
    ("kind", "inputs", "options", "cause"),
    [
        ("Resize", [X, None, np.float32([2, 2])], {}, "must hold 4 positive values"),
        ("Resize", [X, None, np.float32([1] * 4), ints(1, 1, 2, 2)], {}, "only one may be"),
        ("Resize", [X, None, None, ints(1, 1, 3, 3)], {"mode": "area"}, "mode is 'area'"),
        ("GridSample", [X, rand(1, 1, 2, 2, 3)], {}, "must have [1, ?, ?, 2]"),
        ("RoiAlign", [X, X.reshape(1, 4), ints(1)], {}, "batch_indices[0] is 1"),
        ("DeformConv", [X, X, X], {}, "offset has shape [1, 1, 2, 2], but must have [1, 8, 1, 1]"),
    ],
)
def test_invalid_nodes_name_their_fault(kind, inputs, options, cause):
    assert cause in refusal(kind, *inputs, **options)
