"""The table of operators: which rounding errors each may have. docs/verdicts.md gives the reasons.

An operator has at most one entry. Without one it gets the general bound, or that for products if its name suggests any.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, Literal

import numpy as np

from gpuonnx.analysis.numerics.operators import contrib_hooks, hooks
from gpuonnx.analysis.numerics.precision.formats import Lowering
from gpuonnx.graph.attributes import matmul_nbits
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, DType, Value, dtype_of, is_float

Inputs = Sequence[Value]


class Kind(Enum):
    EXACT = auto()  # moves or picks values, or gives whole numbers
    ROUNDED = auto()  # a few roundings of each result, whatever the inputs
    SMOOTH = auto()  # ROUNDED, and magnifies the rounding of an argument
    NEAR_ONE = auto()  # SMOOTH, and commonly computed as a difference from 1, so the error near zero is absolute
    GATED = auto()  # its inputs times a NEAR_ONE function
    SUM = auto()  # a sum of products
    SOFTMAX = auto()
    CONTAINS_PRODUCTS = auto()  # passes sums of products through other functions, as attention does
    GENERAL = auto()


@dataclass(frozen=True)
class PackedWeights:
    """The quantized weights of a matrix product."""

    multiply: Callable[[Node, Inputs, Array, Callable[[Array], Array]], Array]  # x times the changed weights, no bias
    with_columns: Callable[[Node, Inputs, Array], tuple[Node, list[Value]]]  # the node for some of the result
    bias_input: int
    block_size_attribute: str


@dataclass(frozen=True)
class OperatorFacts:
    kind: Kind = Kind.GENERAL
    copies_values: bool = False  # each result is an input value, at most converted to another type
    ranks_values: bool = False  # rounding can change which of two nearly equal values it picks
    # Small whole numbers stay exact. A mask's 1 must stay 1, since `(1 - mask) * -3.4e38` follows.
    keeps_whole_numbers: bool = False
    is_logarithm: bool = False  # of a SOFTMAX, so its error is absolute
    adds_inputs: bool = False  # a GATED operator whose second input is a bias, not a factor
    interpolates: Literal["input", "result"] | None = None  # the tensor that has the magnitude of its pixels
    cast_type: Callable[[Node], DType] | None = None  # the type that the model asks it to round to
    unperturbed: Callable[[Inputs, int, Array], Array | bool] = lambda *_: False  # input elements that must not move
    tables: tuple[int, ...] = ()  # inputs of which it reads a few rows, so that their size says nothing
    # For each output, the elements of the provider's results that the specification leaves open.
    unspecified: Callable[[Node, Inputs, Inputs], Mapping[int, Array]] | None = None
    equivalent_inputs: Callable[[Node, Inputs], list[Inputs]] = lambda *_: []  # their results are as right
    reordered: Callable[[Node, Inputs, Inputs], Inputs] | None = None  # the CPU's results in the provider's order
    hint: Callable[[Node, Inputs, Mapping[str, tuple[Array, Array]]], str] | None = None  # on its wrong outputs

    # Sums of products.
    terms: Callable[[Node, Inputs, Array], float] = hooks.estimated_terms  # how many are added for each element
    factors: tuple[int, ...] | None = (0, 1)  # the inputs that are multiplied or summed; None for all
    is_mean: bool = False
    has_positive_terms: bool = False
    unfused: str = ""  # the standard operator to use without its activation, if it must have one
    packed: PackedWeights | None = None
    probe: str = ""  # the operator of the probe that shows its precision, beyond that for products
    accuracy_levels: Mapping[int, Lowering] = field(default_factory=dict)  # what each adds to the levels below it

    # Quantizers, and other operators with integer results.
    scale_inputs: tuple[int, ...] = ()  # the scales that it applies before it rounds
    dithered_input: int | None = None  # the floats that it rounds, or else that scale
    unrounded: Callable[[Inputs, int], list[Array]] | None = None  # the floats whose rounding decides an output
    undefined: Callable[[Inputs, DType], Array | bool] = lambda *_: False  # the results that ONNX leaves undefined


TABLE: dict[str, OperatorFacts] = {}


def _add(names: str, kind: Kind = Kind.GENERAL, **facts: Any) -> None:
    """`names` are separated by spaces, and "ms::" is short for "com.microsoft::"."""
    TABLE.update(dict.fromkeys(names.replace("ms::", "com.microsoft::").split(), OperatorFacts(kind, **facts)))


_COPYING = """CenterCropPad Compress Concat ConcatFromSequence Constant ConstantOfShape DepthToSpace Expand EyeLike
    Flatten Gather GatherElements GatherND GlobalMaxPool Identity MaxPool MaxUnpool Pad ReduceMax ReduceMin Reshape
    ReverseSequence Scatter ScatterElements ScatterND SequenceAt Slice SpaceToDepth Split Squeeze TensorScatter Tile
    Transpose Trilu Unique Unsqueeze Where ms::ExpandDims ms::GatherND ms::Pad ms::Trilu"""
_add(_COPYING, Kind.EXACT, copies_values=True)
_add("BitCast Ceil Floor OneHot Round Sign", Kind.EXACT)
_add("Hardmax", Kind.EXACT, ranks_values=True)
_add("TopK", Kind.EXACT, copies_values=True, ranks_values=True, reordered=hooks.topk_order, hint=hooks.topk_hint)
_add("ArgMax ArgMin NonMaxSuppression", ranks_values=True)

_CAST = {"copies_values": True, "keeps_whole_numbers": True, "undefined": hooks.cast_out_of_range}
_add("Cast", Kind.ROUNDED, **_CAST, cast_type=lambda node: dtype_of(node.attributes["to"]))
_add("CastLike", Kind.ROUNDED, **_CAST)
_add("Abs Add Clip Max Min Mul Neg Relu Sub", Kind.ROUNDED, keeps_whole_numbers=True)
_add("Div Dropout LeakyRelu PRelu Reciprocal Shrink Softsign Sqrt ThresholdedRelu", Kind.ROUNDED)
_add("DequantizeLinear ms::DequantizeLinear ms::GatherBlockQuantized", Kind.ROUNDED)
_add("Cosh Exp Mod", Kind.SMOOTH)
_add("Pow", Kind.SMOOTH, unperturbed=hooks.pow_whole_exponents)
_add("Acos Acosh Asin Asinh Atan Atanh Cos Sin Sinh Tan BlackmanWindow HammingWindow HannWindow", Kind.NEAR_ONE)
_add("Celu Elu Erf Expm1 HardSigmoid Log Log1p Selu Sigmoid Softplus Tanh", Kind.NEAR_ONE)
_add("GeGLU Gelu HardSwish Mish SwiGLU Swish", Kind.GATED)
_add("ms::BiasGelu ms::FastGelu ms::Gelu ms::QuickGelu", Kind.GATED, adds_inputs=True)
_add("Softmax", Kind.SOFTMAX)
_add("LogSoftmax", Kind.SOFTMAX, is_logarithm=True)
_add("GridSample Resize RoiAlign Upsample", interpolates="input")
_add("DeformConv", interpolates="result")

_add("AveragePool", Kind.SUM, terms=hooks.pool_terms, is_mean=True, probe="AveragePool")
_add("Col2Im", Kind.SUM, terms=hooks.reduction_terms)
_add("Conv ConvTranspose ms::FusedConv", Kind.SUM, terms=hooks.conv_terms)
_add("ms::NhwcConv", Kind.SUM, terms=lambda node, inputs, result: inputs[1].size / max(len(inputs[1]), 1))
_add("CumSum", Kind.SUM, terms=lambda node, inputs, result: inputs[0].shape[int(inputs[1].item())], probe="CumSum")
_add("Einsum", Kind.SUM, factors=None)
_add("Gemm", Kind.SUM, terms=hooks.gemm_terms)
_add("ms::FusedGemm", Kind.SUM, terms=hooks.gemm_terms, unfused="Gemm")
_add("MatMul ms::FusedMatMul ms::TransposeMatMul", Kind.SUM, terms=hooks.matmul_terms)
_add("Mean", Kind.SUM, terms=lambda node, inputs, result: len(inputs), is_mean=True)
_add("Sum", Kind.SUM, terms=lambda node, inputs, result: len(inputs))
_REDUCTION = {"terms": hooks.reduction_terms, "probe": "ReduceSum"}
_add("ReduceSum", Kind.SUM, **_REDUCTION)
_add("GlobalAveragePool ReduceMean", Kind.SUM, **_REDUCTION, is_mean=True)
_add("ReduceL1 ReduceL2 ReduceSumSquare", Kind.SUM, **_REDUCTION, has_positive_terms=True)
_add(
    "ms::MatMulNBits",
    Kind.SUM,
    terms=hooks.matmul_terms,
    factors=(0, 2),  # the scales stand in for the packed weights
    packed=PackedWeights(matmul_nbits.multiply, matmul_nbits.with_columns, matmul_nbits.BIAS, "block_size"),
    probe="MatMulNBits",
    accuracy_levels={2: Lowering.TF32, 3: Lowering.BFLOAT16_FACTORS, 4: Lowering.INT8},  # TF32 has float16's mantissa
)

_add("ms::RotaryEmbedding", tables=(2, 3))
_add("ms::GroupQueryAttention", tables=(7, 8), unspecified=contrib_hooks.beyond_sequence_ends)
_add("ms::Attention", unspecified=partial(contrib_hooks.fully_masked_queries, mask_input=3))
_add("ms::MultiHeadAttention", unspecified=partial(contrib_hooks.fully_masked_queries, mask_input=4))
_add("ms::MoE", tables=(2, 4, 6), equivalent_inputs=contrib_hooks.broken_router_ties)
_add(
    "ms::QMoE", tables=(3, 6, 9), equivalent_inputs=contrib_hooks.quantized_routings, accuracy_levels={4: Lowering.INT8}
)

_add(
    "QuantizeLinear ms::QuantizeLinear",
    scale_inputs=(1,),
    dithered_input=0,
    undefined=lambda inputs, dtype: np.isnan(inputs[0]),
)
_add("QLinearConv QLinearMatMul ms::QLinearConv", scale_inputs=(6,), dithered_input=6)
_add("ms::QLinearAdd ms::QLinearMul", scale_inputs=(1, 4, 6), dithered_input=6)
_add("ms::QLinearAveragePool ms::QLinearGlobalAveragePool ms::QLinearReduceMean", scale_inputs=(3,), dithered_input=3)
_add("ms::QLinearLeakyRelu ms::QLinearSigmoid ms::QLinearSoftmax", scale_inputs=(1, 3), dithered_input=3)
_add("ms::QLinearConcat", scale_inputs=(0,))
_add("ms::QGemm ms::QLinearWhere", scale_inputs=(7,))
_add("DynamicQuantizeLinear", dithered_input=0, unrounded=hooks.dynamic_quantize_unrounded)
_add("ms::DynamicQuantizeLSTM ms::DynamicQuantizeMatMul", dithered_input=0)

STORAGE_PROBE = "Mul"  # shows whether float32 results are stored in half precision
_UNLISTED = OperatorFacts()
_BY_OP_TYPE = {operator.rpartition("::")[2]: facts for operator, facts in TABLE.items()}
# By name, since each release of onnxruntime brings more of them.
_PRODUCTS = re.compile("Attention|MatMul|Gemm|Einsum|Conv|MoE|LSTM|GRU|RNN")
_ON_INTEGERS = re.compile("Integer|QLinear|QGemm|QOrdered")
_PLAIN_ACTIVATIONS = ("", "Clip", "LeakyRelu", "Relu")  # when fused, they add no error and magnify none
_DECLARED = {"exact": Kind.EXACT, "elementwise": Kind.SMOOTH, "activation": Kind.NEAR_ONE, "sum_of_products": Kind.SUM}


def facts_of(node: Node, any_domain: bool = False) -> OperatorFacts:
    """With `any_domain`, an operator takes the entry of one with the same name in another domain."""
    return _BY_OP_TYPE.get(node.op_type, _UNLISTED) if any_domain else TABLE.get(node.operator, _UNLISTED)


def kind_of(node: Node, declared: str | None = None) -> Kind:
    """The table's kind, unless the node's attributes rule it out. `declared` is the kind given by a user's kernel."""
    if declared:
        return _DECLARED[declared]
    kind = facts_of(node).kind
    if (kind == Kind.EXACT and not is_exact(node)) or (kind == Kind.SUM and not _is_plain_sum(node)):
        kind = Kind.GENERAL
    return Kind.CONTAINS_PRODUCTS if kind == Kind.GENERAL and has_products(node) else kind


