"""Pad, as a gather along each padded axis."""

from collections.abc import Sequence

import numpy as np

from gpuonnx.graph.values import Array
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.indexing.gather import take
from gpuonnx.providers.wgpu.primitives import Context, Tensor, kernel, require

_MODES = ("constant", "reflect", "edge", "wrap")


@kernel("", "Pad", since=2)
def pad(
    ctx: Context,
    x: Tensor,
    pads: Tensor | Sequence[int],
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
    value: float = 0.0,
) -> Tensor:
    require(mode in _MODES, f"mode is {mode!r}, but must be one of {', '.join(_MODES)}")
    padded = range(x.ndim) if axes is None else prim.checked_axes(prim.integers(ctx, axes) or [], x.ndim)
    amounts = prim.integers(ctx, pads) or []
    require(len(amounts) == 2 * len(padded), f"pads is {amounts}, but must hold {2 * len(padded)} values")
    fill = constant_value or ctx.tensor(value, x.dtype)
    require(fill.size == 1 or mode != "constant", f"constant_value has {fill.size} elements, but must have one")
    for axis, before, after in zip(padded, amounts, amounts[len(padded) :], strict=False):
        size = x.shape[axis]
        require(size + before + after >= 0, f"pads take {-before - after} from axis {axis}, which has only {size}")
        if before or after:
            prim.require_table_fits(ctx, size + before + after)
            x = take(ctx, x, ctx.tensor(_sources(axis, size, before, after, mode), np.int32), axis, fill)
    return x


def _sources(axis: int, size: int, before: int, after: int, mode: str) -> Array:
    """The position that each output reads; `size` stands for the constant. Negative pads crop first."""
    first = max(-before, 0)
    kept = size - first - max(-after, 0)
    at = np.arange(size + before + after) - max(before, 0)
    if mode == "constant" or not at.size:
        return np.where((at >= 0) & (at < kept), at + first, size)
    require(kept > 0, f"mode is {mode!r}, which must have an element to repeat, but axis {axis} keeps none")
    if mode == "reflect":
        return np.asarray(first + kept - 1 - np.abs(at % max(2 * kept - 2, 1) - (kept - 1)))
    return np.asarray(first + (at % kept if mode == "wrap" else at.clip(0, kept - 1)))
