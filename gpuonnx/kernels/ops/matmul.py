"""Matrix products."""

import math

from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import kernel
from gpuonnx.kernels.toolkit.checks import broadcast_shape, require, require_rank
from gpuonnx.kernels.toolkit.elements import wgsl_type
from gpuonnx.kernels.toolkit.product import product
from gpuonnx.kernels.toolkit.strided import broadcast_strides, convert, elementwise
from gpuonnx.text import shape_text


def multiply(ctx: Context, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """numpy's matmul, in the working dtype."""
    require_rank("A", a, 1)
    require_rank("B", b, 1)
    a_shape = a.shape if a.ndim > 1 else (1, *a.shape)
    b_shape = b.shape if b.ndim > 1 else (*b.shape, 1)
    rows, depth = a_shape[:-3:-1] if transpose_a else a_shape[-2:]
    b_depth, columns = b_shape[:-3:-1] if transpose_b else b_shape[-2:]
    require(depth == b_depth, f"A's inner dimension is {depth} and B's is {b_depth}, but they must be equal")
    batch = broadcast_shape(a_shape[:-2], b_shape[:-2], what="the batch dimensions")
    shape = [*batch, *([rows] if a.ndim > 1 else []), *([columns] if b.ndim > 1 else [])]
    if math.prod(b_shape[:-2]) == 1 and not transpose_a:  # one B serves all, so A's batches are more rows
        rows, batch, a_shape, b_shape = rows * math.prod(batch), (), (), ()
    batch = batch or (1,)
    params = {
        "batch": batch,
        "a_batch": [stride * rows * depth for stride in broadcast_strides(a_shape[:-2], batch)],
        "b_batch": [stride * depth * columns for stride in broadcast_strides(b_shape[:-2], batch)],
        "a_stride": (1, rows) if transpose_a else (depth, 1),
        "b_stride": (1, depth) if transpose_b else (columns, 1),
    }
    sizes = (math.prod(batch), rows, columns)
    return ctx.view(product(ctx, "ops/matmul.wgsl", sizes, depth, {"a": a, "b": b}, params, rank=len(batch)), shape)


@kernel("", "MatMul")
def matmul(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    return convert(ctx, multiply(ctx, a, b), a.dtype)


@kernel("", "Gemm", since=7)
def gemm(
    ctx: Context,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    require(a.ndim == b.ndim == 2, f"A has rank {a.ndim} and B rank {b.ndim}, but both must have rank 2")
    y = multiply(ctx, a, b, bool(transA), bool(transB))
    params = {"alpha": float(alpha), "beta": float(beta)}
    scaled = "y" if alpha == 1 else _times("alpha", "y", y)
    if c is None or beta == 0:
        return elementwise(ctx, scaled, a.dtype, params, y=y)
    message = f"C has shape {shape_text(c.shape)}, but must broadcast to {shape_text(y.shape)}"
    require(broadcast_shape(c.shape, y.shape, what="C and the product,") == y.shape, message)
    return elementwise(ctx, f"{scaled} + {'c' if beta == 1 else _times('beta', 'c', y)}", a.dtype, params, y=y, c=c)


def _times(factor: str, name: str, like: Tensor) -> str:
    return f"{wgsl_type(like.dtype)}(params.{factor} * f32({name}))"
