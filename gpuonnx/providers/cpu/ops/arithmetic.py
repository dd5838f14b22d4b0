"""Integer arithmetic, which onnxruntime takes through float64, and reductions that leave float64's range."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value

Reducer = Callable[[Array, tuple[int, ...]], Array]


def _integer_power(node: Node, base: Array, exponent: Array, **legacy: Value) -> Array:
    """Wraps like any integer product. onnx.reference rejects a negative exponent, whose result truncates."""
    is_whole = exponent.dtype.kind in "iu" or np.all((abs(exponent) < 2.0**63) & (exponent == np.floor(exponent)))
    if base.dtype.kind not in "iu" or not is_whole or legacy:
        raise Unsupported("only whole powers of integers are computed here")
    count = exponent if exponent.dtype.kind == "u" else abs(exponent.astype(np.int64))
    wrapped = np.power(base.astype(np.uint64), count.astype(np.uint64)).astype(base.dtype)
    return np.where((exponent < 0) & (abs(base) != 1), 0, wrapped)


def _integer_mean(x: Array, axes: tuple[int, ...]) -> Array:
    total = np.asarray(x.astype(object).sum(axes, keepdims=True), object)
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    return np.where(total < 0, np.asarray(-(-total // count), object), np.asarray(total // count, object))


def _product(x: Array, axes: tuple[int, ...]) -> Array:
    """A partial product may overflow or vanish though the whole does not. Logarithms are used then."""
    wide = x.astype(np.float64)
    plain = wide.prod(axes, keepdims=True)
    size = np.exp(np.log(abs(wide)).sum(axes, keepdims=True))
    signed = size * np.copysign(1, wide).prod(axes, keepdims=True)
    return np.asarray(np.where(np.isfinite(plain) & (plain != 0), plain, signed))


def _running(node: Node, x: Array, axis: Array, exclusive: int = 0, reverse: int = 0) -> Array:
    """CumSum and CumProd. onnx.reference rejects an axis of shape [1], which exporters write and runtimes take."""
    if axis.size != 1:
        raise InvalidNode(f"axis holds {axis.size} values, but must hold one")
    along, order, is_sum = int(axis.item()), slice(None, None, -1 if reverse else 1), node.op_type == "CumSum"
    values = np.moveaxis(x.astype(np.float64) if x.dtype.kind == "f" else x, along, 0)[order]
    if exclusive:
        values = np.concatenate([np.full_like(values[:1], 0 if is_sum else 1), values[:-1]])
    if is_sum or x.dtype.kind != "f":
        totals = (np.cumsum if is_sum else np.cumprod)(values, 0, values.dtype)
    else:
        totals = _running_product(values)
    return np.ascontiguousarray(np.moveaxis(totals[order], 0, along), x.dtype)


def _running_product(factors: Array) -> Array:
    """Exponents are kept separately, so a product can return from beyond float64's range, and a zero ends it."""
    fractions, exponents = np.frexp(factors)
    exponents, span = exponents.astype(np.int64), 1
    while span < len(factors):
        fractions[span:], carries = np.frexp(fractions[span:] * fractions[:-span])
        exponents[span:] = exponents[span:] + exponents[:-span] + carries
        span *= 2
    return np.asarray(np.ldexp(fractions, exponents.clip(-4096, 4096).astype(np.int32)))


def _log_sum_exp(x: Array, axes: tuple[int, ...]) -> Array:
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    total = np.exp(x - peak).sum(axes, np.float64, keepdims=True)
    return np.asarray(np.where(np.isfinite(peak), peak + np.log(total), peak))


def mean_over(x: Array, axes: Sequence[int]) -> Array:
    """In float64, keeping the axes. Unlike numpy's, it gives NaN for no elements without a warning."""
    return np.asarray(x.sum(tuple(axes), np.float64, keepdims=True) / math.prod(x.shape[axis] for axis in axes))


def _reduction(reducer: Reducer, kinds: str) -> Callable[..., Array]:
    def reduce(
        node: Node, x: Array, axes: Sequence[int] | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        if x.dtype.kind not in kinds:
            raise Unsupported(f"{x.dtype.name} is not reduced here")
        given = ([] if axes is None else np.ravel(axes).tolist()) or ([] if noop_with_empty_axes else range(x.ndim))
        reduced = tuple({range(x.ndim)[axis] for axis in given})
        y = np.asarray(reducer(x, reduced)).astype(x.dtype)
        return y if keepdims else y.squeeze(reduced)

    return reduce


_INTEGER_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: abs(x).sum(axes, keepdims=True),
    "ReduceMean": _integer_mean,
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceSum": lambda x, axes: x.sum(axes, keepdims=True),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes, keepdims=True),
}
OVERRIDES = {
    "Pow": _integer_power,
    **{operator: _reduction(reducer, "iu") for operator, reducer in _INTEGER_REDUCERS.items()},
}
CORRECTIONS = {
    "CumProd": _running,
    "CumSum": _running,
    "ReduceLogSumExp": _reduction(_log_sum_exp, "f"),  # onnx.reference rejects a scalar
    "ReduceMean": _reduction(mean_over, "f"),  # and warns of an empty axis
    "ReduceProd": _reduction(_product, "f"),
}
