"""Strategies that the tests of movement, indexing, windows and sampling share."""

import numpy as np
from hypothesis import strategies as st

from tests.support.strategies import FLOATS, INTEGERS, tensors

DTYPES = st.sampled_from([*FLOATS, *INTEGERS, np.bool_])


def anything(shape):
    return DTYPES.flatmap(lambda dtype: tensors(shape, dtype, special=True))


def axes_of(x):
    return st.integers(-x.ndim, x.ndim - 1)


def numbers(least, most, length):
    return st.lists(st.integers(least, most), min_size=length, max_size=length)
