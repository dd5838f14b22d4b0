"""Which kind of rounding error each operator may have. docs/verdicts.md gives the reasons."""

import math
import re
from collections.abc import Callable, Sequence
from enum import Enum, auto

from gpuonnx.graph.attributes.matmul_nbits import MATMUL_NBITS, has_plain_layout
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value, is_float


class Kind(Enum):
    EXACT = auto()
    ROUNDED = auto()
    SMOOTH = auto()
    NEAR_ONE = auto()
    GATED = auto()
    SUM = auto()
    SOFTMAX = auto()
    CONTAINS_PRODUCTS = auto()
    GENERAL = auto()


def _names(text: str, contrib: str = "") -> frozenset[str]:
    return frozenset([*text.split(), *(f"com.microsoft::{name}" for name in contrib.split())])


# They move or pick values, or give whole numbers.
EXACT = _names(
    """
    BitCast Ceil CenterCropPad Compress Concat ConcatFromSequence Constant ConstantOfShape DepthToSpace Expand
    EyeLike Flatten Floor Gather GatherElements GatherND GlobalMaxPool Hardmax Identity MaxPool MaxUnpool OneHot
    Pad ReduceMax ReduceMin Reshape ReverseSequence Round Scatter ScatterElements ScatterND SequenceAt Sign Slice
    SpaceToDepth Split Squeeze TensorScatter Tile TopK Transpose Trilu Unique Unsqueeze Where
""",
    contrib="ExpandDims GatherND Pad Trilu",
)

# A few roundings of each result, whatever the inputs.
ROUNDED = _names(
    """
    Abs Add Cast CastLike Clip DequantizeLinear Div Dropout LeakyRelu Max Min Mul Neg PRelu Reciprocal Relu
    Shrink Softsign Sqrt Sub ThresholdedRelu
""",
    contrib="DequantizeLinear GatherBlockQuantized",
)

# Rounded, and they magnify the rounding of an argument.
SMOOTH = _names("Cosh Exp Mod Pow")

# Smooth, and commonly computed as a difference from 1, so that the error near zero is absolute.
NEAR_ONE = _names("""
    Acos Acosh Asin Asinh Atan Atanh Celu Cos Elu Erf Expm1 HardSigmoid Log Log1p Selu Sigmoid Sin Sinh
    Softplus Tan Tanh BlackmanWindow HammingWindow HannWindow
""")

# Their inputs times a function of the kind above.
GATED = _names("GeGLU Gelu HardSwish Mish SwiGLU Swish", contrib="BiasGelu FastGelu Gelu QuickGelu")

# They interpolate at a position, whose rounding grows with the size of the image.
SAMPLERS = _names("DeformConv GridSample Resize RoiAlign Upsample")


def _per_result(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[0].size / max(result.size, 1))


def _per_filter(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[1].size / max(result.shape[1], 1))


def _along_axis(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[0].shape[int(inputs[1].item())])


def _per_row(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[0].size / max(len(result), 1))


def _of_fused_matmul(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[0].shape[-2 if node.attributes.get("transA") and inputs[0].ndim > 1 else -1])


def estimated_terms(node: Node, inputs: Sequence[Value], result: Array) -> float:
    """An upper estimate, exact for a matrix product."""
    sizes = [value.size for value in inputs if is_float(value)] or [1]
    sizes = sizes if node.operator == "Einsum" else sorted(sizes)[-2:]
    pairs = math.prod(sizes) if len(sizes) > 1 else sizes[0] ** 2 / max(result.size, 1)
    return math.sqrt(pairs / max(result.size, 1))


