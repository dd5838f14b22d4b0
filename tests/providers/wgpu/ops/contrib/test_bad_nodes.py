"""Nodes that are invalid, and nodes that use what no kernel covers."""

import numpy as np
import pytest

import gpuonnx
from tests.providers.wgpu.ops.contrib.witnesses import by_reference, node_model
from tests.support.graphs import blamed, rand
from tests.support.language_models import random_bytes, rotary_tables

X, CACHE, ONE_HEAD = rand(0, 1, 1, 48), rand(1, 1, 1, 2, 16), {"num_heads": 1, "kv_num_heads": 1, "outputs": "y k v"}
STEP = [X, None, None, CACHE, CACHE]
PACKED = {"K": 48, "N": 2, "block_size": 16}


@pytest.mark.parametrize(
    ("kind", "inputs", "options", "words"),
    [
        ("GroupQueryAttention", [*STEP, np.int32([7]), np.int32(3)], ONE_HEAD, "seqlens_k[0] is 7, but must be from 0"),
        ("GroupQueryAttention", [*STEP, np.int32([7]), np.int32(8)], ONE_HEAD, "needs 7 tokens in past_key"),
        ("GroupQueryAttention", [*STEP, np.int64([2]), np.int32(3)], ONE_HEAD, "seqlens_k is int64, but must be int32"),
        ("BiasGelu", [X, rand(0, 48, dtype=np.float16)], {}, "float32 and float16, which must have one type"),
        ("Gelu", [np.int32([1])], {}, "an input is int32"),
        ("MultiHeadAttention", [X, X, X], {"num_heads": 5}, "num_heads is 5, but must divide"),
        ("RotaryEmbedding", [X, np.int64([[4]]), *rotary_tables(4, 16, np.float32)], {}, "must be in [0, 3]"),
        (
            "MatMulNBits",
            [X, random_bytes(0, 2, 3, 8), rand(0, 2, 2)],
            PACKED,
            "scales has shape [2, 2], but must hold 6",
        ),
        ("SkipLayerNormalization", [X, X, rand(0, 47)], {}, "gamma has shape [47], but must have [48]"),
        ("MoE", [X, rand(0, 1, 2), rand(1, 2, 4, 48), None, rand(2, 2, 48, 5)], {}, "fc2_experts_weights has shape"),
    ],
)
def test_an_invalid_node_is_explained(each_reference, kind, inputs, options, words):
    model, feeds = node_model(kind, *inputs, **options)
    diff = gpuonnx.Session(model).diff(feeds)
    assert blamed(diff) == [(f"{kind}_y", "error")]
    assert words in diff.culprits[0].message and diff.culprits[0].cause == "invalid_model"


@pytest.mark.parametrize(
    ("kind", "inputs", "options"),
    [
        ("MatMulNBits", [X[:, :0], random_bytes(0, 2, 3, 8), rand(0, 2, 3)], PACKED),
        ("SkipLayerNormalization", [X[:0], X[:0], X[0, 0]], {}),
        ("MoE", [X[:, :0], rand(0, 0, 2), rand(1, 2, 4, 48), None, rand(2, 2, 48, 4)], {}),
        (
            "QMoE",
            [
                X[0, :0],
                rand(0, 0, 2),
                random_bytes(1, 2, 4, 24),
                rand(1, 2, 4),
                None,
                random_bytes(2, 2, 48, 2),
                rand(2, 2, 48),
            ],
            {},
        ),
        ("MultiHeadAttention", [X[:, :0], X, X], {"num_heads": 2}),
        ("GroupQueryAttention", [X[:0], None, None, CACHE[:0], CACHE[:0], np.int32([]), np.int32(3)], ONE_HEAD),
    ],
)
def test_no_tokens_give_an_empty_result(kind, inputs, options):
    model, feeds = node_model(kind, *inputs, **options)
    (y,) = gpuonnx.Session(model).run(["y"], feeds)
    assert y.shape == by_reference(model, feeds)[0].shape and not y.size


def test_a_feature_without_a_kernel_runs_on_the_cpu_and_says_why():
    options = ONE_HEAD | {"sliding_window_cache": 1, "local_window_size": 2}
    model, feeds = node_model("GroupQueryAttention", *STEP, np.int32([7]), np.int32(8), **options)
    (row,) = gpuonnx.Session(model).diff(feeds).table.itertuples()
    assert (row.placement, row.verdict) == ("cpu", "unchecked") and "sliding_window_cache is 1" in row.reason
