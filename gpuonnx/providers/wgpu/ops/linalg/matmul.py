"""Matrix products."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Tensor, Unsupported, elementwise, kernel, require
from gpuonnx.text import shape_text


def multiply(ctx: Context, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """numpy's matmul, in the working dtype."""
    prim.require_rank("A", a, 1)
    prim.require_rank("B", b, 1)
    a_shape = a.shape if a.ndim > 1 else (1, *a.shape)
    b_shape = b.shape if b.ndim > 1 else (*b.shape, 1)
    rows, depth = a_shape[:-3:-1] if transpose_a else a_shape[-2:]
    b_depth, columns = b_shape[:-3:-1] if transpose_b else b_shape[-2:]
    require(depth == b_depth, f"A's inner dimension is {depth} and B's is {b_depth}, but they must be equal")
    batch = prim.broadcast_shape(a_shape[:-2], b_shape[:-2], what="the batch dimensions")
    shape = [*batch, *([rows] if a.ndim > 1 else []), *([columns] if b.ndim > 1 else [])]
    if math.prod(b_shape[:-2]) == 1 and not transpose_a:  # one B serves all, so A's batches are more rows
        rows, batch, a_shape, b_shape = rows * math.prod(batch), (), (), ()
    batch = batch or (1,)
    params = {
        "batch": batch,
        "a_batch": [stride * rows * depth for stride in prim.broadcast_strides(a_shape[:-2], batch)],
        "b_batch": [stride * depth * columns for stride in prim.broadcast_strides(b_shape[:-2], batch)],
        "a_stride": (1, rows) if transpose_a else (depth, 1),
        "b_stride": (1, depth) if transpose_b else (columns, 1),
    }
    sizes = (math.prod(batch), rows, columns)
    if prim.wgsl_type(a.dtype) in ("int64", "uint64"):
        return ctx.view(_wide_product(ctx, a, b, sizes, depth, params), shape)
    layout = prim.Layout(*sizes, depth, along_depth=(not transpose_a, transpose_b))
    return ctx.view(prim.product(ctx, "matmul.wgsl", layout, {"a": a, "b": b}, params, rank=len(batch)), shape)


def _wide_product(
    ctx: Context, a: Tensor, b: Tensor, shape: tuple[int, int, int], depth: int, params: Mapping[str, Any]
) -> Tensor:
    """64-bit integers are pairs of words, which the blocked product's vectors cannot hold."""
    result = prim.filled(ctx, shape, np.zeros(1, a.dtype))
    for start in range(0, depth, prim.LOOP_BUDGET):
        span = {"rows": shape[1], "columns": shape[2], "start": start, "end": min(depth, start + prim.LOOP_BUDGET)}
        reads, writes, rank = {"a": a, "b": b}, {"result": result}, len(params["batch"])
        prim.launch(ctx, "matmul_wide.wgsl", result.size, reads, writes, {**params, **span}, rank=rank)
    return result


@kernel("", "MatMul")
def matmul(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    return prim.convert(ctx, multiply(ctx, a, b), a.dtype)


@kernel("", "Gemm", since=7)
def gemm(
    ctx: Context, a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    require(b.ndim == 2, f"B has rank {b.ndim}, but must have rank 2")
    if ctx.opset < 29:
        require(a.ndim in (1, 2), f"A has rank {a.ndim}, but must have rank 2 before opset 29")
        a = ctx.view(a, (1, *a.shape)[-2:])  # onnxruntime takes a vector for a row
    y = multiply(ctx, a, b, bool(transA) and a.ndim > 1, bool(transB))
    formula, operands, params = _times("alpha", alpha, "y", y), {"y": y}, {"alpha": float(alpha), "beta": float(beta)}
    if c is not None:
        message = f"C has shape {shape_text(c.shape)}, but must broadcast to {shape_text(y.shape)}"
        require(prim.broadcast_shape(c.shape, y.shape, what="C and the product,") == y.shape, message)
        if beta != 0:
            formula, operands["c"] = f"add_$T({formula}, {_times('beta', beta, 'c', y)})", c
    return prim.convert(ctx, y, a.dtype) if formula == "y" else elementwise(ctx, formula, a.dtype, params, **operands)


def _times(name: str, factor: float, operand: str, like: Tensor) -> str:
    if like.dtype.kind in "iu" and not (float(factor).is_integer() and abs(factor) < 2**31):
        raise Unsupported(f"{name} is {factor:g}, and ONNX does not say how an integer Gemm rounds")
    return operand if factor == 1 else f"mul_$T($T_from_f32(params.{name}), {operand})"


def times_chosen(ctx: Context, x: Tensor, weights: Tensor, choices: Tensor, is_transposed: bool) -> Tensor:
    """Each row of `x` times each matrix that its row of `choices` names, in the working dtype."""
    (tokens, depth), selections, columns = x.shape, choices.shape[1], weights.shape[1 if is_transposed else 2]
    params = {
        "batch": (tokens, selections),
        "a_batch": (depth, 0),
        "a_stride": (depth, 1),
        "b_stride": (1, depth) if is_transposed else (columns, 1),
        "group_size": depth * columns,
    }
    reads = {"a": x, "b": weights, "group": prim.convert(ctx, choices, np.int32)}
    layout = prim.Layout(choices.size, 1, columns, depth, along_depth=(True, is_transposed))
    y = prim.product(ctx, "grouped_matmul.wgsl", layout, reads, params, rank=2)
    return ctx.view(y, (tokens, selections, columns))


@kernel("", "GroupedMatMul", since=29)
def grouped_matmul(
    ctx: Context, x: Tensor, weights: Tensor, group_indices: Tensor, bias: Tensor | None = None, *, transB: int
) -> Tensor:
    ranks = [x.ndim, weights.ndim, group_indices.ndim]
    require(ranks == [2, 3, 2], f"input, weights and group_indices have ranks {ranks}, but must have [2, 3, 2]")
    (tokens, depth), selections = x.shape, group_indices.shape[1]
    groups, columns = weights.shape[0], weights.shape[1 if transB else 2]
    prim.require_shape("weights", weights, (groups, columns, depth) if transB else (groups, depth, columns))
    prim.require_shape("group_indices", group_indices, (tokens, selections))
    prim.require_within(ctx, "group_indices", group_indices, 0, groups - 1)
    y = times_chosen(ctx, x, weights, group_indices, bool(transB))
    if bias is None:
        return prim.convert(ctx, y, x.dtype)
    prim.require_shape("bias", bias, (groups, columns))
    return elementwise(ctx, "y + bias", x.dtype, y=y, bias=ctx.op("Gather", bias, group_indices))
