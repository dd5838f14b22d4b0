"""Replaces the names and values in a case, as far as its fault survives that."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from gpuonnx.analysis.numerics.bounds import unit
from gpuonnx.analysis.numerics.metrics import is_numeric, mask_values, widened
from gpuonnx.errors import InputError
from gpuonnx.fixes.repro.case import ReproCase
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import Node, Origin
from gpuonnx.graph.values import Array, array_of, same

_DRAWS = 4
_LONGEST_PLAIN_ATTRIBUTE = 16
_WITH_DATA_ATTRIBUTES = ("Constant", "RegexFullMatch", "StringNormalizer", "TfIdfVectorizer", "Tokenizer")
_LIMITS = [
    2.0**31 - 1,
    2.0**31,
    2.0**63,
    *(float(ml_dtypes.finfo(t).max) for t in ("f2", "f4", "f8", ml_dtypes.bfloat16)),
]


def renamed(case: ReproCase) -> ReproCase:
    if any(node.bodies for node in case.nodes):
        raise InputError("A node with a subgraph or a function cannot be anonymized: its body holds names and weights.")
    made = [name for node in case.nodes for name in node.outputs if name]
    names = {"": ""} | {name: f"{'w' if name in case.constants else 'x'}{at}" for at, name in enumerate(case.given)}
    names |= {name: f"y{at}" for at, name in enumerate(made)}
    sizes: dict[str, str] = {}

    def size(given: int | str | None) -> int | str | None:
        return sizes.setdefault(given, f"d{len(sizes)}") if isinstance(given, str) else given

    return replace(
        case,
        nodes=[_renamed_node(node, f"node{at}", names) for at, node in enumerate(case.nodes)],
        given={names[name]: value for name, value in case.given.items()},
        constants=frozenset(names[name] for name in case.constants),
        outputs=[names[name] for name in case.outputs],
        declared={
            names[name]: replace(entry, name=names[name], shape=entry.shape and tuple(map(size, entry.shape)))
            for name, entry in case.declared.items()
            if name in names
        },
    )


def _renamed_node(node: Node, name: str, tensors: Mapping[str, str]) -> Node:
    inputs, outputs = (tuple(tensors[each] for each in names) for names in (node.inputs, node.outputs))
    source = {key: _without_text(attribute) for key, attribute in node.source.items()}
    return replace(node, name=name, inputs=inputs, outputs=outputs, source=source, origin=Origin())


def randomized(case: ReproCase, persists: Callable[[ReproCase], bool]) -> tuple[ReproCase, list[str]]:
    """The case with random data, and the names of the real data that had to stay."""
    private = [name for name in case.given if _is_data(case, name)]
    numeric = [name for name in private if is_numeric(case.given[name])]
    case, needed = _swapped(case, numeric, persists)
    attributes = [f"{node.name}.{key}" for node in case.nodes for key in node.attributes if _holds_data(node, key)]
    return case, [*needed, *(name for name in private if name not in numeric), *attributes]


def _swapped(case: ReproCase, names: list[str], persists: Callable[[ReproCase], bool]) -> tuple[ReproCase, list[str]]:
    """Randomize the tensors all at once, or else one by one. Also returns those whose real values the fault needs."""
    if names and (swapped := next(filter(persists, _swaps(case, names)), None)):
        return swapped, []
    if len(names) == 1:
        return case, names
    needed = []
    for name in names:
        case, kept = _swapped(case, [name], persists)
        needed += kept
    return case, needed


def private_settings(arguments: Mapping[str, Any], graph: Graph) -> list[str]:
    """The Session arguments in a script that may hold a file's name, or part of the name of a node or a tensor."""
    inner = (name for node in graph.all_nodes() for name in (node.name, *node.outputs))
    names = "\0".join([*inner, *graph.weights, *(given.name for given in graph.inputs)])

    def is_private(value: str) -> bool:
        words = re.findall(r"[^\s,:;()]*[^\s,:;()\d][^\s,:;()]*", value)
        return bool(re.search(r"[/\\]|\.[A-Za-z]", value)) or any(word in names for word in words)

    options, entries = (arguments.get(argument, {}).items() for argument in ("provider_options", "session_config"))
    found = [f"provider_options.{key}" for key, value in options if is_private(str(value))]
    found += [f"session_config.{key}" for key, value in entries if not value.isdecimal()]
    return found + ["custom_op_libraries"] * bool(arguments.get("custom_op_libraries"))


def _is_data(case: ReproCase, name: str) -> bool:
    """Whether a tensor is private data. Sizes, axes and round constants, such as an exponent, are not."""
    value = case.given[name]
    if not is_numeric(value) or not value.size:
        return bool(getattr(value, "size", 1))
    if name in case.parameters:
        largest = max(getattr(each, "size", 0) for each in case.given.values())
        return not all(_is_round(x) or (x.dtype.kind in "iu" and abs(int(x)) <= largest) for x in value.flat)
    return not (name in case.constants and value.size == 1 and _is_round(value.flat[0]))


