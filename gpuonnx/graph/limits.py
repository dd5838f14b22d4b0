"""Limits on what a model may ask for. They are checked before anything large is allocated."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import psutil
from onnx import numpy_helper

from gpuonnx.errors import BeyondLimit, InvalidNode, ModelError
from gpuonnx.graph.io.from_ir import MAX_DEPTH
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import parameter_positions
from gpuonnx.graph.schema import inferred_outputs
from gpuonnx.graph.values import DType, Value, dtype_of, type_proto
from gpuonnx.text import shape_text

LARGEST_TENSOR = psutil.virtual_memory().total // 2  # in bytes
MAX_NODES = 1_000_000

_MAX_PARAMETER_SIZE = 128
# Their output is never larger than their inputs, and they are most of a model's nodes.
_NEVER_LARGER = frozenset(
    {"Cast", "Constant", "Identity", "Relu", "Reshape", "Shape", "Size", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)
_known: dict[Hashable, str] = {}


def excess(shape: Iterable[int], dtype: DType) -> str:
    """A message if a tensor of this shape exceeds the size limit, else ""."""
    size = math.prod(map(int, shape)) * dtype.itemsize
    if size <= LARGEST_TENSOR:
        return ""
    return (
        f"{dtype.name}{shape_text(shape)} would take {size:,} bytes, but the limit for a tensor is "
        f"{LARGEST_TENSOR:,}, half of this machine's memory"
    )


def output_excess(node: Node, outline: Callable[[int], Value], value: Callable[[int], Value]) -> str:
    """`excess` for the node's inferred outputs. `outline` gives an input's shape and dtype, `value` its contents."""
    if node.operator in _NEVER_LARGER or node.bodies or node.exit:
        return ""
    inputs = [outline(at) for at in range(len(node.inputs))]
    if not all(hasattr(given, "shape") for name, given in zip(node.inputs, inputs, strict=True) if name):
        return ""  # a sequence, or an optional that is empty
    small = (at for at in parameter_positions(node) if at < len(inputs) and inputs[at] is not None)
    parameters = {at: value(at) for at in small if math.prod(inputs[at].shape) <= _MAX_PARAMETER_SIZE}
    outlines = tuple(None if given is None else (given.dtype, given.shape) for given in inputs)
    key = hash(node.signature), outlines, tuple(array.tobytes() for array in parameters.values()), LARGEST_TENSOR
    if (found := _known.get(key)) is None:
        if len(_known) > 8192:
            _known.clear()
        found = _known[key] = _inferred_excess(node, outlines, parameters)
    return found and f"its output {found}"


def check_size_limits(node: Node, inputs: Sequence[Value]) -> None:
    if found := output_excess(node, inputs.__getitem__, inputs.__getitem__):
        raise BeyondLimit(found)


def _inferred_excess(node: Node, outlines: Sequence[Any], parameters: dict[int, Value]) -> str:
    types = [outline and type_proto(*outline) for outline in outlines]
    try:
        data = {at: numpy_helper.from_array(np.asarray(array)) for at, array in parameters.items()}
        outputs = [found.tensor_type for found in inferred_outputs(node, types, data)]
    except (InvalidNode, onnx.shape_inference.InferenceError):
        return ""  # running the node will say what is wrong with it
    sized = (([dim.dim_value for dim in found.shape.dim], found.elem_type) for found in outputs if found.elem_type)
    return next(filter(None, (excess(shape, dtype_of(element)) for shape, element in sized)), "")


def check_call_limits(model: ir.Model) -> None:
    """Limit the node count after inlining, which grows exponentially if each function calls the next twice."""
    sizes: dict[ir.Function, int] = {}

    def size(graph: ir.Graph, depth: int) -> int:
        total = 0
        for node in graph.all_nodes():
            function = model.functions.get(node.op_identifier())
            if function is not None and function not in sizes and depth <= MAX_DEPTH:
                sizes[function] = 0  # one that calls itself is refused for its depth
                sizes[function] = size(function.graph, depth + 1)
            total += 1 if function is None else 1 + sizes.get(function, 0)
        return total

    if (total := size(model.graph, 0)) > MAX_NODES:
        raise ModelError(f"With its functions' bodies the model has {total:,} nodes, but the limit is {MAX_NODES:,}.")
