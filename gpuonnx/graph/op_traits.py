"""What nodes and inputs are for: data, shape arithmetic or random draws."""

import math
from collections.abc import Sequence

import numpy as np

from gpuonnx.graph.node import BaseGraph, Node
from gpuonnx.graph.values import Value

# Operators that read their input's shape and none of its values.
SHAPE_OPS = frozenset({"Shape", "Size"})
# They read a few values of what may be a model's largest weight, so do not copy or upcast that weight for them.
GATHER_OPS = frozenset({"Gather", "GatherElements", "GatherND"})

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
# Positions of inputs that set an output's shape or layout, and are not data.
PARAMETERS: dict[str, tuple[int, ...]] = {
    **{f"Reduce{kind}": (1,) for kind in _REDUCTIONS.split()},
    **dict.fromkeys(["AffineGrid", "CenterCropPad", "CumProd", "CumSum", "Expand", "OneHot"], (1,)),
    **dict.fromkeys(["Reshape", "Split", "Squeeze", "Tile", "TopK", "Trilu", "Unsqueeze", "Upsample"], (1,)),
    **dict.fromkeys(["BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"], (0,)),
    "Col2Im": (1, 2),
    "DFT": (1, 2),
    "Dropout": (1, 2),
    "Loop": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "STFT": (1, 3),
}
# Their output can be far larger than their inputs, so it is data even if made from sizes alone.
GENERATORS = frozenset(
    {"AffineGrid", "ConstantOfShape", "Expand", "OneHot", "Pad", "Range", "Resize", "Tile"}
    | {"BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"}
)
# Elementwise operators that broadcast their inputs.
BROADCASTING = frozenset(
    {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "PRelu", "Max", "Min", "Mean", "Sum", "Where", "And", "Or", "Xor"}
    | {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
)
_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_MAX_SHAPE_SIZE = 16


def parameter_positions(node: Node) -> tuple[int, ...]:
    return PARAMETERS.get(node.operator, ())


def host_nodes(graph: BaseGraph) -> set[Node]:
    """The constants and shape arithmetic: no value of the model's data reaches any of them."""
    independent = _independent_of_data(graph)
    host = {node for node in graph.nodes if node.operator in SHAPE_OPS or node.operator == "Constant"}

    sizes: set[str] = set()
    for node in independent:
        if node.operator in SHAPE_OPS or _is_arithmetic_on_sizes(node, sizes, graph):
            host.add(node)
            sizes.update(node.outputs)

    parameters = {
        node.inputs[at] for node in graph.nodes for at in parameter_positions(node) if at < len(node.inputs)
    } - {""}
    for node in reversed(independent):
        if node.operator not in SHAPE_OPS and not parameters.isdisjoint(node.outputs):
            host.add(node)
            parameters.update(filter(None, node.reads))
    return host


def _independent_of_data(graph: BaseGraph) -> list[Node]:
    known = {"", *graph.weights}
    found = []
    for node in graph.nodes:
        is_standard = not node.domain and not node.function
        if node.operator in SHAPE_OPS or (is_standard and known.issuperset(node.reads) and not is_random(node)):
            found.append(node)
            known.update(node.outputs)
    return found


def _is_arithmetic_on_sizes(node: Node, sizes: set[str], graph: BaseGraph) -> bool:
    if node.operator in GENERATORS or node.bodies or sizes.isdisjoint(node.reads):
        return False
    others = [graph.constant_shape(name) for name in node.reads if name and name not in sizes]
    return all(shape is not None and len(shape) <= 1 and math.prod(shape) <= _MAX_SHAPE_SIZE for shape in others)


def is_random(node: Node, inputs: Sequence[Value] = ()) -> bool:
    """Whether two runs of the node on these inputs may differ."""
    if node.operator == "Dropout":
        ratio, is_training = (*inputs[1:], None, None)[:2]
        return is_training is not None and bool(np.any(is_training)) and (ratio is None or bool(np.any(ratio)))
    inner = (inner for body in node.bodies.values() for inner in body.all_nodes())
    return any(each.operator in _RANDOM for each in (node, *inner))