def _is_round(number: np.generic) -> bool:
    """Whether it has one significant digit, or is at the end of its type's range."""
    if number.dtype.kind == "b" or not np.isfinite(number):
        return True
    exact = float(number)
    tolerance = 0 if "int" in number.dtype.name else unit(number.dtype) / 2
    return abs(float(f"{exact:.0e}") - exact) <= tolerance * abs(exact) or abs(exact) in _LIMITS


def _holds_data(node: Node, key: str) -> bool:
    """Attributes may hold weights and text too, as a tree ensemble's and a label encoder's do."""
    value = node.attributes[key]
    items = [item for part in (value if isinstance(value, list) else [value]) for item in np.ravel(part)]
    is_standard = node.domain in ("", "com.microsoft") and node.op_type not in _WITH_DATA_ATTRIBUTES
    if len(items) > _LONGEST_PLAIN_ATTRIBUTE:
        return True
    if is_standard and not isinstance(value, np.ndarray):
        return False
    if isinstance(value, float):  # ONNX stores it as a float32
        items = [np.float32(value)]
    return not all(isinstance(item, np.number | np.bool_) and _is_round(item) for item in items)


def _without_text(attribute: ir.Attr) -> ir.Attr:
    """The attribute without its doc string, and without its tensor's name and doc string."""
    value = ir.tensor(array_of(attribute.value)) if attribute.type == ir.AttributeType.TENSOR else attribute.value
    return ir.Attr(attribute.name, attribute.type, value)


def _swaps(case: ReproCase, names: list[str]) -> Iterator[ReproCase]:
    for draw in range(_DRAWS):
        random = np.random.default_rng([draw, *map(list(case.given).index, names)])
        swapped = {name: _other_than(case.given[name], random, draw) for name in names}
        if all(value is not None for value in swapped.values()):
            yield replace(case, given={**case.given, **swapped})


def _other_than(value: Array, random: np.random.Generator, draw: int) -> Array | None:
    """Random values that differ from the real ones, which a small tensor could equal by chance."""
    drawn = (_like(value, random, draw) for _ in range(_DRAWS))
    return next((other for other in drawn if not same(other, value)), None)


def _like(value: Array, random: np.random.Generator, draw: int) -> Array:
    """Random values of the same type. Floats: standard normal, then with the real mean and spread, then the range."""
    if value.dtype.kind == "b":
        return np.asarray(random.integers(2, size=value.shape), bool)
    if "int" in value.dtype.name:
        return _integers_like(value, random, draw)
    exact = widened(value)
    ordinary = exact[np.isfinite(exact) & ~mask_values(exact)]
    low, high = (_rough(ordinary.min()), _rough(ordinary.max())) if ordinary.size else (0, 0)
    if draw == 0 or not ordinary.size:
        values = random.standard_normal(value.shape)
    elif draw == 1 or low == high:
        mean = _rough(ordinary.mean())
        values = random.normal(mean, _rough(ordinary.std()) or abs(mean) / 10 or 1, value.shape)
    else:
        values = random.uniform(low, high, value.shape)
    if draw and ordinary.size < exact.size:
        values = _with_special_values(values, random.permutation(exact.reshape(-1)).reshape(value.shape))
    return np.asarray(values).astype(value.dtype)


def _with_special_values(values: Array, shuffled: Array) -> Array:
    """Copy the NaNs, infinities and masks of the shuffled real values. A mask is rounded to a power of ten."""
    is_generic = ~np.isfinite(shuffled) | np.isin(np.abs(shuffled), _LIMITS)
    special = np.where(is_generic, shuffled, np.sign(shuffled) * 10 ** np.floor(np.log10(np.abs(shuffled))))
    return np.where(np.isfinite(shuffled) & ~mask_values(shuffled), values, special)


def _integers_like(value: Array, random: np.random.Generator, draw: int) -> Array:
    """Only the number of bits is kept. Early draws stay within the real range, so that indices remain valid."""
    low, high, limits = int(value.min()), int(value.max()), ml_dtypes.iinfo(value.dtype)
    below, above = (1 << max(size, 0).bit_length() for size in (-low, high))
    if draw < _DRAWS // 2:
        first, last = draw if low > 0 else -(below // 2), above // 2
    else:
        first, last = (1 << low.bit_length() - 1) if low > 0 else 1 - below, above - 1
    first = max(first, int(limits.min))
    last = min(max(last, first + 1), int(limits.max))
    wide = np.int64 if limits.min else np.uint64
    return np.asarray(random.integers(first, last, value.shape, wide, endpoint=True)).astype(value.dtype)


def _rough(number: float) -> float:
    return float(f"{number:.2g}")
