"""One formula over strided operands: the shader behind arithmetic, casts and most data movement."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import DTypeLike

from gpuonnx.graph.values import Array
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.checks import broadcast_shape
from gpuonnx.providers.wgpu.primitives.dtypes import bits_dtype, wgsl_type
from gpuonnx.providers.wgpu.primitives.launcher import launch

_Params = Mapping[str, Any]


@dataclass(frozen=True)
class Strided:
    """The element of `tensor` for each coordinate `c` of an iteration: offset + sum(c * strides)."""

    tensor: Tensor
    strides: Sequence[int]
    offset: int = 0


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def broadcast_strides(shape: Sequence[int], target: Sequence[int]) -> list[int]:
    strides = [0 if size == 1 else stride for size, stride in zip(shape, dense_strides(shape), strict=True)]
    return [0] * (len(target) - len(shape)) + strides


def around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The element counts before, along and after an axis."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def as_bits(ctx: Context, tensor: Tensor) -> Tensor:
    return ctx.view(tensor, tensor.shape, bits_dtype(tensor.dtype))


def elementwise(
    ctx: Context, formula: str, dtype: DTypeLike, params: _Params | None = None, **operands: Tensor
) -> Tensor:
    """A WGSL expression of the broadcast operands, by name. `$T` stands for the first one's WGSL type."""
    shape = broadcast_shape(*(tensor.shape for tensor in operands.values()))
    sources = {name: Strided(tensor, broadcast_strides(tensor.shape, shape)) for name, tensor in operands.items()}
    return evaluate(ctx, formula, dtype, shape, sources, params)


def convert(ctx: Context, x: Tensor, dtype: DTypeLike) -> Tensor:
    return x if x.dtype == dtype else elementwise(ctx, f"{wgsl_type(dtype)}_from_$T(x)", dtype, x=x)


def rearrange(ctx: Context, source: Strided, shape: Sequence[int]) -> Tensor:
    """A dense copy of the strided elements."""
    result = ctx.empty(shape, source.tensor.dtype)
    move(ctx, source, Strided(result, dense_strides(shape)), shape)
    return result


def filled(ctx: Context, shape: tuple[int, ...], value: Array) -> Tensor:
    return rearrange(ctx, Strided(ctx.tensor(value), [0] * len(shape)), shape)


def permute(ctx: Context, x: Tensor, order: Sequence[int]) -> Tensor:
    strides = dense_strides(x.shape)
    return rearrange(ctx, Strided(x, [strides[axis] for axis in order]), [x.shape[axis] for axis in order])


def move(ctx: Context, source: Strided, target: Strided, shape: Sequence[int]) -> None:
    """Copy bit for bit."""
    source, target = (replace(end, tensor=as_bits(ctx, end.tensor)) for end in (source, target))
    _store(ctx, "x", shape, {"x": source}, target, {})


def evaluate(
    ctx: Context,
    formula: str,
    dtype: DTypeLike,
    shape: Sequence[int],
    sources: Mapping[str, Strided],
    params: _Params | None = None,
) -> Tensor:
    """The formula's value at each coordinate of `shape`. It may also read the flat index `i`."""
    result = ctx.empty(shape, dtype)
    _store(ctx, formula, shape, sources, Strided(result, dense_strides(shape)), params or {})
    return result


def _store(
    ctx: Context, formula: str, shape: Sequence[int], sources: Mapping[str, Strided], target: Strided, params: _Params
) -> None:
    operands = {**sources, "result": target}
    sizes, *strides = merged_axes(shape, [operand.strides for operand in operands.values()])
    layout: dict[str, Any] = {"size": sizes}
    for (name, operand), steps in zip(operands.items(), strides, strict=True):
        layout |= {f"{name}_offset": operand.offset, f"{name}_stride": steps}
    launch(
        ctx,
        "strided.wgsl",
        math.prod(shape),
        {name: source.tensor for name, source in sources.items()},
        {"result": target.tensor},
        {**layout, **params},
        formula=formula.replace("$T", wgsl_type(next(iter(operands.values())).tensor.dtype)),
        sources=tuple(sources),
        rank=len(sizes),
    )


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[list[int]]:
    """Join axes that every operand walks as one: fewer divisions, and fewer distinct shaders."""
    axes: list[list[int]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if axes and all(outer == step * size for outer, step in zip(axes[-1][1:], steps, strict=True)):
            axes[-1] = [axes[-1][0] * size, *steps]
        elif size != 1:
            axes.append([size, *steps])
    return [list(column) for column in zip(*(axes or [[1] + [0] * len(strides)]), strict=True)]
