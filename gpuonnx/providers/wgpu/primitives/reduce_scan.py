"""Reductions and running totals along axes of any length, as trees of short loops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuonnx.graph.values import DType
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.dtypes import extremes, literal, wgsl_type, working_dtype
from gpuonnx.providers.wgpu.primitives.launcher import launch
from gpuonnx.providers.wgpu.primitives.strided import around, permute

# Short runs also keep the rounding error of a long sum small; compilers undo Kahan summation.
_RUN = 64


@dataclass(frozen=True)
class _Accumulator:
    dtype: DType  # of partial results
    combine: str
    identity: str
    term: str  # a partial result, from the element `x`
    finish: str = "total"  # the result, from the partial result `total`


def identity_of(operation: str, x: Tensor) -> str:
    least, greatest = extremes(x.dtype)
    return literal({"add": 0, "mul": 1, "max": least, "min": greatest, "log_add_exp": least}[operation], x.dtype)


def _accumulator(operation: str, x: Tensor, term: str) -> _Accumulator:
    kind, identity = wgsl_type(x.dtype), identity_of(operation, x)
    if (operation, kind) == ("mul", "f32"):
        identity, term = f"unbounded_from_f32({identity})", f"unbounded_from_f32({term})"
        return _Accumulator(np.dtype(np.uint64), "mul_unbounded", identity, term, "f32_from_unbounded(total)")
    return _Accumulator(working_dtype(x.dtype), f"{operation}_{kind}", identity, term)


def fold(ctx: Context, x: Tensor, axes: Sequence[int], operation: str, term: str = "x", **given: Tensor) -> Tensor:
    """Combine `term`, a formula of each element `x`, by "add", "mul", "max" or "min".

    The result keeps the reduced axes, with size 1, and has the working dtype. The term may also read the
    `given` tensors by name, which must have the result's shape.
    """
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    long_axes = sorted(axis for axis in axes if x.shape[axis] != 1)
    length = math.prod(x.shape[axis] for axis in long_axes)
    inner = math.prod(x.shape[long_axes[-1] + 1 :]) if long_axes else 1
    if long_axes and math.prod(shape[long_axes[0] : long_axes[-1]]) > 1:
        x, inner = permute(ctx, x, [axis for axis in range(x.ndim) if axis not in long_axes] + long_axes), 1

    dtype, how = working_dtype(x.dtype), _accumulator(operation, x, term.replace("$T", wgsl_type(x.dtype)))
    while True:
        parts = max(1, -(-length // _RUN))
        partial = ctx.empty((math.prod(shape) * parts,), how.dtype if parts > 1 else dtype)
        params = {"count": length, "parts": parts, "inner": inner}
        reads, writes = {"x": x, **given}, {"partial": partial}
        level = replace(how, finish="total") if parts > 1 else how
        launch(ctx, "reduce_scan_fold.wgsl", partial.size, reads, writes, params, how=level, given=tuple(given))
        if parts == 1:
            return ctx.view(partial, shape)
        x, length, how, given = partial, parts, replace(how, term="x"), {}


def running(
    ctx: Context, x: Tensor, axis: int, operation: str, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """Each element combined with all before it along `axis`, in `x`'s dtype."""
    lines = ctx.view(x, around(x.shape, axis))
    return ctx.view(_running(ctx, lines, _accumulator(operation, x, "x"), exclusive, reverse), x.shape)


def _running(ctx: Context, x: Tensor, how: _Accumulator, exclusive: bool, reverse: bool) -> Tensor:
    outer, length, inner = x.shape
    parts = -(-length // _RUN)
    threads = outer * parts * inner
    params = {"count": length, "parts": parts, "inner": inner, "exclusive": int(exclusive), "reverse": int(reverse)}
    reads = {"x": x}
    if parts > 1:
        totals = ctx.empty((outer, parts, inner), how.dtype)
        launch(ctx, "reduce_scan_running.wgsl", threads, reads, {"totals": totals}, params, how=how, run=_RUN)
        reads["before"] = _running(ctx, totals, replace(how, term="x", finish="total"), exclusive=True, reverse=False)
    result = ctx.empty(x.shape, x.dtype)
    launch(ctx, "reduce_scan_running.wgsl", threads, reads, {"result": result}, params, how=how, run=_RUN)
    return result
