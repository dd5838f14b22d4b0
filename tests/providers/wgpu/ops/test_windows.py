"""Convolution and pooling. The kernels share their geometry with the reference, so loops here restate it."""

import itertools
import math

import numpy as np
import onnx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuonnx
from tests.providers.wgpu.ops.drawing import numbers
from tests.support.engines import assert_near, on_onnxruntime
from tests.support.graphs import agrees, assert_passes, ints, one_node, rand, refusal
from tests.support.strategies import FLOATS, shapes, tensors

AUTO_PADS = ("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@st.composite
def geometries(draw, auto_pads=AUTO_PADS, ranks=(1, 3)):
    """Sizes that a window fits, and attributes."""
    rank = draw(st.integers(*ranks))
    options = {name: draw(numbers(1, 3, rank)) for name in ("kernel_shape", "strides", "dilations")}
    if (auto_pad := draw(st.sampled_from(auto_pads))) == "NOTSET":
        options["pads"] = [draw(st.integers(0, taps - 1)) for taps in options["kernel_shape"] * 2]
    else:
        options["auto_pad"] = auto_pad
    spans = zip(options["kernel_shape"], options["dilations"], strict=True)
    return [(taps - 1) * dilation + draw(st.integers(1, 4)) for taps, dilation in spans], options


def axis_windows(size, axis, kernel_shape, strides, dilations, pads=None, auto_pad="", ceil_mode=0):
    """For each window, its taps' positions, as far as the padding goes."""
    span, stride = (kernel_shape[axis] - 1) * dilations[axis] + 1, strides[axis]
    before, after = pads[axis :: len(strides)] if pads else (0, 0)
    if auto_pad.startswith("SAME"):
        total = max(range(0, size, stride)[-1] + span - size, 0)
        before, after = sorted([total // 2, total - total // 2], reverse=auto_pad == "SAME_LOWER")
        ceil_mode = 0
    starts = range(-before, size + after - span + (stride if ceil_mode else 1), stride)
    return [range(start, min(start + span, size + after), dilations[axis]) for start in starts if start < size]


def pooled(x, options, combine):
    """`combine` gets a window's values as [batch, channels, taps], their taps, and its size with padding."""
    axes = [axis_windows(size, axis, **options) for axis, size in enumerate(x.shape[2:])]
    results = []
    for window in itertools.product(*axes):
        real = [
            [(k, at) for k, at in enumerate(taps) if 0 <= at < n] for taps, n in zip(window, x.shape[2:], strict=True)
        ]
        assume(all(real))
        taps, places = np.array(list(itertools.product(*real))).T
        results.append(combine(x[:, :, *places].astype(np.float64), taps, math.prod(map(len, window))))
    return np.stack(results, -1).reshape(*results[0].shape, *map(len, axes))


def images(data, sizes, dtypes=FLOATS, special=False):
    leading = data.draw(st.sampled_from([(1, 1), (2, 3), (1, 2), (0, 2)]))
    return data.draw(tensors((*leading, *sizes), data.draw(st.sampled_from(dtypes)), special))


def filters(data, shape, dtype):
    return data.draw(tensors(shape, dtype)) / 4


@pytest.mark.filterwarnings("ignore:invalid value")
@given(geometries(), st.integers(0, 1), st.integers(0, 1), st.booleans(), st.data())
def test_average_pool(each_reference, geometry, ceil_mode, with_pads, special, data):
    x, options = images(data, geometry[0], special=special), {**geometry[1], "ceil_mode": ceil_mode}
    want = pooled(x, options, lambda values, taps, size: values.sum(-1) / (size if with_pads else values.shape[-1]))
    assert_near(agrees("AveragePool", x, count_include_pad=with_pads, **options), want)


@given(geometries(), st.integers(0, 1), st.integers(1, 4), st.booleans(), st.data())
def test_lp_pool(each_reference, geometry, ceil_mode, p, special, data):
    x, options = images(data, geometry[0], special=special), {**geometry[1], "ceil_mode": ceil_mode}
    want = pooled(x, options, lambda values, taps, size: np.linalg.norm(values, p, -1))
    assert_near(agrees("LpPool", x, p=p, **options), want)


@given(geometries(), st.integers(0, 1), st.integers(0, 1), st.data())
def test_max_pool_and_its_indices(each_reference, geometry, ceil_mode, storage_order, data):
    x = images(data, geometry[0], [*FLOATS, np.int8, np.uint8], special=data.draw(st.booleans()))
    options = {**geometry[1], "ceil_mode": ceil_mode}
    want = pooled(x, options, lambda values, taps, size: values.max(-1))
    assert_array_equal(agrees("MaxPool", x, **options), want)
    model, feeds = one_node("MaxPool", x, outputs=2, storage_order=storage_order, **options)
    diff = gpuonnx.Session(model).diff(feeds)
    assert_passes(diff)
    stored = x.transpose(0, 1, *range(x.ndim - 1, 1, -1)) if storage_order else x
    assert_array_equal(stored.ravel()[diff.trace["y1"]], want)


@given(shapes(1, 3, min_side=1), st.sampled_from(["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"]), st.data())
def test_global_pools(each_reference, sizes, kind, data):
    options = {"p": data.draw(st.integers(1, 3))} if kind == "GlobalLpPool" else {}
    agrees(kind, images(data, sizes, special=data.draw(st.booleans())), opset=22, **options)


@given(shapes(1, 3, min_side=1, max_side=3), st.booleans(), st.data())
def test_max_unpool(each_reference, counts, explicit, data):
    x, rank = images(data, counts, special=True), len(counts)
    want = np.zeros((*x.shape[:2], *(2 * count + 1 + explicit for count in counts)), x.dtype)
    indices = np.random.default_rng(x.size).integers(0, max(want.size, 1), x.shape)
    for index, value in zip(indices.flat, x.flat, strict=True):
        want.flat[index] = value
    shape = ints(*want.shape) if explicit else None
    assert_array_equal(agrees("MaxUnpool", x, indices, shape, kernel_shape=[3] * rank, strides=[2] * rank), want)


@given(geometries(), numbers(1, 3, 3), st.booleans(), st.data())
def test_conv(each_reference, geometry, widths, biased, data):
    (sizes, options), (group, channels, count), dtype = geometry, widths, data.draw(st.sampled_from(FLOATS))
    x = data.draw(tensors((data.draw(st.integers(0, 2)), group * channels, *sizes), dtype))
    w, b = (
        filters(data, (group * count, channels, *options["kernel_shape"]), dtype),
        rand(0, group * count, dtype=dtype),
    )

    def convolved(values, taps, size):
        inputs = values.reshape(len(x), group, channels, values.shape[-1]).repeat(count, axis=1)
        return (inputs * w[:, :, *taps]).sum((2, 3)) + b * biased

    want = pooled(x, options, convolved)
    assert_near(agrees("Conv", x, w, b if biased else None, group=group, **options), want)


@given(geometries(), numbers(1, 3, 3), st.booleans(), st.data())
def test_conv_transpose(each_reference, geometry, widths, explicit, data):
    (_, options), (group, channels, count), dtype = geometry, widths, data.draw(st.sampled_from(FLOATS))
    taps, strides, dilations = (np.array(options[name]) for name in ("kernel_shape", "strides", "dilations"))
    sizes, extra = np.array(data.draw(numbers(1, 4, len(taps)))), [data.draw(st.integers(0, s - 1)) for s in strides]
    x = data.draw(tensors((data.draw(st.integers(0, 2)), group * channels, *sizes), dtype))
    w, b = filters(data, (group * channels, count, *taps), dtype), rand(0, group * count, dtype=dtype)
    full = (sizes - 1) * strides + (taps - 1) * dilations + 1 + extra
    before, after = np.reshape(options.get("pads", [0, 0] * len(taps)), (2, -1))
    shape, auto_pad = full - before - after, options.get("auto_pad", "")
    if explicit or "SAME" in auto_pad:
        shape = full - data.draw(numbers(0, 2, len(taps))) if explicit else sizes * strides
        before = (np.maximum(full - shape, 0) + (auto_pad != "SAME_UPPER")) // 2
        options = options | ({"output_shape": shape.tolist()} if explicit else {})
    assume(shape.min() > 0)
    want = np.zeros((len(x), group, count, *shape)) + b.reshape(group, count, *[1] * len(taps))
    inputs, weights = x.reshape(len(x), group, channels, *sizes), w.reshape(group, channels, count, *taps)
    for at, tap in itertools.product(np.ndindex(*sizes), np.ndindex(*taps)):
        place = at * strides + tap * dilations - before
        if ((place >= 0) & (place < shape)).all():
            want[..., *place] += np.einsum("ngc,gcm->ngm", inputs[..., *at], weights[..., *tap], dtype=float)
    y = agrees("ConvTranspose", x, w, b, group=group, output_padding=extra, **options)
    assert_near(y, want.reshape(len(x), group * count, *shape))


@given(geometries(["NOTSET"], ranks=(2, 3)), st.sampled_from([np.float32, np.int64]), st.data())
def test_col2im(each_reference, geometry, dtype, data):
    sizes, options = geometry[0], dict(geometry[1])
    windows = list(itertools.product(*(axis_windows(size, axis, **options) for axis, size in enumerate(sizes))))
    taps = options.pop("kernel_shape")
    x = data.draw(tensors((2, 2, math.prod(taps), len(windows)), dtype))
    want = np.zeros((2, 2, *sizes))
    for block, window in enumerate(windows):
        for tap, place in enumerate(itertools.product(*window)):
            if all(0 <= at < size for at, size in zip(place, sizes, strict=True)):
                want[:, :, *place] += x[:, :, tap, block]
    assert_near(agrees("Col2Im", x.reshape(2, -1, len(windows)), ints(*sizes), ints(*taps), **options), want)


@pytest.mark.parametrize(("taps", "stride", "want"), [(4, 2, [2]), (5, 3, [2]), (4, 1, []), (5, 2, [])])
def test_a_pool_wider_than_its_input_has_the_shape_that_onnx_infers(each_reference, taps, stride, want):
    x, options = np.float32([[[1, 2, 3]]]), {"kernel_shape": [taps], "strides": [stride]}
    inferred = onnx.shape_inference.infer_shapes(one_node("AveragePool", x, **options)[0]).graph.output[0]
    assert inferred.type.tensor_type.shape.dim[2].dim_value == len(want)
    assert agrees("AveragePool", x, count_include_pad=1, **options).ravel().tolist() == want
    agrees("MaxPool", x, outputs=2, **options)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_norms_whose_squares_do_not_fit(each_reference, scale):
    x = np.float32([[[3, -4]]]) * scale
    assert agrees("LpPool", x, kernel_shape=[2]).item() / scale == pytest.approx(5)
    assert agrees("GlobalLpPool", x).item() / scale == pytest.approx(5)


def test_windows_that_read_only_padding(each_reference):
    x, options = np.float32([[[1, 2]]]), {"kernel_shape": [2], "dilations": [3], "pads": [1, 1]}
    assert agrees("MaxPool", x, outputs=2, **options).item() == -np.inf
    assert agrees("LpPool", x, **options).item() == 0


def test_ceil_mode_never_counts_what_overhangs_the_padding():
    """With no pads, count_include_pad can change nothing."""
    x, options = np.ones((1, 1, 6), np.float32), {"kernel_shape": [3], "strides": [2], "ceil_mode": 1}
    assert agrees("AveragePool", x, count_include_pad=1, **options).tolist() == [[[1, 1, 1]]]
    assert on_onnxruntime("AveragePool", x, count_include_pad=1, **options).tolist() == [[[1, 1, 1]]]


def test_sums_longer_than_a_loop_may_be():
    long = rand(0, 1, 1, 70_003) + 1
    assert agrees("MaxPool", long, kernel_shape=[70_000]).max() == long.max()
    assert_near(agrees("AveragePool", long, kernel_shape=[70_003]), long.mean(-1, float, keepdims=True))
    deep = long.reshape(1, -1, 1)
    assert_near(agrees("Conv", deep, deep), (long**2).sum(-1, float, keepdims=True))
    assert_near(agrees("ConvTranspose", deep, long.reshape(-1, 1, 1)), (long**2).sum(-1, float, keepdims=True))
    wide = agrees("ConvTranspose", long[..., :2], long, pads=[70_000, 0])
    assert_near(wide.ravel(), np.convolve(long[0, 0, :2], long[0, 0])[70_000:])


X, W = rand(0, 1, 2, 4), rand(1, 2, 2, 3)


@pytest.mark.parametrize(
    ("kind", "inputs", "options", "cause"),
    [
        ("Conv", [X, W], {"group": 2}, "X has 2 channels, but must have 4"),
        ("Conv", [X, W], {"dilations": [3]}, "the window spans 7"),
        ("ConvTranspose", [X, W[:1]], {}, "must have W's 1"),
        ("ConvTranspose", [X, W], {"pads": [4, 4]}, "pads take 8"),
        ("MaxPool", [X], {"kernel_shape": [2], "strides": [0]}, "strides is [0]"),
        ("LpPool", [X], {"kernel_shape": [2], "p": 0}, "p is 0"),
        ("MaxUnpool", [X, np.full(X.shape, 99)], {"kernel_shape": [2]}, "I[0, 0, 0] is 99"),
        ("Col2Im", [X, ints(3, 3), ints(1, 2)], {}, "must have the image's 6"),
    ],
)
def test_invalid_nodes_name_their_fault(kind, inputs, options, cause):
    assert cause in refusal(kind, *inputs, **options)
