"""Recognizes what a quantizer leaves in a graph, and the names that onnxruntime's gives to it."""

import re
from collections.abc import Iterable, Mapping

from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array

_QUANTIZED = re.compile("[Qq]uantize|Integer|^Q[A-Z]|NBits|Bnb4|Q4")


def is_quantized(node: Node) -> bool:
    """Whether it quantizes, dequantizes, or computes on quantized values."""
    return bool(_QUANTIZED.search(node.op_type))


def is_quantize(node: Node) -> bool:
    return node.op_type == "QuantizeLinear"


def is_dequantize(node: Node) -> bool:
    return node.op_type == "DequantizeLinear"


def is_quantized_on_load(node: Node) -> bool:
    """Whether onnxruntime quantizes this float node's weights when it finds it between two QDQ pairs."""
    return node.operator in ("Conv", "ConvTranspose", "Gemm")


def integer_form(tensor: str, weights: Mapping[str, Array]) -> tuple[str, float, int] | None:
    """For an integer tensor of the QOperator format: its float tensor's name, its scale and its zero point."""
    name = tensor.removesuffix("_quantized")
    scale, zero = weights.get(f"{name}_scale"), weights.get(f"{name}_zero_point")
    if name == tensor or scale is None or zero is None or scale.size != 1 or zero.size != 1:
        return None
    return name, float(scale.item()), int(zero.item())


def name_to_exclude(node: Node, replacements: Iterable[Node]) -> str:
    """The node's name for `nodes_to_exclude`. `quantize_dynamic` first turns a Gemm into a MatMul with a new name."""
    renamed = f"{node.name}_MatMul"
    is_renamed = node.operator == "Gemm" and any(other.name == f"{renamed}_quant" for other in replacements)
    return renamed if is_renamed else node.name
