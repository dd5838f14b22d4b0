"""The lower precisions that a node may be computed in: those that probes have shown, and that it permits itself."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from gpuonnx.analysis.numerics import operators as classes
from gpuonnx.analysis.numerics.precision.formats import Lowering
from gpuonnx.graph.attributes.matmul_nbits import MATMUL_NBITS
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import HALF_FLOATS, DType, Value, is_float

# For each probe that was run, by names such as "MatMul float32", the lowerings that it showed.
Probed = Mapping[str, Collection[str]]

# What each accuracy_level of MatMulNBits adds to those below it. TF32 has the mantissa of float16.
_ACCURACY_LEVELS = {2: Lowering.TF32, 3: Lowering.BFLOAT16_FACTORS, 4: Lowering.INT8}
_SUM_PROBES = {
    **dict.fromkeys(["GlobalAveragePool", "ReduceL1", "ReduceL2", "ReduceMean"], "ReduceSum"),
    **{name: name for name in ("AveragePool", "CumSum", "ReduceSum")},
    "ReduceSumSquare": "ReduceSum",
}


def float_type(values: Sequence[Value]) -> DType | None:
    return next((value.dtype for value in values if is_float(value)), None)


def probe_names(node: Node, inputs: Sequence[Value]) -> list[str]:
    """The probes that tell what the provider may do to this node."""
    dtype = float_type(inputs)
    operators = []
    if classes.has_products(node):
        operators.append("Conv" if classes.is_convolution(node) else "MatMul")
        operators += ["MatMulNBits"] * (node.operator == MATMUL_NBITS)
    elif node.operator in _SUM_PROBES:
        operators.append(_SUM_PROBES[node.operator])
    if dtype is not None and dtype in HALF_FLOATS:
        return [f"{operator} {dtype.name}" for operator in operators]
    # Any float32 result may have been stored in half precision, as that of a Cast from integers.
    return [f"{operator} float32" for operator in [*operators, "Mul"]] if dtype is None or dtype == np.float32 else []


def permitted(node: Node) -> frozenset[Lowering]:
    """What the node's own attributes allow."""
    level = node.attributes.get("accuracy_level", 0) if node.operator == MATMUL_NBITS else 0
    return frozenset(lowering for least, lowering in _ACCURACY_LEVELS.items() if level >= least)


def allowed(node: Node, inputs: Sequence[Value], probed: Probed) -> frozenset[Lowering]:
    """Where no probe has told, a half-precision accumulator is taken to be legal, and nothing else."""
    names, own = probe_names(node, inputs), permitted(node)
    shown = {Lowering(lowering) for name in names for lowering in probed.get(name, ())}
    if float_type(inputs) in HALF_FLOATS and not (names and all(name in probed for name in names)):
        shown.add(Lowering.HALF_ACCUMULATOR)
    if Lowering.INT8 not in own:
        shown -= {Lowering.INT8, Lowering.OTHER_INT8}
    elif not all(name in probed for name in names):
        shown.add(Lowering.OTHER_INT8)
    return own | shown
