"""Compares a node's outputs with the reference's results on the same inputs."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from gpuonnx.analysis.numerics.bounds import Bounds
from gpuonnx.analysis.numerics.chunks import chunk_values, chunks, unchunked
from gpuonnx.analysis.numerics.metrics import distance, is_numeric, relative_error, typical_size, widened
from gpuonnx.analysis.numerics.operators.table import Kind, copies_values, facts_of
from gpuonnx.analysis.numerics.precision.detect import exact_fit, find_fit
from gpuonnx.analysis.numerics.precision.formats import STORED_IN, Lowering
from gpuonnx.errors import InputError, InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import parameter_positions
from gpuonnx.graph.values import FLOATS, Array, DType, Value, describe, is_float, limits, same, saturated
from gpuonnx.runtime.provider.reference import Reference

# The share of a float16 tensor's norm that flushing its subnormals may cost.
_FLUSHABLE_SHARE = 0.05

Allowed = Collection[Lowering]  # the lower precisions that a node may have been computed in


@dataclass(frozen=True)
class Tolerance:
    """The user's bound for float tensors, in place of the automatic one."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, int | float | np.number) and value >= 0):
                raise InputError(f"{name} is {value!r}, but must be a number of at least 0.")

    def __bool__(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def bound(self, expected: Array) -> Array:
        exact = widened(expected)
        # Without an atol, every element near zero would fail any rtol.
        atol = (self.rtol or 0) * typical_size(exact) if self.atol is None else self.atol
        return np.asarray(atol + (self.rtol or 0) * np.where(np.isfinite(exact), np.abs(exact), 0))

    def ratio(self, got: Array, expected: Array) -> float:
        """The largest error over its bound."""
        gap = distance(got, expected)
        return float(np.max(np.where(gap == 0, 0, gap / self.bound(expected)), initial=0))


@dataclass(frozen=True, eq=False)
class Mismatch:
    """A wrong output. The last three fields are unset where its shape or type is what is wrong."""

    tensor: str
    got: Value
    expected: Value  # the reference's result on the inputs that the node really received
    wrong: Array | None = None
    worst: tuple[int, ...] = ()
    bound: float = 0.0  # of the worst element

    @property
    def is_misshapen(self) -> bool:
        return self.wrong is None and describe(self.got) != describe(self.expected)


@dataclass(frozen=True)
class NodeComparison:
    error: float
    bound_ratio: float
    mismatches: tuple[Mismatch, ...]
    lowerings: tuple[Lowering, ...] = ()  # the lower precisions that the node was judged in

    @property
    def has_wrong_elements(self) -> bool:
        """As opposed to only a wrong shape or type, which no precision explains."""
        return any(each.wrong is not None for each in self.mismatches)


def in_providers_order(node: Node, got: Sequence[Value], expected: Sequence[Value]) -> Sequence[Value]:
    """The expected results, reordered to match `got` where the operator leaves their order open."""
    reordered = facts_of(node).reordered
    return reordered(node, got, expected) if reordered else expected


def compare(
    node: Node,
    inputs: Sequence[Value],
    got: Sequence[Value],
    expected: Sequence[Value],
    reference: Reference,
    tolerance: Tolerance,
    allowed: Allowed = (),
) -> NodeComparison:
    bounds = Bounds(node, inputs, reference)
    found = _joined(_outputs(bounds, got, expected, tolerance, allowed))
    for lowering in (each for each in STORED_IN if each in allowed and not tolerance):
        if found.has_wrong_elements:
            narrow = _stored_in(lowering, bounds, got, allowed)
            if narrow and _wrong_count(narrow) < _wrong_count(found) / 2:
                found = replace(narrow, error=found.error)
    return found


def _outputs(
    bounds: Bounds, got: Sequence[Value], expected: Sequence[Value], tolerance: Tolerance, allowed: Allowed
) -> Iterator[NodeComparison]:
    got = _where_specified(bounds, got, expected)
    for output, (name, have, want) in enumerate(zip(bounds.node.outputs, got, expected, strict=True)):
        if not name or same(have, want):
            continue
        if not (is_numeric(have) and is_numeric(want) and have.shape == want.shape and have.dtype == want.dtype):
            yield NodeComparison(relative_error(have, want), float("inf"), (Mismatch(name, have, want),))
        elif tolerance and is_float(want):
            bound = tolerance.bound(want)
            yield _summarized(name, have, want, _over(distance(have, want), bound), bound)
        elif (ratio := _basic_ratio(have, want, bounds)) <= 1:
            yield NodeComparison(relative_error(have, want), ratio, ())
        elif fit := exact_fit(bounds, output, have, want, allowed):
            yield NodeComparison(relative_error(have, want), fit[1], (), fit[0].lowerings)
        else:
            with unchunked(have):
                found = _compare_in_detail(bounds, output, have, want, allowed if is_float(want) else ())
            yield found


def _where_specified(bounds: Bounds, got: Sequence[Value], expected: Sequence[Value]) -> Sequence[Value]:
    """The provider's results, with the expected values wherever any value is right."""
    if bounds.facts.unspecified is None or any(
        describe(have) != describe(want)
        for name, have, want in zip(bounds.node.outputs, got, expected, strict=True)
        if name
    ):
        return got
    free = bounds.facts.unspecified(bounds.node, bounds.inputs, got)
    return [np.where(free[at], expected[at], have) if at in free else have for at, have in enumerate(got)]


def _joined(outputs: Iterable[NodeComparison]) -> NodeComparison:
    outputs = list(outputs)
    return NodeComparison(
        max((output.error for output in outputs), default=0.0),
        max((output.bound_ratio for output in outputs), default=0.0),
        tuple(mismatch for output in outputs for mismatch in output.mismatches),
        tuple(dict.fromkeys(lowering for output in outputs for lowering in output.lowerings)),
    )


def _wrong_count(found: NodeComparison) -> float:
    """The number of wrong elements."""
    return sum(math.inf if each.wrong is None else int(each.wrong.sum()) for each in found.mismatches)


def _stored_in(lowering: Lowering, bounds: Bounds, got: Sequence[Value], allowed: Allowed) -> NodeComparison | None:
    """Judge a float32 node as one of a half-precision type. Its inputs may have been rounded, saturated or kept."""
    node, dtype, kept = bounds.node, STORED_IN[lowering], parameter_positions(bounds.node)
    reference = bounds.reference

    def narrowed(value: Value, convert: Callable[[Array, DType], Array] = np.ndarray.astype) -> Value:
        return convert(value, dtype) if is_float(value) and value.dtype == np.float32 else value

    def restored(value: Value, like: Value) -> Value:
        return value.astype(like.dtype) if is_float(like) else value

    tried = []
    for convert in (np.ndarray.astype, saturated, None):
        narrow = [x if at in kept else narrowed(x, convert or saturated) for at, x in enumerate(bounds.inputs)]
        try:
            results = reference.execute(node, list(map(restored, narrow, bounds.inputs)) if convert else bounds.inputs)
        except (InvalidNode, Unsupported):
            return None
        have, want = (list(map(narrowed, values)) for values in (got, in_providers_order(node, got, results)))
        own = Bounds(node, narrow, reference)
        if copies_values(node):  # but converts them too, and may round another way
            own.kind = Kind.ROUNDED
        tried.append(_joined(_outputs(own, have, want, Tolerance(), allowed)))
        if not tried[-1].mismatches:
            break
    found, originals = min(tried, key=_wrong_count), dict(zip(node.outputs, got, strict=True))
    mismatches = tuple(
        replace(each, got=originals[each.tensor], expected=restored(each.expected, originals[each.tensor]))
        for each in found.mismatches
    )
    return replace(found, mismatches=mismatches, lowerings=(lowering, *found.lowerings))


def _basic_ratio(got: Array, expected: Array, bounds: Bounds) -> float:
    """The largest error over its basic bound, chunk by chunk. Above 1, a detailed comparison must decide."""
    if not is_float(got):
        return float("inf")
    got, expected, bounds = _differing_columns(got, expected, bounds)
    largest = 0.0
    for chunk in chunks(got.shape):
        have, want, bound = chunk.of(got), chunk.of(expected), bounds.basic(expected, got.dtype, chunk)
        is_flushed = ((have == 0) & (want != 0)).any()
        if is_flushed and got.dtype == np.float16:  # whether that is allowed depends on the whole tensor
            return float("inf")
        ratio = float((np.abs(widened(have) - want) / bound).max(initial=0))
        if is_flushed or not ratio <= 1:
            ratio = float(_ratio(have, want, bound).max())
        if (largest := max(largest, ratio)) > 1:
            break
    return largest


def _differing_columns(got: Array, expected: Array, bounds: Bounds) -> tuple[Array, Array, Bounds]:
    """With packed weights a bound costs far more than the product, and often only a few columns need one."""
    if (packed := bounds.facts.packed) and bounds.kind == Kind.SUM and bounds.inputs[1].size:
        columns = np.flatnonzero((got != expected).reshape(-1, got.shape[-1]).any(0))
        if len(columns) < got.shape[-1] * 0.75:
            fewer = Bounds(*packed.with_columns(bounds.node, bounds.inputs, columns), bounds.reference)
            return got[..., columns], expected[..., columns], fewer
    return got, expected, bounds


def _compare_in_detail(bounds: Bounds, output: int, got: Array, want: Array, allowed: Allowed) -> NodeComparison:
    """An element beyond its bound still passes if it matches another right result, which is then the expected one."""
    fit = find_fit(bounds, output, got, want, allowed)
    expected, bound = fit.expected, bounds.basic(want, want.dtype) + fit.slack
    ratio = _ratio(got, expected, bound)
    for truth, wider in _alternative_results(bounds, output, want) if ratio.max() > 1 else ():
        other = _ratio(got, truth, wider + fit.slack)
        closer = (ratio > 1) & (other < ratio)
        expected = np.where(closer & (other <= 1), truth.astype(expected.dtype), expected)
        bound, ratio = np.where(closer, wider + fit.slack, bound), np.where(closer, other, ratio)
        if ratio.max() <= 1:
            break
    found = replace(_summarized(bounds.node.outputs[output], got, expected, ratio, bound), lowerings=fit.lowerings)
    # What an emulated precision loses is part of the node's own error.
    return found if fit.expected is want else replace(found, error=relative_error(got, want))


def _summarized(name: str, got: Array, expected: Array, ratio: Array, bound: Array) -> NodeComparison:
    error, largest = relative_error(got, expected), float(ratio.max())
    if largest <= 1:
        return NodeComparison(error, largest, ())
    # Where the bound is zero all ratios are infinite, and the distance breaks the tie.
    worst = int(np.where(ratio == largest, distance(got, expected), -1).argmax())
    index = tuple(int(at) for at in np.unravel_index(worst, ratio.shape))
    mismatch = Mismatch(name, got, expected, np.asarray(ratio > 1), index, float(bound[index]))
    return NodeComparison(error, largest, (mismatch,))


def _alternative_results(bounds: Bounds, output: int, expected: Array) -> Iterator[tuple[Array, Array]]:
    """Other right results with their bounds: the float64 reference's, also on flushed or perturbed inputs."""
    inputs, flushed, dtype = bounds.inputs, list(map(_flushed, bounds.inputs)), expected.dtype
    for version in [inputs] if all(map(same, inputs, flushed)) else [inputs, flushed]:
        with suppress(InvalidNode, Unsupported):
            truth = bounds.reference.execute_fp64(bounds.node, version)[output]
            if is_numeric(truth) and truth.shape == expected.shape:
                yield truth, bounds.basic(truth, dtype) + bounds.conditioning_term(output, truth, dtype)
                yield from ((other, bounds.basic(other, dtype)) for other in bounds.perturbed(output, truth))
                yield from bounds.sequential_sums(truth, dtype)
    for equivalent in bounds.facts.equivalent_inputs(bounds.node, inputs):
        # With bounds of its own, or its distance from the first result would count as conditioning.
        own = Bounds(bounds.node, equivalent, bounds.reference)
        with suppress(InvalidNode, Unsupported):
            truth = bounds.reference.execute_fp64(bounds.node, equivalent)[output]
            yield truth, own.basic(truth, dtype) + own.conditioning_term(output, truth, dtype)


def _ratio(got: Array, want: Array, bound: Array) -> Array:
    """Each element's error over its bound, with flushed subnormals and true overflow forgiven."""
    gap = distance(got, want)
    if got.dtype in FLOATS:
        have, exact, largest = widened(got), widened(want), limits(got.dtype)[2]
        gap[(have == 0) & _flushable(want, got.dtype)] = 0
        # Infinity and saturation come from the model's range, which the overflow check judges.
        gap[np.isfinite(exact) & (np.abs(exact) > largest) & (have * np.sign(exact) >= largest)] = 0
    return _over(gap, bound)


def _over(gap: Array, bound: Array) -> Array:
    """A bound that could not be computed is NaN, and must pass nothing."""
    return np.where((gap == 0) | np.isinf(bound), 0, np.nan_to_num(gap / bound, nan=np.inf, posinf=np.inf))


def _flushed(value: Value) -> Value:
    """The value with its subnormals flushed to zero. It is not copied if it has none."""
    if is_float(value) and any(
        ((part != 0) & (np.abs(part) < limits(value.dtype)[1])).any() for part in chunk_values(value)
    ):
        return np.where(_flushable(value, value.dtype), value * 0, value).astype(value.dtype)
    return value


def _flushable(values: Array, dtype: DType) -> Array:
    exact = widened(values)
    subnormal = np.asarray(np.abs(exact) < limits(dtype)[1])
    if dtype == np.float16 and subnormal.any():
        lost = typical_size(np.where(subnormal, exact, 0))
        return np.asarray(subnormal & (lost <= _FLUSHABLE_SHARE * typical_size(exact)))
    return subnormal
