import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuonnx.analysis.numerics.compare import Mismatch
from gpuonnx.viz.views.mismatch_patterns import hints
from tests.support.graphs import rand

RIGHT = rand(0, 2, 6, 20, 30)


def hints_for(got, expected=RIGHT):
    wrong = got != expected if got.shape == expected.shape else None
    return hints(Mismatch("y", got, expected, wrong))


def spoiled(*regions):
    got = RIGHT.copy()
    for region in regions:
        got[region] = rand(1, *RIGHT.shape)[region]
    return got


def from_flat(first):
    return np.arange(RIGHT.size).reshape(RIGHT.shape) >= first


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        (spoiled(np.s_[..., -2:]), ["Errors lie only in the last 2 columns of 30 (axis 3)."]),
        (spoiled(np.s_[..., -1, :]), ["Errors lie only in the last row of 20 (axis 2)."]),
        (spoiled(np.s_[..., :3]), ["Errors lie only in the first 3 columns of 30 (axis 3)."]),
        (spoiled(np.s_[:, 4]), ["Errors lie only in one channel of 6: index 4 of axis 1."]),
        (
            spoiled(np.s_[..., -4:, :], np.s_[..., -6:]),
            ["Errors lie only in the last 4 rows and the last 6 columns."],
        ),
        (spoiled(from_flat(256)), ["Everything from flat index 256 on is wrong, and everything before it is right."]),
        (spoiled(np.s_[1, 2, 3, 4]), ["Only the element at [1, 2, 3, 4] is wrong."]),
        (RIGHT * np.float32(1.001), ["Every wrong value is the right one times a constant factor, 1.001."]),
        (RIGHT + np.float32(0.5), ["Every wrong value is the right one plus a constant, 0.5."]),
        (RIGHT[..., ::-1], ["These are the right values in another order."]),
        (
            RIGHT.swapaxes(-1, -2).reshape(RIGHT.shape),
            ["These are the right values in another order: the last two axes are transposed."],
        ),
        (RIGHT.swapaxes(-1, -2), ["These are the right values in another order."]),
        (RIGHT.ravel(), ["The values are right, and only the shape is wrong."]),
        (RIGHT[0], []),
        (RIGHT * 0, ["The output is all zeros."]),
        (RIGHT * np.nan, ["Every wrong value is NaN."]),
        (
            np.where(np.arange(30) == 29, np.float32(7), RIGHT),
            ["Errors lie only in the last column of 30 (axis 3).", "Every wrong value is 7.0."],
        ),
        (
            RIGHT * np.linspace(2, 3, 20, dtype=np.float32)[:, None],
            ["Each wrong row (along the last axis) is the right one times a factor of its own, from 2 to 3."],
        ),
    ],
)
def test_a_pattern_gets_its_hint_and_no_other(got, expected):
    assert hints_for(got) == expected


@pytest.mark.parametrize(
    "got",
    [spoiled(np.s_[..., -2:]), spoiled(np.s_[:, 4]), spoiled(from_flat(256)), RIGHT * 2, RIGHT[..., ::-1], RIGHT * 0],
)
def test_one_stray_element_takes_the_hint_away(got):
    got = got.copy()
    got[0, 0, 0, 0] = 123
    assert hints_for(got) == []


@given(st.integers(0, 2**30), st.sampled_from([0.01, 0.5, 1]), st.sampled_from([1e-4, 1]))
def test_noise_has_no_pattern(seed, share, size):
    random = np.random.default_rng(seed)
    noise = random.normal(size=RIGHT.shape) * size * (random.random(RIGHT.shape) < share)
    assert hints_for(RIGHT + noise.astype(np.float32)) == []


def test_a_dropped_tail_is_found_although_zeros_in_it_are_right():
    expected = np.maximum(RIGHT, 0)
    first = 500 + int((expected.ravel()[500:] > 0).argmax())
    place, value = hints_for(np.where(from_flat(500), 0, expected), expected)
    assert place.startswith(f"Everything before flat index {first} is right.")
    assert value == "Every wrong value is 0.0."


def test_integers_that_float64_cannot_tell_apart_are_not_called_a_permutation():
    expected = 2**60 + np.arange(8) * 4096
    assert hints_for(expected[::-1] + 1, expected) == []
    assert hints_for((expected + 1).reshape(2, 4), expected) == []