# Sums of products, each with the number of terms in one sum.
SUMS: dict[str, Callable[[Node, Sequence[Value], Array], float]] = {
    "AveragePool": lambda node, inputs, result: math.prod(node.attributes["kernel_shape"]),
    "Col2Im": _per_result,
    "Conv": _per_filter,
    "ConvTranspose": _per_filter,
    "CumSum": _along_axis,
    "Einsum": estimated_terms,
    "Gemm": _per_row,
    "GlobalAveragePool": _per_result,
    "MatMul": lambda node, inputs, result: inputs[0].shape[-1],
    "Mean": lambda node, inputs, result: len(inputs),
    "ReduceL1": _per_result,
    "ReduceL2": _per_result,
    "ReduceMean": _per_result,
    "ReduceSum": _per_result,
    "ReduceSumSquare": _per_result,
    "Sum": lambda node, inputs, result: len(inputs),
    "com.microsoft::FusedConv": _per_filter,
    "com.microsoft::FusedGemm": _per_row,
    "com.microsoft::FusedMatMul": _of_fused_matmul,
    "com.microsoft::TransposeMatMul": _of_fused_matmul,
    MATMUL_NBITS: lambda node, inputs, result: inputs[0].shape[-1],
}
MEANS = _names("AveragePool GlobalAveragePool Mean ReduceMean")
POSITIVE_SUMS = _names("ReduceL1 ReduceL2 ReduceSumSquare")

# By name, since each release of onnxruntime brings more of them.
_PRODUCTS = re.compile("Attention|MatMul|Gemm|Einsum|Conv|MoE|LSTM|GRU|RNN")
_ON_INTEGERS = re.compile("Integer|QLinear|QGemm|QOrdered")
# A fused activation that adds no error of its own, and magnifies none.
_PLAIN_ACTIVATIONS = ("", "Clip", "LeakyRelu", "Relu")
_STEPS = _names("BitCast Ceil Floor Hardmax OneHot Round Sign")
_DECLARED = {"exact": Kind.EXACT, "elementwise": Kind.SMOOTH, "activation": Kind.NEAR_ONE, "sum_of_products": Kind.SUM}
_TABLES = {Kind.ROUNDED: ROUNDED, Kind.SMOOTH: SMOOTH, Kind.NEAR_ONE: NEAR_ONE, Kind.GATED: GATED}

# They compute a float and round it to an integer. The number is the position of the scale they divide by.
QUANTIZERS = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6}


def is_exact(node: Node) -> bool:
    return node.operator in EXACT and node.attributes.get("reduction", "none") in ("none", "max", "min")


def moves_values(node: Node) -> bool:
    """Whether each result is one of its input values, at most converted to another type."""
    return node.operator in ("Cast", "CastLike") or (is_exact(node) and node.operator not in _STEPS)


def has_products(node: Node) -> bool:
    """Whether it multiplies matrices of floats, or convolves."""
    return bool(_PRODUCTS.search(node.op_type)) and not _ON_INTEGERS.search(node.op_type)


def is_convolution(node: Node) -> bool:
    return "Conv" in node.op_type


def kind_of(node: Node, declared: str | None = None) -> Kind:
    """`declared` is the kind that a user's kernel gives itself."""
    if declared:
        return _DECLARED[declared]
    if is_exact(node):
        return Kind.EXACT
    if node.operator in SUMS and node.attributes.get("activation", "") in _PLAIN_ACTIVATIONS and has_plain_layout(node):
        return Kind.SUM
    if node.operator in ("Softmax", "LogSoftmax"):
        return Kind.SOFTMAX
    listed = next((kind for kind, names in _TABLES.items() if node.operator in names), None)
    return listed or (Kind.CONTAINS_PRODUCTS if has_products(node) else Kind.GENERAL)


def longest_sum(node: Node, inputs: Sequence[Value]) -> float:
    """An estimate of the terms in the longest sum within a node that has products."""
    # Attention's later inputs are tables of positions, of which it reads a few rows.
    arrays = [value for value in inputs[:7] if is_float(value) and value.ndim > 1 and value.size]
    if is_convolution(node) and len(arrays) > 1:
        return float(arrays[1].size / len(arrays[1]))
    lengths = [value.shape[-2] if "Attention" in node.op_type else max(value.shape[-2:]) for value in arrays]
    return float(max([64, *lengths]))
