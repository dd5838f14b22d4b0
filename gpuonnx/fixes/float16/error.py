"""The default measure of a conversion: the error of the outputs' worst row.

The worst element is too noisy: rounding alone puts one in a million far out. The whole tensor is too coarse: one lost
token in a long sequence hardly shows in it.
"""

import math
from collections.abc import Mapping

import numpy as np

from gpuonnx.analysis.numerics.metrics import mask_values, widened
from gpuonnx.analysis.numerics.output_error import error_of
from gpuonnx.graph.values import Array, Value, is_float, same

DEFAULT_TOLERANCE = 0.04  # about midway between healthy and broken conversions, on a log scale
_MIN_ROW = 32  # elements; shorter rows are joined along the axes before them


def outputs_error(outputs: Mapping[str, Value], expected: Mapping[str, Value]) -> float:
    return max(row_error(outputs[name], want) for name, want in expected.items())


def row_error(got: Value, want: Value) -> float:
    """The norm of a row's difference, over that row's norm or the typical row's, whichever is larger."""
    if same(got, want):
        return 0.0
    if isinstance(got, list) and isinstance(want, list) and len(got) == len(want):
        return max(map(row_error, got, want))
    # An index or a label that is off by one is simply wrong. A pixel is not.
    if isinstance(want, np.ndarray) and not is_float(want) and want.dtype not in (np.uint8, np.int8):
        return math.inf
    whole = error_of(got, want)
    if not isinstance(want, np.ndarray) or math.isinf(whole):
        return whole
    have, right = widened(got), widened(want)
    # A mask is right if it is still hugely negative, since float16 clamps it. Other extremes were compared above.
    is_left_out = ~np.isfinite(right) | (
        mask_values(right) & (have * np.sign(right) >= np.minimum(abs(right) / 2, 6e4))
    )
    have, right = np.where(is_left_out, 0, have), np.where(is_left_out, 0, right)
    gaps, sizes = _squared_norms(have - right), _squared_norms(right)
    return math.sqrt((gaps / np.maximum(sizes, sizes.mean())).max()) if sizes.any() else math.inf if gaps.any() else 0.0


def _squared_norms(values: Array) -> Array:
    lengths = (math.prod(values.shape[axis:]) for axis in reversed(range(values.ndim)))
    length = next((length for length in lengths if length >= _MIN_ROW), values.size)
    return np.asarray(np.square(values).reshape(-1, length).sum(1))
