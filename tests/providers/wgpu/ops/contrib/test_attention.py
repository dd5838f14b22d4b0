"""onnxruntime's attention operators and rotary embeddings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuonnx.providers.wgpu.primitives import gemm_tiling
from tests.providers.wgpu.ops.contrib.witnesses import FLOATS, agree, few, maybe
from tests.support.graphs import rand
from tests.support.language_models import rotary_tables

small = st.integers(1, 3)
flags = st.integers(0, 1)
seeds = st.integers(0, 1000)
GQA_OUTPUTS = "y keys values"


@pytest.mark.slow
@given(st.data(), FLOATS, small, small, small, st.sampled_from([16, 32]), seeds)
def test_group_query_attention(data, dtype, batch, kv_heads, group, size, seed):
    draw, heads = data.draw, kv_heads * group
    phase = draw(st.sampled_from(["prompt", "token", "chunk"]))
    batch, tokens = 1 if phase == "chunk" else batch, 1 if phase == "token" else draw(st.integers(2, 6))
    past = 0 if phase == "prompt" else draw(st.integers(1, 30))
    total = past + tokens
    lengths = np.int32([total, *(draw(st.integers(1, total)) for _ in range(batch - 1))])
    cached = draw(st.sampled_from([past, total, total + 5]))
    q, k, v = (
        rand(seed + at, batch, tokens, n * size, dtype=dtype) for at, n in enumerate([heads, kv_heads, kv_heads])
    )
    qkv = [np.concatenate([q, k, v], -1), None, None] if draw(st.booleans()) else [q, k, v]
    cache = [rand(seed + at, batch, kv_heads, cached, size, dtype=dtype) for at in (3, 4)]
    rotary = maybe(draw, rotary_tables(64, draw(st.sampled_from([16, size])), dtype))
    positions = rotary and maybe(draw, np.random.default_rng(seed).integers(0, 50, (batch, tokens)))
    bias = rand(seed, draw(st.sampled_from([1, batch])), draw(st.sampled_from([1, heads])), tokens, total, dtype=dtype)
    optional = [*(rotary or [None, None]), positions, maybe(draw, bias), maybe(draw, rand(seed, heads, dtype=dtype))]
    rows = (np.arange(max(total, cached)) < lengths[:, None])[:, None, :, None]
    agree(
        "GroupQueryAttention",
        *qkv,
        *cache,
        lengths - 1,
        np.int32(total),
        *optional,
        outputs=GQA_OUTPUTS,
        specified=[(np.arange(tokens) < lengths[:, None])[..., None], rows, rows],
        num_heads=heads,
        kv_num_heads=kv_heads,
        do_rotary=int(bool(rotary)),
        rotary_interleaved=draw(flags),
        scale=maybe(draw, 0.3),
        softcap=maybe(draw, 1.5),
        local_window_size=maybe(draw, draw(st.integers(1, 8))),
        smooth_softmax=maybe(draw, 1),
    )


def grouped_inputs(tokens=4, cached=12, lengths=(9, 7), total=12):
    q, k, v = (rand(at, len(lengths), tokens, n * 16) for at, n in enumerate([4, 2, 2]))
    cache = [rand(at, len(lengths), 2, cached, 16) for at in (3, 4)]
    return [q, k, v, *cache, np.int32(lengths) - 1, np.int32(total), *rotary_tables(16, 16, np.float32)]


GROUPED = {"outputs": GQA_OUTPUTS, "num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}


def test_padded_chunks_after_a_past():
    new, rows = np.int32([4, 2]), (np.arange(12) < [[9], [7]])[:, None, :, None]
    specified = [(np.arange(4) < new[:, None])[..., None], rows, rows]
    agree("GroupQueryAttention", *grouped_inputs(), *[None] * 7, new, specified=specified, sanitize=True, **GROUPED)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 9])
def test_the_schedules_of_hardware_are_free_of_races(monkeypatch, tokens):
    monkeypatch.setattr(gemm_tiling, "is_parallel", lambda ctx: True)
    inputs = grouped_inputs(tokens, 70, [9, 5] if tokens > 1 else [70, 33], 9 if tokens > 1 else 70)[:7]
    options = GROUPED | {"do_rotary": 0, "on_onnxruntime": False, "sanitize": True}
    agree("GroupQueryAttention", *inputs, *[None] * 4, rand(5, 4), **options)


def test_attention_in_both_directions():
    agree("GroupQueryAttention", *grouped_inputs(4, 0, [4], 4), causal=0, **GROUPED)


def test_norms_of_queries_and_keys_are_those_of_separate_nodes():
    q, k, *rest = grouped_inputs(1, 8, [9], 9)
    weights = [rand(5, 16), rand(6, 16)]
    fused = agree("GroupQueryAttention", q, k, *rest, *[None] * 5, *weights, on_onnxruntime=False, **GROUPED)
    normed = [
        agree("SimplifiedLayerNormalization", x.reshape(-1, 16), w, domain="", epsilon=1e-6)[0].reshape(x.shape)
        for x, w in zip([q, k], weights, strict=True)
    ]
    np.testing.assert_allclose(fused[0], agree("GroupQueryAttention", *normed, *rest, **GROUPED)[0], atol=1e-5)


def test_nan_in_padding_reaches_no_token():
    inputs = grouped_inputs(4, 6, [4, 2], 4)
    inputs[1][1, 2:] = inputs[2][1, 2:] = inputs[3][:] = inputs[4][:] = np.nan
    assert np.isfinite(agree("GroupQueryAttention", *inputs, on_onnxruntime=False, **GROUPED)[0]).all()


def test_a_cache_longer_than_one_loop_may_run():
    past = [rand(at, 1, 1, 70_000, 8) + 1 for at in (3, 4)]
    inputs = [rand(0, 1, 1, 24), None, None, *past, np.int32([70_000]), np.int32(70_001)]
    agree("GroupQueryAttention", *inputs, outputs=GQA_OUTPUTS, num_heads=1, kv_num_heads=1)


@st.composite
def masks(draw, batch, tokens, keys, with_starts=False):
    """Every query sees its sequence's first key, unless starts are given."""
    random = np.random.default_rng(draw(seeds))
    ends = random.integers(1, keys + 1, batch)
    flat, square = (random.integers(0, 2, shape) for shape in [(batch, keys), (batch, tokens, keys)])
    flat[..., 0] = square[..., 0] = 1
    choices = [None, ends, flat, square, *[np.concatenate([ends, random.integers(0, ends)])] * with_starts]
    mask = choices[draw(st.integers(0, len(choices) - 1))]
    return None if mask is None else mask.astype(np.int32)


