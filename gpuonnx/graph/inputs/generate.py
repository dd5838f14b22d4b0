"""Generates seeded random inputs, based on how the model declares and uses them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.inputs import indices
from gpuonnx.graph.inputs.decoder import Axis, DecoderInputs, Lengths
from gpuonnx.graph.inputs.indices import KnownShapes, Use
from gpuonnx.graph.inputs.uses import KEEP_SHAPE, KEEP_VALUES, find_uses
from gpuonnx.graph.inputs.validate import require_shape
from gpuonnx.graph.limits import excess
from gpuonnx.graph.values import Array, Declared
from gpuonnx.text import listing, suggestion

_LENGTH = 16
_IMAGE_SIDE = 64  # survives the five halvings of common vision models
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
    decoder = DecoderInputs(graph)
    chosen, lengths = _choose_shapes(graph, dims or {}, shapes or {}, decoder)
    for name, shape in chosen.items():
        if found := excess(shape, np.dtype(np.float64)):  # the type that values are drawn in
            raise InputError(f"The input {name!r} cannot be generated: {found}.")
    random, known = np.random.default_rng(seed), KnownShapes(graph, chosen)
    try:
        decided = {name: decoder.value(name, shape, lengths) for name, shape in chosen.items()} if lengths else {}
        return {
            declared.name: np.asarray(_values(declared, decided.get(declared.name), known, random)).astype(
                declared.dtype
            )
            for declared in graph.required_inputs
        }
    except (MemoryError, ValueError) as error:
        raise InputError(f"The inputs do not fit in memory: {error}") from error


def _choose_shapes(
    graph: Graph, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]], decoder: DecoderInputs
) -> tuple[dict[str, tuple[int, ...]], Lengths | None]:
    """Each input's shape, and a decoder's lengths.

    A size comes from the caller, else from a weight or a length that it must match, else from a default.
    """
    inputs = {declared.name: declared for declared in graph.required_inputs}
    _check_overrides(inputs, dims, shapes)
    sizes = dict(dims)
    for name, shape in shapes.items():
        require_shape(inputs[name], tuple(shape))
        sizes |= {dim: shape[axis] for axis, dim in _named_axes(inputs[name])}
    for declared in inputs.values():
        for at, dim in _named_axes(declared):
            if size := _size_from_weights(graph, declared, at):
                sizes.setdefault(dim, size)

    def given(axis: Axis) -> int | None:
        if axis.input in shapes:
            return shapes[axis.input][axis.axis]
        return sizes.get(axis.label) if isinstance(axis.label, str) else axis.label

    try:
        lengths = decoder.lengths(given, shapes) if decoder else None
    except InputError:
        if dims or shapes:
            raise
        lengths = None  # the model's own sizes do not add up, so it only looks like a decoder
    for axis, size in decoder.sizes(lengths).items() if lengths else ():
        name, at, label = axis
        if isinstance(label, str):
            sizes.setdefault(label, size)
        if not isinstance(label, int) and (label not in dims or axis in decoder.total_axes):
            declared_shape = inputs[name].shape or ()
            inputs[name] = replace(inputs[name], shape=(*declared_shape[:at], size, *declared_shape[at + 1 :]))

    chosen = {name: tuple(shape) for name, shape in shapes.items()}
    for name, declared in inputs.items():
        if declared.dtype is None:
            raise InputError(f"The input {name!r} is not a plain tensor, so it cannot be generated. Pass feeds.")
        if name not in chosen:
            chosen[name] = _resolve_shape(graph, declared, sizes)
    return chosen, lengths


def _named_axes(declared: Declared) -> list[tuple[int, str]]:
    return [(axis, dim) for axis, dim in enumerate(declared.shape or ()) if isinstance(dim, str)]


def _check_overrides(
    inputs: Mapping[str, Declared], dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> None:
    dim_names = dict.fromkeys(dim for declared in inputs.values() for _, dim in _named_axes(declared))
    dim_names |= dict.fromkeys(part for dim in dim_names if "+" in dim for part in re.findall(r"[^\W\d]\w*", dim))
    _require_known("named dimension", dims, list(dim_names))
    _require_known("input", shapes, list(inputs))
    for name, given in [*((name, [size]) for name, size in dims.items()), *shapes.items()]:
        if not isinstance(given, Sequence) or not all(isinstance(n, int | np.integer) and n >= 0 for n in given):
            raise InputError(f"The sizes given for {name!r} must be whole numbers of at least 0, not {given!r}.")


def _require_known(kind: str, given: Mapping[str, object], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"The model has no {kind} {name!r}.{suggestion(name, known)} It has {listing(known)}.")


def _resolve_shape(graph: Graph, declared: Declared, sizes: dict[str, int]) -> tuple[int, ...]:
    """Fill in the open dimensions. Named ones are added to `sizes`, so that all inputs agree on them."""
    if declared.shape is None:
        problem = f"The input {declared.name!r} declares no shape"
        raise InputError(f"{problem}, so it cannot be generated. Pass feeds, or its shape.")
    shape, rank = [], len(declared.shape)
    for axis, dim in enumerate(declared.shape):
        if dim is None:
            dim = _size_from_weights(graph, declared, axis) or _default_size("", axis, rank)
        elif isinstance(dim, str) and dim not in sizes:
            sizes[dim] = _evaluated(dim, sizes) or _default_size(dim, axis, rank)
        shape.append(sizes[dim] if isinstance(dim, str) else dim)
    return tuple(shape)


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
    if not re.search(r"[+*/-]", expression) or "**" in expression:  # a huge power would hang
        return None
    dim = ir.SymbolicDim(expression)
    try:
        for name in dim.free_symbols():
            sizes.setdefault(name, _default_size(name, axis=1, rank=2))
        size = dim.evaluate(sizes)
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        return None
    return size if isinstance(size, int) and size > 0 else None


def _size_from_weights(graph: Graph, declared: Declared, axis: int) -> int | None:
    """The size that a weight forces on this axis, as a Conv's does on the channels."""
    rank = len(declared.shape or ())
    for node, at in find_uses(graph, declared.name, KEEP_SHAPE):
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


