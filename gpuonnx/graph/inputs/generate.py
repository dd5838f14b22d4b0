"""Seeded inputs that suit a model, read from how it declares and uses them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Declared, Graph
from gpuonnx.graph.inputs.indices import (
    KnownShapes,
    added_constant,
    covering_indices,
    covering_lengths,
    index_limits,
    length_limit,
    stored_source,
)
from gpuonnx.graph.inputs.validate import require_shape
from gpuonnx.graph.limits import excess
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array
from gpuonnx.text import listing, suggestion

_LENGTH = 16
_IMAGE_SIDE = 64  # survives the five halvings of common vision models
_KEEP_SHAPE = frozenset({"Cast", "Identity", "Mul", "Div", "Add", "Sub", "Relu"})
_KEEP_VALUES = frozenset(
    {"Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"}
    | {"Gather", "Transpose", "Unsqueeze"}
)
_NEED_POSITIVE = frozenset({"Log", "Sqrt", "Pow"})


def generate_feeds(
    graph: Graph,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, Array]:
    """`dims` sets named dimensions, and `shapes` whole inputs."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"The seed is {seed!r}, but must be a whole number of at least 0.")
    chosen = _choose_shapes(graph, dims or {}, shapes or {})
    for name, shape in chosen.items():
        if found := excess(shape, np.dtype(np.float64)):  # the type that values are drawn in
            raise InputError(f"The input {name!r} cannot be generated: {found}.")
    random, known = np.random.default_rng(seed), KnownShapes(graph, chosen)
    try:
        return {
            declared.name: np.asarray(_values(graph, declared, known, random)).astype(declared.dtype)
            for declared in graph.required_inputs
        }
    except (MemoryError, ValueError) as error:
        raise InputError(f"The inputs do not fit in memory: {error}") from error


