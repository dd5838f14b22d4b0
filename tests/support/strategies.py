"""Hypothesis strategies that kernel tests share."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

FLOATS = [np.float32, np.float16]
INTEGERS = [np.int64, np.int32, np.int8, np.uint8]


def shapes(min_dims=0, max_dims=4, min_side=0, max_side=5):
    return arrays.array_shapes(min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side)


@st.composite
def tensors(draw, shape, dtype=np.float32, special=False):
    """Values from a drawn seed, since hypothesis's own arrays are mostly one repeated value.

    `special` mixes in NaN, infinities and zeros, or an integer type's whole range.
    """
    shape = draw(shape) if isinstance(shape, st.SearchStrategy) else tuple(shape)
    random = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        low, high = (info.min, info.max) if special else (max(info.min, -9), 9)
        values = random.integers(low, high, shape, dtype, endpoint=True)
        odd = np.array([info.min, info.max, 0, 1], dtype)
    else:
        values = np.asarray(random.standard_normal(shape) * 2).astype(dtype)
        odd = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1], dtype)
    return np.where(random.random(shape) < (0.25 if special else 0), random.choice(odd, shape), values)
