"""The fast ways to widen and compare half-precision tensors."""

import ml_dtypes
import numpy as np
import pytest

from gpuonnx.graph.values import as_float32, same

EVERY_FLOAT16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


@pytest.mark.parametrize(
    "values",
    [
        np.tile(EVERY_FLOAT16, 3)[5:],
        EVERY_FLOAT16.reshape(256, 256).T,
        np.broadcast_to(EVERY_FLOAT16[::7], (3, 9363)),
        EVERY_FLOAT16[:0],
        np.asarray(EVERY_FLOAT16[9]),
    ],
    ids=["several lookups", "transposed", "broadcast", "empty", "scalar"],
)
def test_widening_gives_the_bits_of_numpys_cast(values):
    np.testing.assert_array_equal(
        as_float32(values).view(np.uint32), values.astype(np.float32).view(np.uint32), strict=True
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(
    ("a", "b", "is_same"),
    [
        ([0.0, np.nan, 1], [-0.0, -np.nan, 1], True),
        ([0.0, 1], [-0.0, 2], False),
        ([np.nan, 1], [-np.nan, 2], False),
        ([np.nan, 1], [3, 1], False),
        ([np.inf, 1], [-np.inf, 1], False),
    ],
)
def test_values_are_compared_and_not_their_bits(dtype, a, b, is_same):
    assert same(np.array(a, dtype), np.array(b, dtype)) == is_same
