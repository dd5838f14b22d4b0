"""Input validation that many operators share. Each error says what is wrong and what is expected."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.attributes.shapes import require, require_one_float_type
from gpuonnx.graph.values import Array
from gpuonnx.providers.wgpu.context import Context, check_values
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.dtypes import element
from gpuonnx.text import shape_text


def integers(ctx: Context, values: Tensor | Sequence[int] | None) -> list[int] | None:
    """Read a list that older opsets give as an attribute and newer ones as an input."""
    if isinstance(values, Tensor):
        return [int(value) for value in ctx.read(values).reshape(-1)]
    return None if values is None else list(values)


def checked_axis(axis: int, rank: int, name: str = "axis") -> int:
    require(rank > 0, f"{name} is {axis}, but a scalar has no axes")
    require(-rank <= axis < rank, f"{name} is {axis}, but must be in [{-rank}, {rank - 1}] for rank {rank}")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    checked = [checked_axis(axis, rank, f"axes[{at}]") for at, axis in enumerate(axes)]
    require(len(set(checked)) == len(checked), f"axes is {list(axes)}, but must not name an axis twice")
    return checked


def broadcast_shape(*shapes: Sequence[int], what: str = "the shapes") -> tuple[int, ...]:
    result = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        sizes = list(dict.fromkeys(shape[-back] for shape in shapes if len(shape) >= back and shape[-back] != 1))
        if len(sizes) > 1:
            raise InvalidNode(
                f"{what} {' and '.join(map(shape_text, shapes))} do not broadcast: axis {-back} has sizes "
                f"{sizes[0]} and {sizes[1]}, which must be equal or 1"
            )
        result.append(sizes[0] if sizes else 1)
    return tuple(result)


def require_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    message = f"{name} has shape {shape_text(tensor.shape)}, but must have {shape_text(shape)}"
    require(tensor.shape == tuple(shape), message)


def require_rank(name: str, tensor: Tensor, least: int) -> None:
    require(tensor.ndim >= least, f"{name} has rank {tensor.ndim}, but must have at least {least}")


def require_floats(first: Tensor, *others: Tensor | None) -> None:
    """For an operator without a schema in ONNX, whose types nothing else checks."""
    require_one_float_type(first, *others)
    element(first.dtype)


def require_indices(ctx: Context, indices: Tensor, size: int, axis: int) -> None:
    """A shader would read zeros past the end, and so hide the fault."""

    def check(values: Array) -> None:
        if values.size and not -size <= int(values.min()) <= int(values.max()) < size:
            wide = values.astype(np.int64)
            where = np.argwhere((wide < -size) | (wide >= size))[0]
            raise InvalidNode(
                f"indices{shape_text(where) if values.ndim else ''} is {values[tuple(where)]}, but must be in "
                f"[{-size}, {size - 1}] for axis {axis}, of size {size}"
            )

    check_values(ctx, indices, check)


def require_broadcasts_to(name: str, tensor: Tensor, x: Tensor) -> None:
    message = f"{name} has shape {shape_text(tensor.shape)}, but must broadcast to X's, {shape_text(x.shape)}"
    require(broadcast_shape(x.shape, tensor.shape, what=f"X and {name},") == x.shape, message)


def as_scalar(ctx: Context, name: str, tensor: Tensor) -> Tensor:
    """Exporters often give a scalar the shape [1]."""
    require(tensor.size == 1, f"{name} has shape {shape_text(tensor.shape)}, but must be a scalar")
    return ctx.view(tensor, ())


def require_table_fits(ctx: Context, entries: int) -> None:
    """Decline before the host fills its memory with a table that the device could not hold."""
    most = min(ctx.limits["max-buffer-size"], 2**31 - 4)
    if 4 * entries > most:
        raise Unsupported(f"a table of positions takes {4 * entries:,} bytes, but a buffer may have only {most:,}")


def require_within(ctx: Context, name: str, tensor: Tensor, least: Any, most: Any) -> None:
    """The limits are numbers, or lists with one for each place on the last axis."""

    def check(given: Array) -> None:
        values, lows, highs = np.broadcast_arrays(given, np.int64(least), np.int64(most))
        if (outside := (values < lows) | (values > highs)).any():
            at = tuple(np.argwhere(outside)[0])
            raise InvalidNode(f"{name}{shape_text(at)} is {values[at]}, but must be in [{lows[at]}, {highs[at]}]")

    check_values(ctx, tensor, check)


def decline_integers(x: Tensor) -> None:
    if x.dtype.kind in "iu":
        raise Unsupported(f"truncating a real function's value to {x.dtype.name} needs float64")