def _choose_shapes(
    graph: Graph, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    inputs = {declared.name: declared for declared in graph.required_inputs}
    names = dict.fromkeys(size for declared in inputs.values() for size in declared.shape or ())
    _require_known("named dimension", dims, [name for name in names if isinstance(name, str)])
    _require_known("input", shapes, list(inputs))
    for name, given in [*((name, [size]) for name, size in dims.items()), *shapes.items()]:
        if not isinstance(given, Sequence) or not all(isinstance(n, int | np.integer) and n >= 0 for n in given):
            raise InputError(f"The sizes given for {name!r} must be whole numbers of at least 0, not {given!r}.")

    sizes = dict(dims)
    for name, given in shapes.items():
        require_shape(inputs[name], tuple(given))
        sizes |= {dim: n for dim, n in zip(inputs[name].shape or (), given, strict=False) if isinstance(dim, str)}
    for declared in inputs.values():  # what a weight demands comes before any default
        for axis, dim in enumerate(declared.shape or ()):
            if isinstance(dim, str) and (demanded := _demanded_size(graph, declared, axis)):
                sizes.setdefault(dim, demanded)

    chosen = {name: tuple(given) for name, given in shapes.items()}
    for name, declared in inputs.items():
        if declared.dtype is None or (declared.shape is None and name not in chosen):
            lacking = "is not a plain tensor" if declared.dtype is None else "declares no shape"
            remedy = "feeds" if declared.dtype is None else "feeds, or its shape"
            raise InputError(f"The input {name!r} {lacking}, so it cannot be generated. Pass {remedy}.")
        if name not in chosen:
            chosen[name] = tuple(_size(graph, declared, axis, sizes) for axis in range(len(declared.shape or ())))
    return chosen


def _require_known(kind: str, given: Mapping[str, object], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"The model has no {kind} {name!r}.{suggestion(name, known)} It has {listing(known)}.")


def _size(graph: Graph, declared: Declared, axis: int, sizes: dict[str, int]) -> int:
    shape = declared.shape or ()
    dim = shape[axis]
    if isinstance(dim, int):
        return dim
    if dim is None:
        return _demanded_size(graph, declared, axis) or _default_size("", axis, len(shape))
    if dim not in sizes:
        sizes[dim] = _evaluated(dim, sizes) or _default_size(dim, axis, len(shape))
    return sizes[dim]


def _default_size(name: str, axis: int, rank: int) -> int:
    name = name.lower()
    if re.search("seq|len|time|token", name):
        return _LENGTH
    if "batch" in name or (axis == 0 and (rank > 1 or name in ("n", "b"))):
        return 1
    if "channel" in name:
        return 3
    return _IMAGE_SIDE if rank == 4 and re.fullmatch("|h|w|height|width", name) else _LENGTH


def _evaluated(expression: str, sizes: dict[str, int]) -> int | None:
    """The size of a dimension such as "past_length + length"."""
    if not re.search(r"[+*/-]", expression) or "**" in expression:  # a power can take for ever
        return None
    dim = ir.SymbolicDim(expression)
    try:
        for name in dim.free_symbols():
            sizes.setdefault(name, _default_size(name, axis=1, rank=2))
        size = dim.evaluate(sizes)
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        return None
    return size if isinstance(size, int) and size > 0 else None


def _uses(graph: Graph, name: str, through: frozenset[str]) -> Iterator[tuple[Node, int]]:
    """Each node and input position that the tensor reaches, also by way of the `through` operators."""
    pending, seen = [name], {name}
    while pending:
        name = pending.pop()
        for node in graph.consumers.get(name, ()):
            for body in node.bodies.values():
                for label in _labels_within(node, body, name):
                    yield from (
                        (replace(inner, inputs=_outer_names(node, body, inner)), at)
                        for inner, at in _uses(body, label, through)
                    )
            yield from ((node, at) for at, read in enumerate(node.inputs) if read == name)
            if node.operator in through and (node.inputs[0] == name or node.operator == "Concat"):
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def _labels_within(node: Node, body: Graph, name: str) -> list[str]:
    """What a body calls a tensor of the graph around it."""
    return [label for label, outer in _outer_tensors(node, body).items() if outer == name]


def _outer_tensors(node: Node, body: Graph) -> dict[str, str]:
    passed = zip((declared.name for declared in body.inputs), node.inputs if node.function else (), strict=False)
    return {**dict(zip(node.capture_labels, node.captures, strict=True)), **dict(passed), **body.hoisted}


def _outer_names(node: Node, body: Graph, inner: Node) -> tuple[str, ...]:
    """An inner node's inputs as the graph around it knows them. A converted weight stands for its source."""
    outer = _outer_tensors(node, body)
    return tuple(outer.get(stored_source(body, name), name) for name in inner.inputs)


def _demanded_size(graph: Graph, declared: Declared, axis: int) -> int | None:
    rank = len(declared.shape or ())
    for node, at in _uses(graph, declared.name, _KEEP_SHAPE):
        weight = graph.constant_shape(node.inputs[1]) if at == 0 and len(node.inputs) > 1 else None
        if not weight:
            continue
        if node.operator == "Conv" and axis == 1 and len(weight) > 1:
            return weight[1] * int(node.attributes.get("group", 1))
        if node.operator in ("ConvTranspose", "BatchNormalization") and axis == 1:
            return weight[0]
        if node.operator in ("MatMul", "Gemm") and axis == (0 if node.attributes.get("transA") else rank - 1):
            return weight[-1] if node.attributes.get("transB") else weight[-2:][0]
    return None


def _values(graph: Graph, declared: Declared, known: KnownShapes, random: np.random.Generator) -> Array:
    assert declared.dtype is not None
    name, shape, kind = declared.name.lower(), known.inputs[declared.name], declared.dtype.kind
    uses = list(_uses(graph, declared.name, _KEEP_VALUES))
    if kind == "O":
        return np.asarray(random.choice(["alpha", "beta", "gamma"], shape))
    if "mask" in name:
        return _padding_mask(shape)
    if kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if kind not in "iu":
        is_setting = len(shape) <= 1 and np.prod(shape) <= 4  # such as a temperature or a noise scale
        if is_setting or any(at == 0 and node.operator in _NEED_POSITIVE for node, at in uses):
            return random.uniform(0.5, 1.5, shape)
        return random.standard_normal(shape)

    shifted = [
        (shift, list(_uses(graph, node.outputs[0], _KEEP_VALUES)))
        for node, at in uses
        if (shift := added_constant(node, at, graph))
    ]
    limits = index_limits([(0, uses), *shifted], shape, known)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (min(limits, default=0) or shape[-1] or 1), shape)
    if limits:
        return covering_indices(np.minimum(limits, np.iinfo(declared.dtype).max), shape, random)
    if (length := length_limit(declared, uses, known)) is not None:
        return covering_lengths(min(length, np.iinfo(declared.dtype).max), shape, random)
    if declared.dtype.itemsize == 1:
        return random.integers(np.iinfo(declared.dtype).min, np.iinfo(declared.dtype).max, shape, endpoint=True)
    return random.integers(1, 4, shape)  # safe as a divisor, a count or a size


def _padding_mask(shape: tuple[int, ...]) -> Array:
    """Ones, with the last quarter of each row padded, so that masking is exercised."""
    mask = np.ones(shape)
    if shape:
        mask[..., shape[-1] - shape[-1] // 4 :] = 0
    return mask
