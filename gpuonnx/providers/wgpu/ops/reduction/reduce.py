"""The Reduce operators, ArgMax and ArgMin, and running totals."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Kernel, Stage, Tensor, elementwise, kernel, require

Reducer = Callable[[Context, Tensor, Sequence[int]], Tensor]


def sum_in_units(name: str, source: str, function: str = "f32") -> list[Stage]:
    """The largest magnitude, <name>_peak, and <name>_units, a sum in that unit, which cannot overflow or vanish."""
    return [
        Stage(f"{name}_peak", f"abs_f32({source})", "max"),
        Stage(f"{name}_units", f"{function}(in_units({source}, {name}_peak))", "add"),
    ]


def mean_of(name: str, source: str) -> list[Stage]:
    """The sum over params.count."""
    formula = f"times_power_of_two({name}_units / params.count, unit_exponent({name}_peak))"
    return [*sum_in_units(name, source), Stage(name, formula)]


def root_mean_square_of(name: str, source: str) -> list[Stage]:
    """The root of the sum of squares over params.count."""
    formula = f"times_power_of_two(square_root({name}_units / params.count), unit_exponent({name}_peak))"
    return [*sum_in_units(name, source, "squared"), Stage(name, formula)]


def _staged(ctx: Context, x: Tensor, axes: Sequence[int], stages: Sequence[Stage], count: int = 1) -> Tensor:
    prim.decline_integers(x)
    return prim.along_rows(ctx, x, axes, stages, {"y": x.dtype}, {"count": float(count)})[0]


def mean(ctx: Context, x: Tensor, axes: Sequence[int]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    return (
        _integer_mean(ctx, x, axes, count) if x.dtype.kind in "iu" else _staged(ctx, x, axes, mean_of("y", "x"), count)
    )


def _integer_mean(ctx: Context, x: Tensor, axes: Sequence[int], count: int) -> Tensor:
    """Each element is divided first, since the sum may overflow where the mean cannot."""
    wide = prim.convert(ctx, x, np.int64 if x.dtype.kind == "i" else np.uint64)
    counts = ctx.tensor(np.full([1 if axis in axes else size for axis, size in enumerate(x.shape)], count), wide.dtype)
    quotients = prim.fold(ctx, wide, axes, "add", "div_$T(x, n)", n=counts)
    rests = prim.fold(ctx, wide, axes, "add", "truncated_mod_$T(x, n)", n=counts)
    y = elementwise(ctx, "integer_mean_$T(quotients, rests, n)", wide.dtype, quotients=quotients, rests=rests, n=counts)
    return prim.convert(ctx, y, x.dtype)


_LOG_SUM = [*sum_in_units("y", "x"), Stage("y", "scaled_logarithm(y_units, unit_exponent(y_peak))")]
_LOG_SUM_EXP = [
    Stage("peak", "x", "max"),
    Stage("weights", "exponential(x - peak)", "add"),
    Stage("y", "choose(peak, peak + logarithm(weights), is_finite(peak))"),
]


def _folding(operation: str, term: str = "x") -> Reducer:
    return lambda ctx, x, axes: prim.convert(ctx, prim.fold(ctx, x, axes, operation, term), x.dtype)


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
        given = prim.integers(ctx, axes) or ([] if noop_with_empty_axes else range(x.ndim))
        reduced = sorted({prim.checked_axis(axis, x.ndim, f"axes[{at}]") for at, axis in enumerate(given)})
        y = reducer(ctx, x, reduced)
        return y if keepdims else ctx.view(y, [n for axis, n in enumerate(y.shape) if axis not in reduced])

    return reduce


def position_of(ctx: Context, x: Tensor, axis: int, operation: str, last: bool = False) -> Tensor:
    """Where along `axis` the "max" or "min" lies, as int32. A NaN is both, as in numpy."""
    _, length, inner = prim.around(x.shape, axis)
    is_extreme = "equal_$T(x, extreme)" + (" || is_nan(x)" if prim.wgsl_type(x.dtype) == "f32" else "")
    formula = f"select(params.never, i / params.inner % params.length, {is_extreme})"
    params = {"never": -1 if last else length, "inner": inner, "length": length}
    positions = elementwise(ctx, formula, np.int32, params, x=x, extreme=prim.fold(ctx, x, [axis], operation))
    return prim.fold(ctx, positions, [axis], "max" if last else "min")


def _arg_reduction(op_type: str, operation: str) -> Kernel:
    @kernel("", op_type)
    def reduce(ctx: Context, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        axis = prim.checked_axis(axis, x.ndim)
        require(x.shape[axis], f"axis {axis} has size 0, but must hold an element to choose")
        y = prim.convert(ctx, position_of(ctx, x, axis, operation, bool(select_last_index)), np.int64)
        return y if keepdims else ctx.view(y, x.shape[:axis] + x.shape[axis + 1 :])

    return reduce


def _cumulative(op_type: str, operation: str) -> Kernel:
    @kernel("", op_type)
    def accumulate(ctx: Context, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        along = prim.checked_axis(int(ctx.read(prim.as_scalar(ctx, "axis", axis))), x.ndim)
        return prim.running(ctx, x, along, operation, bool(exclusive), bool(reverse))

    return accumulate


@kernel("", "LogCumSumExp", since=29)
def log_cum_sum_exp(ctx: Context, x: Tensor, *, axis: int) -> Tensor:
    return prim.running(ctx, x, prim.checked_axis(axis, x.ndim), "log_add_exp")


REDUCTIONS = [
    _reduction("ReduceL1", _folding("add", "abs_$T(x)")),
    _reduction("ReduceL2", partial(_staged, stages=root_mean_square_of("y", "x"))),
    _reduction("ReduceLogSum", partial(_staged, stages=_LOG_SUM)),
    _reduction("ReduceLogSumExp", partial(_staged, stages=_LOG_SUM_EXP)),
    _reduction("ReduceMax", _folding("max")),
    _reduction("ReduceMean", mean),
    _reduction("ReduceMin", _folding("min")),
    _reduction("ReduceProd", _folding("mul")),
    _reduction("ReduceSum", _folding("add")),
    _reduction("ReduceSumSquare", _folding("add", "mul_$T(x, x)")),
    _arg_reduction("ArgMax", "max"),
    _arg_reduction("ArgMin", "min"),
    _cumulative("CumProd", "mul"),
    _cumulative("CumSum", "add"),
]
