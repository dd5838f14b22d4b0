"""Normalization layers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuonnx
from tests.support.graphs import agrees, one_node, rand, refusal
from tests.support.strategies import FLOATS, shapes, tensors

pytestmark = pytest.mark.usefixtures("each_reference")
few = settings(max_examples=max(6, settings().max_examples // 4))
epsilons = st.sampled_from([1e-5, 0.1])


@st.composite
def inputs(draw, min_dims):
    shape = draw(shapes(min_dims, 4, min_side=draw(st.sampled_from([2, 1, 0]))))
    return draw(tensors(shape, draw(st.sampled_from(FLOATS)), special=draw(st.integers(0, 3)) == 3))


def vectors(x, shape, count=2):
    return [rand(seed, *shape, dtype=x.dtype) for seed in range(count)]


@few
@given(inputs(2), epsilons, st.sampled_from([(7, 0), (9, 0), (15, 0), (15, 1)]))
def test_batch_normalization(x, epsilon, version):
    opset, training = version
    scale, bias, mean, spread = vectors(x, x.shape[1:2], 4)
    options = {"training_mode": 1, "outputs": 3, "momentum": 0.7} if training else {}
    agrees("BatchNormalization", x, scale, bias, mean, abs(spread), epsilon=epsilon, opset=opset, **options)


def test_batch_normalization_for_each_position():
    x = rand(9, 2, 3, 4)
    scale, bias, mean, spread = vectors(x, (3, 4), 4)
    y = agrees("BatchNormalization", x, scale, bias, mean, spread**2, spatial=0, opset=7)
    np.testing.assert_allclose(y, (x - mean) / np.sqrt(spread.astype(float) ** 2 + 1e-5) * scale + bias, 1e-5, 1e-6)


@few
@given(inputs(3), epsilons)
def test_instance_normalization(x, epsilon):
    agrees("InstanceNormalization", x, *vectors(x, x.shape[1:2]), epsilon=epsilon)


@few
@given(inputs(2), epsilons, st.integers(1, 3), st.sampled_from([18, 21]))
def test_group_normalization(x, epsilon, groups, opset):
    x = np.concatenate([x * (1 + group) for group in range(groups)], axis=1)
    size = x.shape[1] if opset >= 21 else groups
    agrees("GroupNormalization", x, *vectors(x, [size]), num_groups=groups, epsilon=epsilon, opset=opset)


@few
@given(st.data(), inputs(1), epsilons, st.integers(1, 2), st.integers(1, 3))
def test_layer_and_rms_normalization(data, x, epsilon, count, outputs):
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    weights = vectors(x, data.draw(st.sampled_from([x.shape[axis:], x.shape[-1:], x.shape, (1,)])), count)
    agrees("LayerNormalization", x, *weights, axis=axis, epsilon=epsilon, outputs=outputs)
    agrees("RMSNormalization", x, weights[0], axis=axis, epsilon=epsilon, opset=23)


@few
@given(st.data(), inputs(1), st.integers(1, 2), st.sampled_from([13, 29]))
def test_lp_and_mean_variance_normalization(data, x, p, opset):
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    agrees("LpNormalization", x, axis=axis, p=p)
    agrees("MeanVarianceNormalization", x, axes=sorted({0, axis % x.ndim}), opset=opset)


@few
@given(inputs(2), st.integers(1, 7), st.sampled_from([0.5, 0.75, 2.0]))
def test_local_response_normalization(x, size, beta):
    agrees("LRN", x, size=size, alpha=0.3, beta=beta, bias=1.5)


def test_local_response_normalization_of_squares_beyond_float32():
    x = rand(0, 1, 3, 2, 2, scale=1e22)
    squares = (x.astype(float) ** 2).sum(1, keepdims=True)
    np.testing.assert_allclose(agrees("LRN", x, size=5, alpha=5.0, beta=0.5), x / np.sqrt(squares), rtol=2e-5)


def standardizers(x):
    """Nodes that all standardize an input of shape [1, 1, n]."""
    one, zero = np.ones(1, x.dtype), np.zeros(1, x.dtype)
    return {
        "BatchNormalization": ([one, zero, zero, one], {"training_mode": 1, "outputs": 3, "momentum": 1.0}),
        "GroupNormalization": ([one, zero], {"num_groups": 1}),
        "InstanceNormalization": ([one, zero], {}),
        "LayerNormalization": ([np.ones(x.size, x.dtype)], {}),
        "MeanVarianceNormalization": ([], {"axes": [2]}),
    }


HARD_ROWS = {
    "large mean": rand(0, 384) * 4 + 1e6,
    "float16 outliers": np.append(rand(0, 95, dtype=np.float16), np.float16([6e4, -700])),
    "squares beyond float32": rand(0, 50, scale=1e25),
    "sums beyond float32": np.where(rand(0, 50) > 0, 1, np.float32(-3.4e38)),
    "beyond the loop cap": rand(0, 100_000) * 4 + 50,
}


@pytest.mark.parametrize("row", HARD_ROWS)
def test_hard_rows_are_standardized_as_in_float64(row):
    x = HARD_ROWS[row][None, None]
    exact = (x - x.mean(dtype=float)) / x.astype(float).std()
    for kind, (weights, options) in standardizers(x).items():
        if kind != "BatchNormalization" or "float32" not in row:  # its variance is an output
            y = agrees(kind, x, *weights, **options)
            np.testing.assert_allclose(y, exact, rtol=max(np.finfo(x.dtype).eps, 3e-6), atol=1e-6, err_msg=kind)


def test_the_reference_survives_a_large_mean():
    x = HARD_ROWS["large mean"][None, None]
    for kind in ["GroupNormalization", "MeanVarianceNormalization"]:
        weights, options = standardizers(x)[kind]
        model, feeds = one_node(kind, x, *weights, **options)
        (y,) = gpuonnx.Session(model, provider="cpu").run(None, feeds)
        np.testing.assert_allclose(y, (x - x.mean(dtype=float)) / x.astype(float).std(), atol=1e-5)


def test_lp_normalization_of_zeros_and_extremes():
    y = agrees("LpNormalization", np.float32([[0, 0], [3e-30, 4e-30], [2.4e38, 3.2e38]]))
    np.testing.assert_allclose(y, [[0, 0], [0.6, 0.8], [0.6, 0.8]], rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "shapes", "attributes", "words"),
    [
        ("InstanceNormalization", [(1, 3, 4), (2,), (3,)], {}, "scale has shape [2]"),
        ("GroupNormalization", [(1, 3, 4), (3,), (3,)], {"num_groups": 2}, "num_groups is 2"),
        ("LayerNormalization", [(3, 4), (2, 3, 4)], {}, "Scale has shape"),
        ("LpNormalization", [(3,)], {"p": 3}, "p is 3"),
        ("LRN", [(1, 3, 2, 2)], {"size": 0}, "size is 0"),
    ],
)
def test_invalid_node_is_explained(kind, shapes, attributes, words):
    assert words in refusal(kind, *(rand(0, *shape) for shape in shapes), **attributes)


ROW_OPERATORS = [
    ("Softmax", 0, {}),
    ("LogSoftmax", 0, {}),
    ("LayerNormalization", 2, {"outputs": 3}),
    ("RMSNormalization", 1, {"opset": 23}),
    ("LpNormalization", 0, {}),
    ("MeanVarianceNormalization", 0, {"axes": [1]}),
    ("ReduceMean", 0, {"axes": [1], "opset": 17}),
    ("ReduceLogSumExp", 0, {"axes": [1], "opset": 17}),
]


@pytest.mark.parametrize(("kind", "vectors", "options"), ROW_OPERATORS)
def test_rows_that_a_workgroup_shares(kind, vectors, options):
    for length in (24, 65, 16_384):
        x = rand(0, 8, length)
        x[1] += 1e5
        x[2] *= 1e30
        x[3] = 0.1
        x[4, -1], x[5, 0], x[6, 7] = np.nan, np.inf, -np.inf
        model, feeds = one_node(kind, x, *(rand(seed, length) for seed in range(vectors)), **options)
        diff = gpuonnx.Session(model).diff(feeds)
        assert diff.ok, diff
        assert len(diff.trace._record.steps[0].kernel_log.passes) == 1
