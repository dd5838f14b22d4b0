"""Weights that are quantized in blocks, and mixtures of experts."""

import copy
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuonnx
from gpuonnx.graph.io import external_data
from gpuonnx.providers.cpu import packed_products
from gpuonnx.providers.wgpu.primitives import gemm_tiling
from tests.providers.wgpu.ops.contrib.witnesses import FLOATS, agree, assert_close, by_reference, few, maybe, node_model
from tests.support.graphs import rand
from tests.support.language_models import random_bytes

BITS = st.sampled_from([2, 4, 8])
seeds = st.integers(0, 1000)


def packed_product(rows, depth, columns, bits=4, block=32, dtype=np.float32, seed=0):
    blocks = -(-depth // block)
    weights = random_bytes(seed, columns, blocks, block * bits // 8)
    inputs = [
        rand(seed, *rows, depth, dtype=dtype),
        weights,
        rand(seed + 1, columns, blocks, scale=2.0**-bits, dtype=dtype),
    ]
    return inputs, {"K": depth, "N": columns, "bits": bits, "block_size": block}


@pytest.mark.slow
@given(st.data(), FLOATS, BITS, st.sampled_from([16, 32, 128]), st.sampled_from([5, 48, 100, 256]), seeds)
def test_matmul_nbits(data, dtype, bits, block, depth, seed):
    draw = data.draw
    rows, columns = draw(st.sampled_from([(1,), (1, 1), (2, 3), (9,)])), draw(st.sampled_from([1, 7, 70]))
    inputs, options = packed_product(rows, depth, columns, bits, block, dtype, seed)
    blocks = inputs[1].shape[1]
    zeros = [
        None,
        random_bytes(seed + 2, columns, -(-blocks * bits // 8)),
        rand(seed, columns, blocks, dtype=dtype) + 2,
    ]
    zeros = zeros[draw(st.integers(0, 2 if bits == 4 else 1))]
    groups = np.random.default_rng(seed).integers(0, blocks, depth, np.int32)
    groups = maybe(draw, groups) if bits == 4 and depth % block == 0 else None
    agree("MatMulNBits", *inputs, zeros, groups, maybe(draw, rand(seed, columns, dtype=dtype)), **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("rows", "depth", "block", "stored"),
    [((), 512, 32, "proto"), ((2, 5), 500, 16, "file"), ((3,), 640, 256, "mapped")],
)
def test_large_weights_are_packed_once_for_the_reference(monkeypatch, tmp_path, dtype, rows, depth, block, stored):
    opened = Mock(wraps=packed_products.cpu_session)
    monkeypatch.setattr(packed_products, "cpu_session", opened)
    (x, weights, scales), options = packed_product(rows, depth, 601, block=block, dtype=dtype)
    extras = [random_bytes(1, 601, -(-weights.shape[1] // 2)), None, rand(2, 601, dtype=dtype)] * bool(rows)
    model, feeds = node_model("MatMulNBits", x, weights, scales, *extras, constants=["x1"], accuracy_level=4, **options)
    monkeypatch.setattr(external_data, "SMALLEST_MAPPED", 0)
    onnx.save(copy.deepcopy(model), path := tmp_path / "model.onnx", save_as_external_data=stored == "mapped")
    session = gpuonnx.Session(model if stored == "proto" else path, "cpu")
    for each in (feeds, feeds | {"x0": -x, "x2": scales * 2}):
        assert_close(session.run(None, each)[0], by_reference(model, each)[0])
    assert opened.call_count == 1


def test_fed_weights_that_change_in_place_are_not_taken_from_an_earlier_run():
    inputs, options = packed_product([1], 512, 601)
    model, feeds = node_model("MatMulNBits", *inputs, **options)
    session, feeds["x1"] = gpuonnx.Session(model, "cpu"), np.broadcast_to(inputs[1], inputs[1].shape)
    session.run(None, feeds)
    inputs[1] //= 2
    assert_close(session.run(None, feeds)[0], by_reference(model, feeds)[0])


@pytest.mark.parametrize("is_parallel", [False, True], ids=["software", "hardware"])
@pytest.mark.parametrize(("rows", "depth"), [(1, 2080), (3, 96), (17, 64), (2, 37)])
def test_each_schedule_is_free_of_races(monkeypatch, is_parallel, rows, depth):
    monkeypatch.setattr(gemm_tiling, "is_parallel", lambda ctx: is_parallel)
    inputs, options = packed_product([rows], depth, 21)
    agree("MatMulNBits", *inputs, sanitize=True, **options)


def test_padding_takes_no_part_even_with_an_infinite_scale():
    inputs = np.ones((1, 21), np.float32), np.full((1, 1, 16), 0x99, np.uint8), np.float32([np.inf])
    with np.errstate(invalid="ignore"):
        assert by_reference(*node_model("MatMulNBits", *inputs, K=21, N=1, block_size=32))[0] == np.inf


def test_a_sum_longer_than_one_loop_may_run():
    inputs, options = packed_product([1], 16 * 70_000, 2, block=16)
    agree("MatMulNBits", *inputs, **options)


def test_no_dequantized_copy_is_made():
    inputs, options = packed_product([1], 512, 512)
    model, feeds = node_model("MatMulNBits", *inputs, **options)
    assert gpuonnx.Session(model).profile(feeds).nodes.scratch_bytes.sum() < inputs[1].nbytes


def test_an_omitted_projection_gives_its_bias():
    (x, weights, scales), options = packed_product([2], 32, 3)
    (y,) = agree("MatMulNBits", x, weights[:0], scales[:0], None, None, rand(0, 3), **options)
    np.testing.assert_array_equal(y, [rand(0, 3)] * 2)


@few
@given(st.data(), FLOATS, BITS, st.sampled_from([(5, 48), (5, 2, 32)]), st.sampled_from([np.int32, np.int64]))
def test_gather_from_bytes(data, dtype, bits, shape, index_type):
    blocks = shape[-1] // 16
    table, scales = random_bytes(0, *shape[:-1], shape[-1] * bits // 8), rand(1, *shape[:-1], blocks, dtype=dtype)
    zeros = maybe(data.draw, random_bytes(2, *shape[:-1], -(-blocks * bits // 8)))
    indices = np.array([[4, -5, 2], [0, 5, -6]], index_type)
    agree("GatherBlockQuantized", table, indices, scales, zeros, bits=bits, block_size=16, quantize_axis=-1)


@few
@given(st.data(), FLOATS, st.sampled_from([ml_dtypes.int4, ml_dtypes.uint4]), st.integers(0, 1), st.integers(0, 1))
def test_gather_from_four_bit_types(data, dtype, kind, gather_axis, quantize_axis):
    blocks = (2, 35) if quantize_axis == 0 else (20, 3)
    weights = {"x0": random_bytes(0, 20, 35).astype(kind)}
    if data.draw(st.booleans()):
        weights["x3"] = random_bytes(2, *blocks).astype(kind)
    inputs = weights["x0"], np.int64([19, -1, 3]), rand(1, *blocks, dtype=dtype), weights.get("x3")
    options = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    agree("GatherBlockQuantized", *inputs, constants=weights, sanitize=True, **options)


@st.composite
def routing(draw):
    activation = draw(st.sampled_from(["relu", "gelu", "silu", "identity", "swiglu", "swiglu"]))
    options = {"k": draw(st.integers(1, 3)), "normalize_routing_weights": draw(st.integers(0, 1))}
    if activation == "swiglu":
        options |= {"swiglu_fusion": 1, "swiglu_limit": maybe(draw, 0.8)}
        options |= {"activation_alpha": maybe(draw, 1.702), "activation_beta": maybe(draw, 1.0)}
    return options | {"activation_type": activation}


@pytest.mark.slow
@given(st.data(), FLOATS, routing(), st.sampled_from([(1,), (2, 3)]), seeds)
def test_mixture_of_experts(data, dtype, options, rows, seed):
    inner = 6 * (2 if "swiglu_fusion" in options else 1)
    x, router = rand(seed, *rows, 10, dtype=dtype), rand(seed + 1, int(np.prod(rows)), 4, dtype=dtype)
    up = rand(seed + 2, 4, inner, 10, scale=0.3, dtype=dtype), maybe(data.draw, rand(seed, 4, inner, dtype=dtype))
    down = rand(seed + 3, 4, 10, 6, dtype=dtype), maybe(data.draw, rand(seed, 4, 10, dtype=dtype))
    agree("MoE", x, router, *up, *down, **options)


@pytest.mark.parametrize("hidden", [64, 40])
def test_experts_on_the_schedules_of_hardware(monkeypatch, hidden):
    monkeypatch.setattr(gemm_tiling, "is_parallel", lambda ctx: True)
    up = random_bytes(0, 3, 32, hidden // 2), rand(1, 3, 32, scale=0.1), None
    down = random_bytes(2, 3, hidden, 16), rand(3, 3, hidden, scale=0.1)
    agree("QMoE", rand(4, 5, hidden), rand(5, 5, 3), *up, *down, k=2, sanitize=True)


def test_the_layouts_of_a_gate_are_alike():
    """onnxruntime's CPU kernel takes only the interleaved one."""
    x, router, gate, linear, down = (
        rand(0, 3, 10),
        rand(1, 3, 4),
        rand(2, 4, 6, 10),
        rand(3, 4, 6, 10),
        rand(4, 4, 10, 6),
    )
    mixed = np.stack([gate, linear], 2).reshape(4, 12, 10)
    (want,) = agree("MoE", x, router, mixed, None, down, k=2, activation_type="swiglu", swiglu_fusion=1, sanitize=True)
    for activation, fusion, layers in [
        ("swiglu", 2, [np.concatenate([gate, linear], 1), None, down]),
        ("swiglu", 0, [gate, None, down, None, linear]),
        ("silu", 0, [gate, None, down, None, linear]),
    ]:
        options = {"k": 2, "activation_type": activation, "swiglu_fusion": fusion, "on_onnxruntime": False}
        np.testing.assert_allclose(agree("MoE", x, router, *layers, **options)[0], want, atol=1e-5)


@pytest.mark.slow
@given(st.data(), FLOATS, routing(), BITS, st.sampled_from([None, 16, 32]), st.sampled_from([1, 5]), seeds)
def test_quantized_mixture_of_experts(data, dtype, options, bits, block, tokens, seed):
    draw, has_zeros = data.draw, data.draw(st.booleans())

    def layer(depth, columns):
        blocks = (depth // block,) if block else ()
        scales = np.abs(rand(seed, 4, columns, *blocks, scale=2.0**-bits, dtype=dtype))
        zeros = (columns, -(-blocks[0] * bits // 8)) if block else (columns * bits // 8,)
        bias = maybe(draw, rand(seed, 4, columns, dtype=dtype))
        return [random_bytes(seed, 4, columns, depth * bits // 8), scales, bias], random_bytes(seed + 1, 4, *zeros)

    (up, up_zeros), (down, down_zeros) = layer(64, 192 if "swiglu_fusion" in options else 96), layer(96, 64)
    zeros = [up_zeros, down_zeros] if has_zeros else [None, None]
    mixing = maybe(draw, np.abs(rand(seed + 2, tokens, 4, dtype=dtype)) + dtype(0.1))
    inputs = rand(seed, tokens, 64, dtype=dtype), rand(seed + 1, tokens, 4, dtype=dtype), *up, *down, *[None] * 3
    options |= {"expert_weight_bits": bits, "block_size": block}
    is_exact = not (bits == 8 and block)  # otherwise onnxruntime rounds the activations to 8 bits
    agree("QMoE", *inputs, *zeros, None, mixing, on_onnxruntime=is_exact, **options)