@pytest.mark.slow
@given(st.data(), FLOATS, small, small, st.integers(1, 5), st.sampled_from([3, 8]), seeds)
def test_multi_head_attention(data, dtype, batch, heads, tokens, size, seed):
    draw = data.draw
    form = draw(st.sampled_from(["self", "past", "cross", "projected"]))
    fresh = draw(st.integers(1, 30)) if form in ("cross", "projected") else tokens
    past, value_size = draw(small) * (form == "past"), draw(st.sampled_from([size, 5])) if form == "cross" else size
    q = rand(seed, batch, tokens, heads * size, dtype=dtype)
    shapes = [(heads, fresh, n) if form == "projected" else (fresh, heads * n) for n in (size, value_size)]
    k, v = (rand(seed + at, batch, *shape, dtype=dtype) for at, shape in enumerate(shapes, 1))
    agree(
        "MultiHeadAttention",
        *(q, k, v, maybe(draw, rand(seed, heads * (2 * size + value_size), dtype=dtype))),
        draw(masks(batch, tokens, past + fresh)),
        maybe(draw, rand(seed, draw(st.sampled_from([1, batch])), heads, tokens, past + fresh, dtype=dtype)),
        *(rand(seed + at, batch, heads, past, size, dtype=dtype) for at in (3, 4) if past),
        outputs="y keys values" if past or (form == "self" and draw(st.booleans())) else "y",
        num_heads=heads,
        unidirectional=draw(flags) if form in ("self", "past") else 0,
        scale=maybe(draw, 0.3),
        mask_filter_value=maybe(draw, -3.0),
    )


def test_packed_layouts_are_the_separate_ones():
    """onnxruntime's CPU kernel takes neither."""
    packed = rand(0, 2, 5, 3, 3, 4)
    q, k, v = (packed[:, :, :, at].reshape(2, 5, 12) for at in range(3))
    (want,) = agree("MultiHeadAttention", q, k, v, num_heads=3, sanitize=True)
    for inputs in [[packed], [q, packed[:, :, :, 1:]]]:
        np.testing.assert_array_equal(agree("MultiHeadAttention", *inputs, num_heads=3, on_onnxruntime=False)[0], want)


@pytest.mark.slow
@given(st.data(), FLOATS, small, small, st.integers(1, 5), st.integers(0, 2), flags, seeds)
def test_attention(data, dtype, batch, heads, tokens, past, is_causal, seed):
    draw = data.draw
    widths = [4 * heads, 4 * heads, (4 if past else draw(st.sampled_from([4, 6]))) * heads]
    agree(
        "Attention",
        rand(seed, batch, tokens, 7, dtype=dtype),
        rand(seed + 1, 7, sum(widths), scale=0.4, dtype=dtype),
        rand(seed + 2, sum(widths), dtype=dtype),
        draw(masks(batch, tokens, past + tokens, with_starts=not is_causal)),
        rand(seed + 3, 2, batch, heads, past, 4, dtype=dtype) if past else None,
        None if past else maybe(draw, rand(seed, 1, heads, tokens, tokens, dtype=dtype)),
        outputs="y present" if past else "y",
        num_heads=heads,
        qkv_hidden_sizes=widths if widths[0] != widths[2] else None,
        unidirectional=is_causal,
        scale=maybe(draw, 0.3),
    )


@few
@given(st.data(), FLOATS, small, small, small, flags, st.sampled_from([0, 4]), seeds)
def test_rotary_embedding(data, dtype, batch, heads, tokens, interleaved, width, seed):
    shape = data.draw(st.sampled_from([(batch, heads, tokens, 8), (batch, tokens, heads * 8)]))
    positions = np.random.default_rng(seed).integers(0, 9, data.draw(st.sampled_from([(1,), (batch, tokens)])))
    options = {"rotary_embedding_dim": width, "num_heads": heads} if width else {}
    inputs = rand(seed, *shape, dtype=dtype), positions, *rotary_tables(12, width or 8, dtype)
    agree("RotaryEmbedding", *inputs, interleaved=interleaved, **options)
