"""Operators that run as their ONNX function bodies, and AffineGrid, whose body cannot serve."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import gpuonnx
from tests.support.graphs import agrees, ints, model_of, one_node, op, rand, refusal
from tests.support.strategies import FLOATS, INTEGERS, shapes, tensors


@given(
    st.data(),
    st.sampled_from(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]),
    st.sampled_from(FLOATS),
    st.sampled_from(["none", "sum", "mean"]),
    st.sampled_from([None, 0, -100]),
)
def test_losses(data, kind, dtype, reduction, ignored):
    scores = data.draw(tensors(shapes(2, 4, 1, 4), dtype))
    batch, classes, *rest = scores.shape
    target = data.draw(tensors((batch, *rest), data.draw(st.sampled_from([np.int64, np.int32])))) % classes
    if ignored:
        target[data.draw(tensors(target.shape, np.bool_))] = ignored
    weight = data.draw(st.none() | tensors([classes], dtype).map(abs))
    outputs = data.draw(st.integers(1, 1 + (kind == "SoftmaxCrossEntropyLoss")))
    agrees(kind, scores, target, weight, reduction=reduction, ignore_index=ignored, outputs=outputs)


@pytest.mark.parametrize("kind", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("weight", [None, np.float32([1, 2, 3])])
def test_an_ignored_sample_adds_nothing_even_if_infinite(kind, weight, each_reference):
    scores = np.float32([[-np.inf, 0, 0], [0, -np.inf, -np.inf]])
    assert agrees(kind, scores, ints(-1, 0), weight, ignore_index=-1) == 0


def test_a_float16_mean_loss_over_many_samples(each_reference):
    """Neither the sum of the losses nor their number fits float16."""
    scores = np.zeros((100_000, 2), np.float16)
    loss = agrees("SoftmaxCrossEntropyLoss", scores, np.ones(100_000, np.int64), ignore_index=0)
    assert loss == np.float16(np.log(2))


@given(
    st.sampled_from(["BlackmanWindow", "HammingWindow", "HannWindow"]),
    st.integers(0, 9) | st.just(400),
    st.integers(0, 1),
    st.sampled_from([TensorProto.FLOAT, TensorProto.FLOAT16]),
    st.sampled_from([17, 29]),
)
def test_windows(kind, size, periodic, dtype, opset):
    agrees(kind, np.int64(size), periodic=periodic, output_datatype=dtype, opset=opset)


@given(st.data(), st.sampled_from(FLOATS + INTEGERS))
def test_center_crop_pad(data, dtype):
    x = data.draw(tensors(shapes(1, 3, 1), dtype, special=True))
    axes = data.draw(st.none() | st.lists(st.integers(-x.ndim, -1), min_size=1, unique=True))
    sizes = [data.draw(st.integers(1, 7)) for _ in axes or x.shape]
    agrees("CenterCropPad", x, ints(*sizes), axes=axes)


@given(st.data(), st.sampled_from([{"bits": 3}, {"bits": 8}, {"radix": 3, "group_size": 5}]), st.booleans())
def test_unpack_undoes_pack(data, coding, words):
    codes = data.draw(tensors(shapes(1, 2, max_side=12), np.uint8)) % 3
    options = {"axis": data.draw(st.integers(0, codes.ndim - 1)), "opset": 29, **coding}
    stored = agrees("Pack", codes, output_type=TensorProto.UINT32 if words else TensorProto.UINT8, **options)
    np.testing.assert_array_equal(agrees("Unpack", stored, np.int64(codes.shape[options["axis"]]), **options), codes)


@given(st.data(), st.sampled_from(FLOATS), st.sampled_from(["none", "tanh"]), shapes())
def test_geglu(data, dtype, approximate, shape):
    agrees("GeGLU", *(data.draw(tensors(shape, dtype)) for _ in range(2)), approximate=approximate, opset=29)


@given(st.data(), st.sampled_from(FLOATS), st.integers(0, 2), shapes(2, 3), st.integers(0, 1))
def test_affine_grid(data, dtype, batch, sizes, align_corners):
    theta = data.draw(tensors((batch, len(sizes), len(sizes) + 1), dtype))
    agrees("AffineGrid", theta, ints(batch, 3, *sizes), align_corners=align_corners)


@pytest.mark.parametrize(
    ("align_corners", "xs", "y"), [(0, [-0.75, -0.25, 0.25, 0.75], 0), (1, [-1, -1 / 3, 1 / 3, 1], -1)]
)
def test_affine_grid_of_one_row(align_corners, xs, y, each_reference):
    grid = agrees("AffineGrid", np.eye(2, 3, dtype=np.float32)[None], ints(1, 1, 1, 4), align_corners=align_corners)
    np.testing.assert_allclose(grid[0, 0], [[x, y] for x in xs], atol=1e-7)


def test_a_body_that_cannot_run_names_the_operator_at_fault():
    model, feeds = one_node("GeGLU", np.ones(3), np.ones(3), opset=29)
    table = gpuonnx.Session(model).diff(feeds).table
    assert table.placement[0] == "cpu"
    assert table.reason[0] == "Gelu in the function body of GeGLU: no GPU arithmetic in float64"


def test_an_invalid_node_is_an_error():
    assert "target holds 3, but must be in [0, 2]" in refusal("NegativeLogLikelihoodLoss", rand(0, 2, 3), ints(0, 3))


def test_a_valid_node_on_which_the_body_fails_falls_back(each_reference):
    model, feeds = one_node("SoftmaxCrossEntropyLoss", rand(0, 0, 3), ints(), reduction="sum")
    diff = gpuonnx.Session(model).diff(feeds)
    assert (diff.culprits, diff.table.placement[0], diff.trace["y"]) == ([], "cpu", 0)


def test_the_reference_keeps_a_tiny_loss():
    model, feeds = one_node("SoftmaxCrossEntropyLoss", np.array([[40.0, 0.0]]), ints(0))
    np.testing.assert_allclose(gpuonnx.Session(model, "cpu").run(None, feeds)[0], np.exp(-40), rtol=1e-12)


def test_a_users_kernel_can_call_a_function_and_is_never_called_by_one():
    def reference(x):
        return x * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2

    @gpuonnx.kernel("com.example", "Gate", reference=reference)
    def gate(ctx, x):
        return ctx.op("GeGLU", x, x, approximate="tanh")

    wrong_mul = gpuonnx.kernel("", "Mul")(lambda ctx, a, b: a)
    feeds = {"x": rand(0, 5)}
    model = model_of([op("Gate", "x", "y", domain="com.example")], feeds)
    diff = gpuonnx.Session(model, kernels=[gate, wrong_mul]).diff(feeds)
    assert diff.ok and diff.coverage == 1
