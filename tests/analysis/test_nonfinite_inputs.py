"""A shader may make anything of a NaN. Its node is to blame only if a healthy run would have met that NaN too."""

import numpy as np
import pytest

import gpuonnx
from tests.support.graphs import blamed, model_of, op, rand

X = rand(0, 3, 4)
NODES = [op("Mul", "x x", "a"), op("Softmax", "a", "y")]


def setting(index, value):
    def patch(x):
        x[index] = value
        return x

    return patch


def diff_of(x, patch, nodes=NODES, session=gpuonnx.Session):
    return session(model_of(nodes, {"x": x})).diff(x, patch=patch)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_a_node_makes_of_a_culprits_nan_is_not_held_against_it(value):
    diff = diff_of(X, {"a": setting((1, 2), value), "y": setting(1, 0.5)})
    assert blamed(diff) == [("Mul_a", "mismatch")]
    softmax = diff.table.iloc[1]
    assert softmax.verdict == "unchecked"
    assert softmax.reason == "it differs from the CPU only where the fault at 'Mul_a' fed it NaN or Inf"


def test_nor_where_the_healthy_value_saturates_as_the_infinity_does():
    nodes, x = [op("Mul", "x x", "a"), op("Tanh", "a", "y")], np.full(4, 30, np.float32)
    assert blamed(diff_of(x, {"a": setting(1, np.inf), "y": setting(1, np.nan)}, nodes)) == [("Mul_a", "mismatch")]


def test_nor_beside_an_infinity_of_the_healthy_run():
    nodes, x = [op("Neg", "x", "a"), op("Abs", "a", "y")], np.array([np.inf, 1], np.float32)
    assert blamed(diff_of(x, {"a": setting(1, np.nan), "y": setting(1, 0)}, nodes)) == [("Neg_a", "mismatch")]


def test_a_fault_beyond_the_reach_of_the_nan_is():
    diff = diff_of(X, {"a": setting((1, 2), np.nan), "y": setting(np.s_[1:], 0.5)})
    assert blamed(diff) == [("Mul_a", "mismatch"), ("Softmax_y", "mismatch")]


def test_and_so_is_a_nan_of_the_healthy_run():
    x = setting((0, 0), np.nan)(X.copy())
    diff = diff_of(x, {"a": setting((1, 2), np.nan), "y": setting(0, 0.5)})
    assert blamed(diff) == [("Mul_a", "mismatch"), ("Softmax_y", "mismatch")]


def test_an_overflow_excuses_its_victims_too():
    x = setting((1, 2), 300)(X.astype(np.float16))
    diff = diff_of(x, {"y": setting(1, 0.5)})
    assert blamed(diff) == [("Mul_a", "overflow")]
    assert "only where the overflow at 'Mul_a' fed it" in diff.table.reason[1]


def test_the_infinities_of_a_harmless_mask_excuse_nothing():
    x = setting((1, 2), -40000)(X.astype(np.float16))
    diff = diff_of(x, {"y": setting(1, np.nan)}, [op("Add", "x x", "a"), op("Softmax", "a", "y")])
    assert blamed(diff) == [("Softmax_y", "mismatch")]


def test_onnxruntimes_softmax_which_turns_nan_into_zero(webgpu):
    diff = diff_of(X, {"a": setting((1, 2), np.nan)}, session=webgpu)
    assert not diff.trace["y"][1].any()
    assert blamed(diff) == [("Mul_a", "mismatch")]
    assert blamed(diff_of(setting((1, 2), 300)(X.astype(np.float16)), {}, session=webgpu)) == [("Mul_a", "overflow")]
