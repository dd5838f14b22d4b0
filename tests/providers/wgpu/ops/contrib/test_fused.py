"""onnxruntime's fusions of activations, normalization layers and products."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.providers.wgpu.ops.contrib.witnesses import FLOATS, agree, few, maybe
from tests.support.engines import on_onnxruntime
from tests.support.graphs import rand
from tests.support.strategies import shapes, tensors

flags = st.integers(0, 1)
widths = st.sampled_from([5, 24, 100])
ACTIVATIONS = {"Relu": None, "Tanh": None, "Sigmoid": None, "LeakyRelu": [0.2], "HardSigmoid": [0.3, 0.4]}


@few
@given(st.data(), FLOATS, shapes(1, 3, min_side=1))
def test_gelus(data, dtype, shape):
    x, bias = data.draw(tensors(shape, dtype)), data.draw(tensors(shape[-1:], dtype))
    agree("Gelu", x)
    agree("BiasGelu", x, bias)
    agree("FastGelu", x, maybe(data.draw, bias))
    agree("QuickGelu", x, alpha=maybe(data.draw, 1.0))


def test_fusions_that_onnxruntime_has_only_for_gpus():
    x, bias, w = rand(0, 2, 3, 8), rand(1, 8), rand(2, 8, 8)
    left, right = np.split(x + bias, 2, -1)
    for kind, inputs, want in [
        ("BiasSplitGelu", [x, bias], left * on_onnxruntime("Gelu", right)),
        ("BiasAdd", [x, bias, x[::-1]], x + bias + x[::-1]),
        ("GemmFastGelu", [x, w, bias], on_onnxruntime("Gelu", x @ w + bias, approximate="tanh")),
    ]:
        np.testing.assert_allclose(agree(kind, *inputs, on_onnxruntime=False, sanitize=True)[0], want, atol=1e-5)
    x, w = rand(0, 2, 3, 5, 6), rand(1, 4, 3, 2, 3)
    (y,) = agree("NhwcConv", *(np.moveaxis(t, 1, -1) for t in (x, w)), bias[:4], pads=[1] * 4, on_onnxruntime=False)
    np.testing.assert_allclose(np.moveaxis(y, -1, 1), on_onnxruntime("Conv", x, w, bias[:4], pads=[1] * 4), atol=1e-5)


@pytest.mark.slow
@given(st.data(), FLOATS, widths, st.sampled_from([(2, 3), (1, 3), (3,)]))
def test_skip_layer_norms(data, dtype, width, skip_rows):
    draw = data.draw
    x, skip = draw(tensors((2, 3, width), dtype)), rand(1, *skip_rows, width, dtype=dtype)
    gamma, beta, bias = (rand(seed, width, dtype=dtype) for seed in (2, 3, 4))
    options = {"outputs": draw(st.sampled_from(["y", "y - - sum", "y mean inverse sum"])), "epsilon": maybe(draw, 0.1)}
    agree("SkipLayerNormalization", x, skip, gamma, maybe(draw, beta), maybe(draw, bias), **options)
    agree("SkipSimplifiedLayerNormalization", x, skip, gamma, maybe(draw, bias), **options)


@few
@given(st.data(), FLOATS, widths, st.sampled_from([None, 1]))
def test_layer_norms_in_the_standard_domain(data, dtype, width, axis):
    x = data.draw(tensors((2, 3, width), dtype))
    scale = rand(1, *x.shape[axis or -1 :], dtype=dtype)
    outputs = data.draw(st.sampled_from(["y", "y inverse"]))
    agree("SimplifiedLayerNormalization", x, scale, domain="", axis=axis, outputs=outputs)
    agree("LayerNormalization", x, scale, scale, domain="", axis=axis, imported=12)


@few
@given(st.data(), FLOATS, widths, st.booleans(), st.sampled_from([None, 1, 2]))
def test_embed_layer_norm(data, dtype, width, has_segments, position_rows):
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    ids, segment_ids = (random.integers(0, most, (2, 4), np.int32) for most in (9, 2))
    words, places, segments = (rand(rows, rows, width, dtype=dtype) for rows in (9, 6, 2))
    agree(
        "EmbedLayerNormalization",
        *(ids, segment_ids if has_segments else None, words, places, segments if has_segments else None),
        *(rand(seed, width, dtype=dtype) for seed in (0, 1)),
        maybe(data.draw, np.int32([[1, 1, 1, 0], [1, 0, 0, 0]])),
        position_rows and random.integers(0, 6, (position_rows, 4), np.int32),
        outputs=data.draw(st.sampled_from(["y lengths", "y lengths sum"])),
    )


@few
@given(st.data(), FLOATS, st.sampled_from([1, 3]), flags, st.sampled_from(["first", "last", (2, 6), (2, 4, 5, 6)]))
def test_group_norms(data, dtype, groups, activation, form):
    """onnxruntime has no CPU kernel, so its GroupNormalization is the witness."""
    x, gamma, beta = data.draw(tensors((2, 4, 5, 6), dtype)), rand(1, 6), rand(2, 6)
    options = {"groups": groups, "activation": activation, "on_onnxruntime": False}
    if form == "first":
        y = np.moveaxis(agree("GroupNorm", np.moveaxis(x, -1, 1), gamma, beta, channels_last=0, **options)[0], 1, -1)
    elif form == "last":
        (y,) = agree("GroupNorm", x, gamma, beta, **options)
    else:
        skip, bias = rand(3, *form, dtype=dtype), rand(4, 6, dtype=dtype)
        y, total = agree("SkipGroupNorm", x, gamma, beta, skip, bias, outputs="y sum", **options)
        x = x.astype(np.float32) + (skip if skip.ndim == 4 else skip[:, None, None]) + bias
        np.testing.assert_allclose(total, x, 1e-3, 1e-6)
    want = on_onnxruntime("GroupNormalization", np.moveaxis(np.float32(x), -1, 1), gamma, beta, num_groups=groups)
    want = want / (1 + np.exp(-want)) if activation else want
    np.testing.assert_allclose(y, np.moveaxis(want, 1, -1), 2e-3, 1e-4)


@few
@given(FLOATS, flags, flags, flags, flags, st.sampled_from([None, -0.5]))
def test_fused_matmul(dtype, transA, transB, transBatchA, transBatchB, alpha):
    def stored(x, transposes, transposes_batch):
        x = x.swapaxes(-1, -2) if transposes else x
        return np.moveaxis(x, -2, 0) if transposes_batch else x

    a, b = rand(0, 2, 3, 4, 5, dtype=dtype), rand(1, 2, 3, 5, 6, dtype=dtype)
    options = {"transA": transA, "transB": transB, "transBatchA": transBatchA, "transBatchB": transBatchB}
    agree("FusedMatMul", stored(a, transA, transBatchA), stored(b, transB, transBatchB), alpha=alpha, **options)
    agree("TransposeMatMul", a[0, 0, 0], stored(b, transB, 0), transA=transA, transB=transB, alpha=alpha)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_gemm(activation):
    named = dict(zip(["activation_alpha", "activation_beta"], ACTIVATIONS[activation] or [], strict=False))
    agree("FusedGemm", rand(0, 3, 5), rand(1, 4, 5), rand(2, 4), transB=1, beta=0.5, activation=activation, **named)


@few
@given(st.data(), st.sampled_from([*ACTIVATIONS.items(), ("Clip", [-0.5, 1.0]), (None, None)]), st.integers(1, 2))
def test_fused_conv(data, activation, group):
    x, w = data.draw(tensors((2, 4, 5, 5))), rand(1, 6, 4 // group, 3, 3, scale=0.2)
    optional = maybe(data.draw, rand(2, 6)), maybe(data.draw, rand(3, 2, 6, 3, 5))
    options = {"activation": activation[0], "activation_params": activation[1], "group": group}
    agree("FusedConv", x, w, *optional, pads=[1] * 4, strides=[2, 1], **options)
