"""The Reduce operators."""

import math
from collections.abc import Callable, Sequence

from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import Kernel, kernel
from gpuonnx.kernels.toolkit.checks import checked_axis, integers
from gpuonnx.kernels.toolkit.fold import fold
from gpuonnx.kernels.toolkit.strided import convert, elementwise

Reducer = Callable[[Context, Tensor, Sequence[int]], Tensor]


def mean(ctx: Context, x: Tensor, axes: Sequence[int]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    total = fold(ctx, x, axes, "add")
    return elementwise(ctx, "div_$T(total, $T_from_i32(params.count))", x.dtype, {"count": count}, total=total)


def _folding(operation: str) -> Reducer:
    return lambda ctx, x, axes: convert(ctx, fold(ctx, x, axes, operation), x.dtype)


def _reduction(op_type: str, reducer: Reducer) -> Kernel:
    @kernel("", op_type)
    def reduce(
        ctx: Context,
        x: Tensor,
        axes: Tensor | Sequence[int] | None = None,
        *,
        keepdims: int,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        given = integers(ctx, axes) or ([] if noop_with_empty_axes else range(x.ndim))
        reduced = sorted({checked_axis(axis, x.ndim, f"axes[{at}]") for at, axis in enumerate(given)})
        y = reducer(ctx, x, reduced)
        return y if keepdims else ctx.view(y, [n for axis, n in enumerate(y.shape) if axis not in reduced])

    return reduce


REDUCTIONS = [
    _reduction("ReduceMean", mean),
    _reduction("ReduceSum", _folding("add")),
    _reduction("ReduceMax", _folding("max")),
    _reduction("ReduceMin", _folding("min")),
]
