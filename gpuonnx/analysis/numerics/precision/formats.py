"""The ways in which a provider may compute a node in less precision than the node's type, and how each rounds."""

from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from functools import partial

import ml_dtypes
import numpy as np

from gpuonnx.analysis.numerics.chunks import chunks
from gpuonnx.graph.values import FLOATS, Array, Value, dtype_name, limits


class Lowering(StrEnum):
    """These names are saved in files."""

    TF32 = "tf32"  # a product's factors keep 10 bits
    BFLOAT16_FACTORS = "bfloat16 factors"  # or 7
    FLOAT16 = "float16"  # a float32 node is computed and stored in this type
    BFLOAT16 = "bfloat16"
    HALF_ACCUMULATOR = "half-precision accumulator"
    INT8 = "int8"  # activations, scaled block by block to their largest value
    OTHER_INT8 = "int8 of another kind"

    @property
    def number_format(self) -> str:
        """The number format, for `computed_in`. Empty for an accumulator, which has the node's own."""
        return "" if self is Lowering.HALF_ACCUMULATOR else self.value.split()[0]


STORED_IN = {Lowering.FLOAT16: np.dtype(np.float16), Lowering.BFLOAT16: np.dtype(ml_dtypes.bfloat16)}
FACTOR_BITS = {Lowering.TF32: 10, Lowering.BFLOAT16_FACTORS: 7}

INT8_MAX = 127
_SINGLE_BITS = 23


def number_format(lowerings: Sequence[Lowering], values: Sequence[Value]) -> str:
    """What a node was judged in, given its outputs and then its inputs."""
    dtypes = [value.dtype for value in values if isinstance(value, np.ndarray)]
    own = [dtype_name(dtype) for dtype in sorted(dtypes, key=lambda dtype: dtype not in FLOATS)]
    return next(filter(None, [*(lowering.number_format for lowering in lowerings), *own]), "")


def factor_roundings(bits: int) -> Iterator[Callable[[Array], Array]]:
    """Ties to even as in cuBLAS, ties away from zero as in most of cuDNN, and bare truncation."""
    return (partial(_shortened, bits, mode) for mode in ("even", "away", "truncate"))


def _shortened(bits: int, mode: str, values: Array) -> Array:
    dropped, short = _SINGLE_BITS - bits, np.array(values, np.float32)
    carry = 0 if mode == "truncate" else (1 << (dropped - 1)) - (mode == "even")
    for chunk in chunks(short.shape):
        part = chunk.of(short)
        raw = part.view(np.uint32)
        moved = np.asarray(raw + np.uint32(carry))
        if mode == "even":
            moved += raw >> np.uint32(dropped) & np.uint32(1)
        moved &= ~np.uint32((1 << dropped) - 1)
        np.copyto(raw, moved, where=np.isfinite(part) & np.isfinite(moved.view(np.float32)))
    return short


def int8_steps(x: Array, block: int) -> Array:
    """For each activation, the spacing of int8 values in its block of the last axis."""
    depth = x.shape[-1]
    peaks = np.maximum.reduceat(np.abs(x.astype(np.float32)), np.arange(0, depth, block), axis=-1)
    return np.asarray(np.repeat(peaks / INT8_MAX, block, axis=-1)[..., :depth])


def as_int8(x: Array, block: int) -> tuple[Array, Array]:
    """The values that int8 holds, in float32; and the step by which each near tie may have gone the other way."""
    steps = int8_steps(x, block)
    ratios = np.where(steps > 0, x.astype(np.float32) / steps, 0)
    whole = np.rint(ratios)
    is_near_tie = 0.5 - np.abs(ratios - whole) <= (2 * limits(x.dtype)[0] + 2.0**-21) * np.abs(ratios)
    return whole * steps, np.where(is_near_tie, steps, 0)
