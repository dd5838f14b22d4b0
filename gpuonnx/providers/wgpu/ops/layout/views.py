"""Operators that change a tensor's shape and share its buffer."""

import math
from collections.abc import Sequence

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Tensor, kernel, require


@kernel("", "Identity")
def identity(ctx: Context, x: Tensor) -> Tensor:
    return x


@kernel("", "Reshape")
def reshape(ctx: Context, x: Tensor, shape: Tensor | Sequence[int], *, allowzero: int = 0) -> Tensor:
    asked = prim.integers(ctx, shape) or []
    problem = f"shape is {asked}, but"
    require(min(asked, default=0) >= -1 and asked.count(-1) < 2, f"{problem} its only negative size may be one -1")
    require(allowzero or 0 not in asked[x.ndim :], f"{problem} a 0 must copy one of the input's {x.ndim} axes")
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(asked)]
    if -1 in sizes:
        whole, rest = x.size, -math.prod(sizes)
        if rest == whole == 0 and allowzero:  # onnxruntime leaves the zeros out of both
            whole, rest = math.prod(filter(None, x.shape)), -math.prod(filter(None, sizes))
        require(rest and whole % rest == 0, f"{problem} its other sizes must divide the input's {x.size} elements")
        sizes[sizes.index(-1)] = whole // rest
    require(math.prod(sizes) == x.size, f"{problem} must hold the input's {x.size} elements, not {math.prod(sizes)}")
    return ctx.view(x, sizes)


@kernel("", "Flatten")
def flatten(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    require(abs(axis) <= x.ndim, f"axis is {axis}, but must be in [{-x.ndim}, {x.ndim}] for rank {x.ndim}")
    return ctx.view(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@kernel("", "Squeeze")
def squeeze(ctx: Context, x: Tensor, axes: Tensor | Sequence[int] | None = None) -> Tensor:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = ones if axes is None else [prim.checked_axis(axis, x.ndim) for axis in prim.integers(ctx, axes) or []]
    for axis in dropped:
        require(axis in ones, f"axis {axis} has size {x.shape[axis]}, but must have size 1 to be squeezed")
    return ctx.view(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@kernel("", "Unsqueeze")
def unsqueeze(ctx: Context, x: Tensor, axes: Tensor | Sequence[int]) -> Tensor:
    added = prim.integers(ctx, axes) or []
    shape = list(x.shape)
    for axis in sorted(prim.checked_axes(added, x.ndim + len(added))):
        shape.insert(axis, 1)
    return ctx.view(x, shape)
