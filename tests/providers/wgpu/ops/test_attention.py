"""Attention and its relatives, most of which run as their function bodies."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

import gpuonnx
from tests.support.graphs import agrees, ints, model_of, one_node, op, rand, refusal
from tests.support.strategies import FLOATS, tensors

SIDES = st.integers(1, 3)


def packed(x):
    """[batch, heads, length, size] as [batch, length, heads × size]."""
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


@st.composite
def attention_nodes(draw):
    dtype, opset = draw(st.sampled_from(FLOATS)), draw(st.sampled_from([23, 24, 25]))
    batch, heads, group, queries, keys, size, v_size = draw(st.tuples(*[SIDES] * 7))
    shapes = [(batch, heads * group, queries, size), (batch, heads, keys, size), (batch, heads, keys, v_size)]
    qkv = [draw(tensors(shape, dtype)) for shape in shapes]
    options = {
        "opset": opset,
        "is_causal": draw(st.integers(0, 1)),
        "scale": draw(st.sampled_from([None, 0.3])),
        "softcap": draw(st.sampled_from([0.0, 1.5])),
        "qk_matmul_output_mode": draw(st.integers(0, 3)),
        "outputs": draw(st.sampled_from([1, 3, 4])),
    }
    if opset >= 25:
        options["left_window_size"] = draw(st.integers(-1, 1))
    if draw(st.booleans()):
        qkv, options = map(packed, qkv), options | {"q_num_heads": heads * group, "kv_num_heads": heads}
    cache, kind = [], draw(st.sampled_from(["none", "past", "padded"][: 2 + (opset > 23)]))
    if kind == "past":
        past = draw(st.integers(0, 3))
        cache, keys = [draw(tensors((batch, heads, past, side), dtype)) for side in (size, v_size)], keys + past
    if kind == "padded":
        cache, options["outputs"] = [None, None, ints(*draw(st.tuples(*[st.integers(0, keys)] * batch)))], 1
    leading = [draw(st.sampled_from([side, 1])) for side in (batch, heads * group)][draw(st.integers(0, 2)) :]
    mask_shape = (*leading, draw(st.sampled_from([queries, 1])), draw(st.integers(1, keys)) if opset > 23 else keys)
    mask = draw(st.none() | tensors(mask_shape, np.bool_) | tensors(mask_shape, dtype))
    return [*qkv, mask, *cache], options


@given(attention_nodes())
def test_attention(node):
    agrees("Attention", *node[0], **node[1])


def test_float16_attention_is_rounded_once(each_reference):
    """Its scores do not fit float16."""
    q = np.full((1, 1, 2, 64), 200, np.float16)
    v = rand(0, 1, 1, 2, 4, dtype=np.float16)
    y = agrees("Attention", q, q, v, opset=23)
    np.testing.assert_array_equal(y[0, 0, 0], v[0, 0].astype(float).mean(0).astype(np.float16))


def test_attention_at_a_models_size_is_not_blamed(each_reference):
    agrees("Attention", *(rand(seed, 1, 4, 128, 64, scale=2) for seed in range(3)), is_causal=1, opset=23)


@pytest.mark.parametrize("opset", [23, 24, 25])
def test_a_padding_mask_of_one_row_joins_the_causal_mask(opset, each_reference):
    q, k, v = (rand(seed, 1, 2, 3, 4) for seed in range(3))
    mask = np.array([True, False, True]).reshape(1, 1, 1, 3)
    weights = np.exp(q.astype(float) @ k.swapaxes(2, 3) / 2) * np.tri(3) * mask
    y = agrees("Attention", q, k, v, mask, is_causal=1, opset=opset)
    np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
@pytest.mark.parametrize("is_packed", [False, True])
def test_attention_without_queries_or_keys_is_valid(batch, queries, keys, is_packed):
    qkv, want = [rand(0, batch, 4, queries, 2), *[rand(1, batch, 2, keys, 2)] * 2], np.zeros((batch, 4, queries, 2))
    heads = {"q_num_heads": 4, "kv_num_heads": 2} if is_packed else {}
    model, feeds = one_node("Attention", *(map(packed, qkv) if is_packed else qkv), opset=24, outputs=4, **heads)
    diff = gpuonnx.Session(model).diff(feeds)
    assert not diff.culprits, diff
    np.testing.assert_array_equal(diff.trace["y"], packed(want) if is_packed else want)


@pytest.mark.parametrize("provider", ["wgpu", "cpu"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_masked_scores_are_minus_infinity(provider, dtype):
    q = np.ones((1, 1, 2, 4), dtype)
    model, feeds = one_node(
        "Attention", *[q] * 3, None, q, q, is_causal=1, qk_matmul_output_mode=2, opset=23, outputs=4
    )
    scores = gpuonnx.Session(model, provider).run(["y3"], feeds)[0][0, 0]
    np.testing.assert_allclose(scores, np.array([[2, 2, 2, -np.inf], [2, 2, 2, 2]], dtype), rtol=1e-6, strict=True)


def test_only_the_scores_are_asked_for():
    feeds = {"q": rand(0, 1, 2, 3, 4)}
    model = model_of([op("Attention", "q q q", "y - - scores")], feeds, outputs="scores", opset=23)
    diff = gpuonnx.Session(model).diff(feeds)
    assert diff.ok and diff.coverage == 1
    np.testing.assert_allclose(diff.trace["scores"], feeds["q"] @ feeds["q"].swapaxes(2, 3) / 2, atol=1e-5)


def test_a_softmax_coarser_than_its_node_is_declined():
    model, feeds = one_node("Attention", *[rand(0, 1, 1, 2, 4)] * 3, softmax_precision=TensorProto.FLOAT16, opset=23)
    assert "rounds to float16" in gpuonnx.Session(model).diff(feeds).table.reason[0]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("factor", "placement"), [("scores", "gpu"), ("outer", "cpu")])
def test_flex_attention_runs_its_subgraph(dtype, factor, placement):
    scores, changed = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("scores", "changed"))
    score_mod = helper.make_graph([op("Mul", f"scores {factor}", "changed")], "score_mod", [scores], [changed])
    feeds = {"q": rand(0, 1, 4, 3, 8, dtype=dtype), "k": rand(1, 1, 2, 5, 8, dtype=dtype), "outer": rand(2, 1)}
    model = model_of([op("FlexAttention", "q k k", "y", domain="ai.onnx.preview", score_mod=score_mod)], feeds)
    diff = gpuonnx.Session(model).diff(feeds)
    assert (diff.table.placement[0], diff.culprits, diff.trace["y"].dtype) == (placement, [], dtype)


@given(st.data(), st.sampled_from(FLOATS), st.booleans(), st.booleans(), st.booleans())
def test_rotary_embedding(data, dtype, interleaved, is_packed, has_positions):
    batch, heads, length, half, spare = data.draw(st.tuples(*[SIDES] * 4, st.sampled_from([0, 2])))
    x = data.draw(tensors((batch, heads, length, 2 * half + spare), dtype, special=True))
    cos, sin = (data.draw(tensors((5, half) if has_positions else (batch, length, half), dtype)) for _ in range(2))
    positions = data.draw(tensors((batch, length), np.int64)) % 5 if has_positions else None
    options = {"interleaved": int(interleaved), "rotary_embedding_dim": 2 * half if spare else 0, "num_heads": heads}
    agrees("RotaryEmbedding", packed(x) if is_packed else x, cos, sin, positions, opset=23, **options)


@given(st.data(), st.sampled_from(FLOATS), st.sampled_from(["linear", "gated", "delta", "gated_delta"]))
def test_linear_attention(data, dtype, rule):
    batch, steps, keys, group, d_k, d_v = data.draw(st.tuples(SIDES, st.integers(0, 4), *[SIDES] * 4))
    queries, values = data.draw(st.sampled_from([(keys * group, 0), (keys, keys * group)]))
    heads = values or keys

    def sequence(*widths):
        return data.draw(tensors((batch, steps, data.draw(st.sampled_from(widths))), dtype)) / 4

    state = data.draw(st.none() | tensors((batch, heads, d_k, d_v), data.draw(st.sampled_from(FLOATS))))
    decay = -abs(sequence(heads, heads * d_k)) if "gated" in rule else None
    inputs = [sequence(queries * d_k), sequence(keys * d_k), sequence(heads * d_v), state, decay]
    options = {"q_num_heads": queries, "kv_num_heads": keys, "v_num_heads": values, "update_rule": rule}
    beta = sequence(1, heads) if "delta" in rule else None
    agrees("LinearAttention", *inputs, beta, opset=29, outputs=data.draw(st.integers(2, 3)), **options)


def test_linear_attention_beyond_the_loop_budget():
    q, k, v = (rand(seed, 1, 600, 64, scale=0.1) for seed in range(3))
    gates = np.full((1, 600, 1), -0.01, np.float32), np.full((1, 600, 1), 0.5, np.float32)
    agrees("LinearAttention", q, k, v, None, *gates, q_num_heads=1, kv_num_heads=1, opset=27, outputs=2)


def test_linear_attention_names_a_missing_gate():
    x = rand(0, 1, 2, 4)
    assert "decay" in refusal("LinearAttention", x, x, x, q_num_heads=1, kv_num_heads=1, opset=27, outputs=2)


@given(st.data(), st.sampled_from(FLOATS), st.sampled_from(["none", "silu"]))
def test_causal_conv_with_state(data, dtype, activation):
    batch, channels, length, taps, dilation = data.draw(st.tuples(SIDES, SIDES, st.integers(0, 5), SIDES, SIDES))
    x, weight = (data.draw(tensors(shape, dtype)) for shape in [(batch, channels, length), (channels, 1, taps)])
    optional = [(channels,), (batch, channels, (taps - 1) * dilation)]
    bias, state = (data.draw(st.none() | tensors(shape, dtype)) for shape in optional)
    options = {"dilation": dilation, "activation": activation, "opset": 29, "outputs": 2}
    agrees("CausalConvWithState", x, weight, bias, state, **options)
