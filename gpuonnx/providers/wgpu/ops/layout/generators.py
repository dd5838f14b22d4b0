"""Operators whose elements depend on their own positions."""

import math

import numpy as np

from gpuonnx.graph.values import Array, dtype_of
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, elementwise, kernel, require


def _scalar(ctx: Context, name: str, tensor: Tensor) -> int | float:
    require(tensor.size == 1, f"{name} has {tensor.size} elements, but must have one")
    value: int | float = ctx.read(tensor).item()
    require(math.isfinite(value), f"{name} is {value}, but must be finite")
    return value


@kernel("", "ConstantOfShape")
def constant_of_shape(ctx: Context, shape: Tensor, *, value: Array | None = None) -> Tensor:
    sizes = prim.integers(ctx, shape) or []
    value = np.zeros(1, np.float32) if value is None else value
    require(min(sizes, default=0) >= 0, f"the shape is {sizes}, but its sizes must be at least 0")
    require(value.size == 1, f"value has {value.size} elements, but must have one")
    return prim.filled(ctx, tuple(sizes), value)


@kernel("", "Range")
def range_(ctx: Context, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, end, step = _scalar(ctx, "start", start), _scalar(ctx, "limit", limit), _scalar(ctx, "delta", delta)
    require(step != 0, "delta is 0, but must be positive or negative")
    length = -((first - end) // step) if isinstance(step, int) else math.ceil((end - first) / step)
    sources = {"start": Strided(start, [0]), "delta": Strided(delta, [0])}
    formula = "add_$T(start, mul_$T($T_from_i32(i), delta))"
    return prim.evaluate(ctx, formula, start.dtype, [max(int(length), 0)], sources)


def _band(ctx: Context, x: Tensor, relation: str, k: int) -> Tensor:
    """Zero each element whose column less its row is not in this relation to `k`."""
    rows, columns = x.shape[-2:]
    formula = f"select($T(), x, i % params.columns - i / params.columns % params.rows {relation} params.k)"
    params = {"rows": rows, "columns": columns, "k": min(max(k, -rows), columns)}
    bits = prim.as_bits(ctx, x)
    return ctx.view(elementwise(ctx, formula, bits.dtype, params, x=bits), x.shape, x.dtype)


@kernel("", "Trilu")
def trilu(ctx: Context, x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    prim.require_rank("the input", x, 2)
    return _band(ctx, x, ">=" if upper else "<=", 0 if k is None else int(_scalar(ctx, "k", k)))


@kernel("", "EyeLike")
def eye_like(ctx: Context, x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    require(x.ndim == 2, f"the input has rank {x.ndim}, but must have rank 2")
    return _band(ctx, prim.filled(ctx, x.shape, np.ones(1, dtype_of(dtype) if dtype else x.dtype)), "==", k)


@kernel("", "OneHot")
def one_hot(ctx: Context, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    axis = prim.checked_axis(axis, indices.ndim + 1)
    classes = int(_scalar(ctx, "depth", depth))
    require(classes >= 0, f"depth is {classes}, but must be at least 0")
    require(values.size == 2, f"values has {values.size} elements, but must have two: off and on")
    y = ctx.empty((*indices.shape[:axis], classes, *indices.shape[axis:]), values.dtype)
    reads = {"indices": indices, "values": prim.as_bits(ctx, values)}
    params = {"depth": classes, "inner": prim.around(y.shape, axis)[2], "wraps": ctx.opset >= 11}
    index_type = prim.wgsl_type(indices.dtype)
    prim.launch(ctx, "one_hot.wgsl", y.size, reads, {"y": prim.as_bits(ctx, y)}, params, I=index_type)
    return y
