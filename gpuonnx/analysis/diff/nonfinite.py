"""Recognizes mismatches caused by upstream NaN or Inf."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpuonnx.analysis.numerics.compare import Mismatch
from gpuonnx.analysis.numerics.metrics import distance, is_finite
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, describe, is_float, limits
from gpuonnx.runtime.provider.reference import Reference


def is_caused_by_nonfinite_inputs(
    node: Node,
    inputs: Sequence[Value],
    healthy: Mapping[str, Value],
    mismatches: Sequence[Mismatch],
    reference: Reference,
) -> bool:
    """Whether each wrong element depends on an input element that is not finite, but is in the `healthy` tensors."""
    repaired, blanked, has_nonfinite_cause = list(inputs), list(inputs), False
    for at, (name, value) in enumerate(zip(node.reads, inputs, strict=True)):
        right: Value = healthy.get(name)
        if is_float(value) and is_float(right) and right.shape == value.shape and not is_finite(value):
            corrupted = ~np.isfinite(value) & np.isfinite(right)
            largest = value.dtype.type(limits(value.dtype)[2])
            repaired[at] = np.where(corrupted, np.clip(right, -largest, largest), value).astype(value.dtype)
            blanked[at] = np.where(corrupted, np.nan, value).astype(value.dtype)  # since Sigmoid(20) is Sigmoid(inf)
            has_nonfinite_cause |= bool(corrupted.any())
    if not has_nonfinite_cause:
        return False
    try:
        probes = [dict(zip(node.outputs, reference.execute(node, given), strict=True)) for given in (repaired, blanked)]
    except (InvalidNode, Unsupported):
        return False
    return all(_is_affected(mismatch, [probe[mismatch.tensor] for probe in probes]) for mismatch in mismatches)


def _is_affected(mismatch: Mismatch, others: Sequence[Value]) -> bool:
    expected = mismatch.expected
    if mismatch.wrong is None or any(describe(other) != describe(expected) for other in others):
        return False
    moved = np.any([distance(other, expected) > 0 for other in others], axis=0)
    return bool(moved[mismatch.wrong].all())
