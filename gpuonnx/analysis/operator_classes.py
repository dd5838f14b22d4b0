"""Which kind of rounding error each standard operator may have. docs/verdicts.md gives the reasons."""

import math
from collections.abc import Callable, Sequence

from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They move or pick values, or give whole numbers.
EXACT = _names("""
    BitCast Ceil CenterCropPad Compress Concat ConcatFromSequence Constant ConstantOfShape DepthToSpace Expand
    EyeLike Flatten Floor Gather GatherElements GatherND GlobalMaxPool Hardmax Identity MaxPool MaxUnpool OneHot
    Pad ReduceMax ReduceMin Reshape ReverseSequence Round Scatter ScatterElements ScatterND SequenceAt Sign Slice
    SpaceToDepth Split Squeeze TensorScatter Tile TopK Transpose Trilu Unique Unsqueeze Where
""")

# A few roundings of each result, whatever the inputs.
ROUNDED = _names("""
    Abs Add Cast CastLike Clip DequantizeLinear Div Dropout LeakyRelu Max Min Mul Neg PRelu Reciprocal Relu
    Shrink Softsign Sqrt Sub ThresholdedRelu
""")

# Rounded, and they magnify the rounding of an argument.
SMOOTH = _names("Cosh Exp Mod Pow")

# Smooth, and commonly computed as a difference from 1, so that the error near zero is absolute.
NEAR_ONE = _names("""
    Acos Acosh Asin Asinh Atan Atanh Celu Cos Elu Erf Expm1 HardSigmoid Log Log1p Selu Sigmoid Sin Sinh
    Softplus Tan Tanh BlackmanWindow HammingWindow HannWindow
""")

# Their inputs times a function of the kind above.
GATED = _names("GeGLU Gelu HardSwish Mish SwiGLU Swish")

# Each result depends on one element of each input.
ELEMENTWISE = SMOOTH | NEAR_ONE | GATED

# They interpolate at a position, whose rounding grows with the size of the image.
SAMPLERS = _names("DeformConv GridSample Resize RoiAlign Upsample")


def _per_result(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[0].size / max(result.size, 1))


def _per_filter(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[1].size / max(result.shape[1], 1))


def _along_axis(node: Node, inputs: Sequence[Value], result: Array) -> float:
    return float(inputs[0].shape[int(inputs[1].item())])


def _of_einsum(node: Node, inputs: Sequence[Value], result: Array) -> float:
    """An upper estimate, exact for a matrix product."""
    sizes = [value.size for value in inputs]
    pairs = math.prod(sizes) if len(sizes) > 1 else sizes[0] ** 2 / max(result.size, 1)
    return math.sqrt(pairs / max(result.size, 1))


# Sums of products, each with the number of terms in one sum.
SUMS: dict[str, Callable[[Node, Sequence[Value], Array], float]] = {
    "AveragePool": lambda node, inputs, result: math.prod(node.attributes["kernel_shape"]),
    "Col2Im": _per_result,
    "Conv": _per_filter,
    "ConvTranspose": _per_filter,
    "CumSum": _along_axis,
    "Einsum": _of_einsum,
    "Gemm": lambda node, inputs, result: inputs[0].size / max(len(result), 1),
    "GlobalAveragePool": _per_result,
    "MatMul": lambda node, inputs, result: inputs[0].shape[-1],
    "Mean": lambda node, inputs, result: len(inputs),
    "ReduceL1": _per_result,
    "ReduceL2": _per_result,
    "ReduceMean": _per_result,
    "ReduceSum": _per_result,
    "ReduceSumSquare": _per_result,
    "Sum": lambda node, inputs, result: len(inputs),
}

# The sums whose terms can be squared by squaring their inputs.
PRODUCTS = _names("Conv ConvTranspose Einsum Gemm MatMul")

# They compute a float and round it to an integer. The number is the position of the scale they divide by.
QUANTIZERS = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6}


def is_exact(node: Node) -> bool:
    return node.operator in EXACT and node.attributes.get("reduction", "none") in ("none", "max", "min")
