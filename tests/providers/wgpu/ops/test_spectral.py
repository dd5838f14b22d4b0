"""DFT and STFT."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.graphs import agrees, rand, refusal
from tests.support.strategies import FLOATS, shapes, tensors

LENGTHS = st.integers(1, 40) | st.sampled_from([127, 131, 400])


@given(st.data(), st.sampled_from(FLOATS), st.booleans(), st.booleans(), st.sampled_from([17, 20]), st.booleans())
def test_dft(data, dtype, inverse, onesided, opset, special):
    shape = list(data.draw(shapes(1, 3, max_side=3)))
    axis = data.draw(st.integers(0, len(shape) - 1))
    shape[axis] = data.draw(LENGTHS) + 1
    parts = 1 + inverse if onesided else data.draw(st.integers(1, 2))
    x = data.draw(tensors([*shape, parts], dtype, special))
    length = data.draw(st.none() | LENGTHS.map(np.int64))
    axis -= data.draw(st.sampled_from([0, x.ndim]))
    options = {"inverse": int(inverse), "onesided": int(onesided), "opset": opset}
    if opset == 17:
        agrees("DFT", x, length, axis=axis, **options)
    else:
        agrees("DFT", x, length, np.int64(axis), **options)


@given(st.data(), st.sampled_from(FLOATS), st.booleans(), LENGTHS, st.integers(1, 20), st.integers(0, 30))
def test_stft(data, dtype, onesided, length, step, spare):
    signal = data.draw(tensors((data.draw(st.integers(0, 2)), length + spare, 2 - onesided), dtype))
    window = data.draw(st.none() | tensors([length], dtype))
    frame_length = data.draw(st.sampled_from([None, np.int64(length)]))
    agrees("STFT", signal, np.int64(step), window, frame_length, onesided=int(onesided))


@pytest.mark.parametrize("length", [2**17, 70_001, 3 * 5 * 7 * 11 * 127])
def test_a_long_transform_meets_the_definition(length):
    x = rand(0, length, 2)
    bins = np.array([0, 1, 4321, length - 1])
    roots = np.exp(-2j * np.pi * (bins[:, None] * np.arange(length) % length) / length)
    y = agrees("DFT", x)[bins]
    np.testing.assert_allclose(y @ [1, 1j], roots @ (x @ [1, 1j]), rtol=0, atol=2e-6 * np.sqrt(length))


def test_a_nan_affects_only_its_own_frames():
    signal = rand(0, 1, 12, 1)
    signal[0, 5] = np.nan
    y = agrees("STFT", signal, np.int64(4), None, np.int64(4))
    assert np.isnan(y).mean(axis=(0, 2, 3)).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("DFT", [rand(0, 4, 3)], "must have 1 (real) or 2 (complex)"),
        ("DFT", [rand(0, 4, 1), np.int64(0)], "must be at least 1"),
        ("DFT", [rand(0, 4, 1), None, np.int64(-1)], "must not be the last"),
        ("STFT", [rand(0, 1, 4, 1), np.int64(0)], "frame_step is 0"),
        ("STFT", [rand(0, 1, 4, 2), np.int64(1), rand(1, 3), np.int64(2)], "window must have a frame's 2 samples"),
        ("STFT", [rand(0, 1, 4, 1), np.int64(1), rand(1, 5)], "a frame has 5 samples"),
    ],
)
def test_invalid_nodes_are_explained(kind, inputs, message):
    assert message in refusal(kind, *inputs)
