"""Generated indices and lengths, which cover the axis that they refer to."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import onnx

from gpuonnx.graph.extract import sub_model
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import BaseGraph, Node
from gpuonnx.graph.values import Array, Declared

Use = tuple[Node, int]  # a node, and the position at which it reads a tensor
Shape = tuple[int | None, ...]

_MAX_SHAPE_CONSTANT = 128  # elements of a weight that shape inference may have to read
_LENGTH_NAME = re.compile("len(gth)?s?($|_)")
_TIME_NAME = re.compile("seq|len|time|token|frame|sample", re.IGNORECASE)
# By operator and position of its lengths, the attribute that gives the time axis of its first input.
_TIME_AXES = {("GRU", 4): "layout", ("LSTM", 4): "layout", ("RNN", 4): "layout", ("ReverseSequence", 1): "time_axis"}


class KnownShapes:
    """The shapes of a model's tensors once those of its inputs are chosen."""

    def __init__(self, graph: Graph, inputs: Mapping[str, tuple[int, ...]]) -> None:
        self.graph, self.inputs = graph, inputs

    def of(self, name: str) -> Shape | None:
        source = stored_source(self.graph, name)
        if (shape := self.inputs.get(source, self.graph.constant_shape(source))) is not None:
            return shape
        return self._inferred.get(name)

    @cached_property
    def _inferred(self) -> dict[str, Shape]:
        """Run ONNX's shape inference on a copy of the model whose large weights are inputs."""
        graph = self.graph
        dtypes = {declared.name: declared.dtype for declared in graph.required_inputs}
        given = {name: np.broadcast_to(np.zeros((), dtypes[name]), shape) for name, shape in self.inputs.items()}
        small = {name for name in graph.weights if np.prod(graph.weights.shape(name)) <= _MAX_SHAPE_CONSTANT}
        shapes = {}
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            model = sub_model(graph.nodes, {**graph.weights, **given}, small, [])
            for info in onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info:
                dims = info.type.tensor_type.shape.dim
                shapes[info.name] = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in dims)
        return shapes


def stored_source(graph: BaseGraph, name: str) -> str:
    """The stored weight behind a table that is converted as the model runs."""
    while (node := graph.producers.get(name)) and node.op_type in ("Cast", "DequantizeLinear", "Identity"):
        name = node.inputs[0]
    return name


def added_constant(node: Node, at: int, graph: Graph) -> int:
    """The positive integer that the node adds to its input, as models do to skip a padding row; else 0."""
    other = node.inputs[1 - at] if node.operator == "Add" else ""
    if graph.constant_shape(other) not in ((), (1,)):
        return 0
    value = np.asarray(
        graph.weights[other] if other in graph.weights else next(iter(graph.producers[other].attributes.values()))
    )
    return max(int(value.item()), 0) if value.dtype.kind in "iu" else 0


def index_limits(
    shifted_uses: Sequence[tuple[int, Sequence[Use]]], shape: tuple[int, ...], known: KnownShapes
) -> list[int]:
    """The size of the smallest axis that the tensor indexes, or one for each column. Empty if it is not an index.

    Each group of uses comes with the constant that is added to the tensor on its way there.
    """
    indexed = ((shift, _indexed(node, at, shape, known)) for shift, uses in shifted_uses for node, at in uses)
    found = [[max(size - shift, 1) for size in sizes] for shift, sizes in indexed if sizes]
    if len({len(limits) for limits in found}) > 1:
        return [min(map(min, found))]
    return [min(column) for column in zip(*found, strict=True)]


def _indexed(node: Node, at: int, shape: tuple[int, ...], known: KnownShapes) -> list[int]:
    """An axis of unknown size counts as 1, since only index 0 is sure to exist."""
    attributes = node.attributes
    if node.op_type == "EmbedLayerNormalization" and at in (0, 1, 8):  # of words, segments and positions
        return [_size(known.of(node.inputs[{0: 2, 1: 4, 8: 3}[at]]), 0)]
    if node.operator == "OneHot" and at == 0:
        depth = known.graph.weights.get(node.inputs[1])
        return [] if depth is None or depth.size != 1 else [max(int(depth.item()), 1)]
    if at == 1 and node.operator.endswith("Loss"):  # labels, of two classes or more
        return [max(_size(known.of(node.inputs[0]), 1), 2)]
    if at != 1 or not node.op_type.startswith(("Gather", "Scatter")):
        return []
    table = known.of(node.inputs[0])
    if not node.op_type.endswith("ND"):
        return [_size(table, attributes.get("gather_axis", attributes.get("axis", 0)))]
    first = attributes.get("batch_dims", 0)
    if shape and known.of(node.inputs[1]) == shape:
        return [_size(table, first + column) for column in range(shape[-1])]
    return [min((size or 1 for size in table or ()), default=1)]


def _size(shape: Shape | None, axis: int) -> int:
    return (shape[axis] or 1) if shape and -len(shape) <= axis < len(shape) else 1


def covering_indices(limits: Array, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Random indices below the limits, including the table's first and last rows."""
    indices = np.asarray(random.integers(0, limits if len(limits) > 1 else limits[0], shape))
    if len(rows := indices.reshape(-1, len(limits))) > 1:
        last, first = random.choice(len(rows), 2, replace=False)
        rows[last], rows[first] = limits - 1, 0
    return indices


def length_limit(declared: Declared, uses: Sequence[Use], known: KnownShapes) -> int | None:
    """The size of the axis whose lengths the input holds, by its use or else by its name. None if it holds none."""
    for node, at in uses:
        if attribute := _TIME_AXES.get((node.operator, at)):
            return _size(known.of(node.inputs[0]), node.attributes.get(attribute, 0))
    if not _LENGTH_NAME.search(declared.name.lower()):
        return None
    others = [
        other for other in known.graph.required_inputs if len(known.inputs[other.name]) > 1 and other is not declared
    ]
    if not others:
        return 1
    # As "audio_lengths" belongs to "audio".
    data = max(others, key=lambda other: len(os.path.commonprefix([other.name, declared.name])))  # noqa: RUF071
    sizes, dims = known.inputs[data.name], data.shape or known.inputs[data.name]
    batch = next((axis for axis, dim in enumerate(dims) if isinstance(dim, str) and dim in (declared.shape or ())), 0)

    def likelihood(axis: int) -> tuple[bool, bool]:
        dim = dims[axis]
        return isinstance(dim, str) and bool(_TIME_NAME.search(dim)), not isinstance(dim, int)

    return sizes[max((axis for axis in range(len(sizes)) if axis != batch), key=likelihood)]


def covering_lengths(length: int, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Random lengths. The first spans the whole axis, and the others may leave padding."""
    lengths = np.asarray(random.integers(min(length, 1), length, shape, endpoint=True))
    lengths.flat[:1] = length
    return lengths