def _is_plain_sum(node: Node) -> bool:
    return node.attributes.get("activation", "") in _PLAIN_ACTIVATIONS and matmul_nbits.has_plain_layout(node)


def is_exact(node: Node) -> bool:
    return facts_of(node).kind == Kind.EXACT and node.attributes.get("reduction", "none") in ("none", "max", "min")


def copies_values(node: Node) -> bool:
    return facts_of(node).copies_values and (facts_of(node).kind != Kind.EXACT or is_exact(node))


def has_products(node: Node) -> bool:
    """Whether it multiplies matrices of floats, or convolves."""
    return bool(_PRODUCTS.search(node.op_type)) and not _ON_INTEGERS.search(node.op_type)


def is_convolution(node: Node) -> bool:
    return "Conv" in node.op_type


def probe_operators(node: Node) -> list[str]:
    """The operators of the probes that show how a provider computes this node's sums."""
    product = ("Conv" if is_convolution(node) else "MatMul") if has_products(node) else ""
    return list(filter(None, [product, facts_of(node).probe]))


def permitted(node: Node) -> frozenset[Lowering]:
    """The lower precisions that the node's own attributes allow."""
    levels = facts_of(node).accuracy_levels
    return frozenset(levels[level] for level in levels if node.attributes.get("accuracy_level", 0) >= level)


def longest_sum(node: Node, inputs: Inputs) -> float:
    """An estimate of the terms in the longest sum within a node that has products."""
    # Attention's later inputs are tables of positions, of which it reads a few rows.
    arrays = [value for value in inputs[:7] if is_float(value) and value.ndim > 1 and value.size]
    if is_convolution(node) and len(arrays) > 1:
        return float(arrays[1].size / len(arrays[1]))
    lengths = [value.shape[-2] if "Attention" in node.op_type else max(value.shape[-2:]) for value in arrays]
    return float(max([64, *lengths]))