def _values(declared: Declared, decided: Array | None, known: KnownShapes, random: np.random.Generator) -> Array:
    """`decided` is the value that a decoder's lengths give it, if any."""
    assert declared.dtype is not None
    name, shape, kind = declared.name.lower(), known.inputs[declared.name], declared.dtype.kind
    uses = list(find_uses(known.graph, declared.name, KEEP_VALUES))
    if decided is not None:
        limits = indices.index_limits([(0, uses)], shape, known) if "position" in name else []
        return decided % min(limits) if limits else decided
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
    return _integers(declared, uses, known, random)


def _integers(declared: Declared, uses: list[Use], known: KnownShapes, random: np.random.Generator) -> Array:
    """Positions, indices or lengths where the input is used as such, and otherwise harmless numbers."""
    assert declared.dtype is not None
    graph, shape, bounds = known.graph, known.inputs[declared.name], np.iinfo(declared.dtype)
    shifted = [
        (shift, list(find_uses(graph, node.outputs[0], KEEP_VALUES)))
        for node, at in uses
        if (shift := indices.added_constant(node, at, graph))
    ]
    limits = indices.index_limits([(0, uses), *shifted], shape, known)
    if "position" in declared.name.lower() and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (min(limits, default=0) or shape[-1] or 1), shape)
    if limits:
        return indices.covering_indices(np.minimum(limits, bounds.max), shape, random)
    if (length := indices.length_limit(declared, uses, known)) is not None:
        return indices.covering_lengths(min(length, bounds.max), shape, random)
    if declared.dtype.itemsize == 1:
        return random.integers(bounds.min, bounds.max, shape, endpoint=True)
    return random.integers(1, 4, shape)  # safe as a divisor, a count or a size


def _padding_mask(shape: tuple[int, ...]) -> Array:
    """Ones, with the last quarter of each row padded, so that masking is exercised."""
    mask = np.ones(shape)
    if shape:
        mask[..., shape[-1] - shape[-1] // 4 :] = 0
    return mask
