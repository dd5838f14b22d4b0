"""The lower precisions that a node may be computed in: those that probes have shown, and that it permits itself."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from gpuonnx.analysis.numerics.operators.table import (
    STORAGE_PROBE,
    permitted,
    probe_operators,
)
from gpuonnx.analysis.numerics.precision.formats import Lowering
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import HALF_FLOATS, DType, Value, is_float

# For each probe that was run, by names such as "MatMul float32", the lowerings that it showed.
Probed = Mapping[str, Collection[str]]


def float_type(values: Sequence[Value]) -> DType | None:
    return next((value.dtype for value in values if is_float(value)), None)


def probe_names(node: Node, inputs: Sequence[Value]) -> list[str]:
    """The probes that show which precision the provider may use for this node."""
    dtype, operators = float_type(inputs), probe_operators(node)
    if dtype is not None and dtype in HALF_FLOATS:
        return [f"{operator} {dtype.name}" for operator in operators]
    if dtype is None or dtype == np.float32:  # any float32 result may be stored in half precision, even from integers
        return [f"{operator} float32" for operator in [*operators, STORAGE_PROBE]]
    return []


def allowed(node: Node, inputs: Sequence[Value], probed: Probed) -> frozenset[Lowering]:
    """Without a probe result, only a half-precision accumulator is assumed to be legal."""
    names, own = probe_names(node, inputs), permitted(node)
    shown = {Lowering(lowering) for name in names for lowering in probed.get(name, ())}
    if float_type(inputs) in HALF_FLOATS and not (names and all(name in probed for name in names)):
        shown.add(Lowering.HALF_ACCUMULATOR)
    if Lowering.INT8 not in own:
        shown -= {Lowering.INT8, Lowering.OTHER_INT8}
    elif not all(name in probed for name in names):
        shown.add(Lowering.OTHER_INT8)
    return own | shown
