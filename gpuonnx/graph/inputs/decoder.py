"""The relation between a decoder's generated inputs: its total length is that of the past plus the new tokens."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.inputs.uses import KEEP_VALUES, find_uses
from gpuonnx.graph.values import Array, Declared, Value

_GQA, _MHA, _FUSED = (f"com.microsoft::{name}" for name in ("GroupQueryAttention", "MultiHeadAttention", "Attention"))
# What an input holds, by the operator and the position that read it, or else by its name.
_ROLES_BY_USE = {
    "tokens": {(_FUSED, 0), *((operator, at) for operator in (_GQA, _MHA, "Attention") for at in range(3))},
    "cache": {(_GQA, 3), (_GQA, 4), (_MHA, 6), (_MHA, 7), (_FUSED, 4), ("Attention", 4), ("Attention", 5)},
    "bias": {(_GQA, 10), (_MHA, 5), (_FUSED, 5), ("Attention", 3)},
    "rotary": {(_GQA, 7), (_GQA, 8)},
    "last": {(_GQA, 5)},
    "total": {(_GQA, 6)},
    "past": {(_MHA, 8), (_FUSED, 6)},
    "new": {(_GQA, 16)},
    "positions": {(_GQA, 9)},
}
_ROLES_BY_NAME = {
    "other": r"encoder|cross",
    "flag": r"^use_cache_branch$",
    "last": r"^seqlens_k$",
    "total": r"^total_(seq\w*_)?len",
    "past": r"^past_(seq\w*_)?len",
    "cache": r"^past[._]?(key|value|\d|$)|(key|value|kv)_cache",
    "mask": r"(attention|attn|padding)_mask|^mask$",
    "positions": r"position",
    "tokens": r"input_ids|inputs?_embeds",
}
_DEFAULT = 16


class Axis(NamedTuple):
    input: str
    axis: int
    label: int | str | None  # as the model declares it


@dataclass(frozen=True)
class Lengths:
    new: int
    total: int
    cache: int  # the past, or the capacity of a cache that is updated in place

    @property
    def past(self) -> int:
        return self.total - self.new


class DecoderInputs:
    """Which axes and values of a model's inputs follow from its lengths. False for a model that is no decoder."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._inputs = [
            declared for declared in graph.required_inputs if declared.shape is not None and declared.dtype is not None
        ]
        self._grouped = [node for node in graph.all_nodes() if node.operator == _GQA]
        self._uses = {declared.name: list(find_uses(graph, declared.name, KEEP_VALUES)) for declared in self._inputs}
        self._has_encoder = any(declared.name.startswith("decoder_input") for declared in self._inputs)
        self._roles = {declared.name: self._role(declared) for declared in self._inputs}

    def __bool__(self) -> bool:
        return bool(self._new_axes and (self._cache_axes or self._grouped))

    def lengths(self, given: Callable[[Axis], int | None], shapes: Mapping[str, Sequence[int]]) -> Lengths:
        """Complete the lengths. `given` is an axis's size if the model or the caller fixes it; `shapes` are theirs."""
        # Exporters reuse labels. One that the mask shares with the tokens or the cache says nothing about the total.
        reused = {axis.label for axis in (*self._new_axes, *self._cache_axes) if isinstance(axis.label, str)}
        own = [axis for axis in self.total_axes if axis.label not in reused or axis.input in shapes]
        new, cache, total = (
            next((size for size in map(given, axes) if size is not None), None)
            for axes in (self._new_axes, self._cache_axes, own)
        )
        cache, limit = cache if self._cache_axes else 0, self._rotary_rows
        # onnxruntime's GroupQueryAttention continues a batch only one token at a time.
        is_batch = bool(self._grouped) and (given(self._axis(self._new_axes[0].input, 0)) or 1) > 1
        if new is None and total and cache is not None and total > cache and not self._is_in_place:
            new = total - cache
        elif new is None:
            room = min(_DEFAULT, total or _DEFAULT, limit or _DEFAULT, (self._is_in_place and cache) or _DEFAULT)
            new = 1 if self._takes_one_token or (is_batch and cache != 0) else room
        if total is None:
            is_prompt = any(axis.label == self._new_axes[0].label for axis in self.total_axes if axis.label)
            past = 0 if is_prompt or (is_batch and new > 1) else _DEFAULT
            total = past + new if cache is None else cache if self._is_in_place else cache + new
            total = max(min(total, limit or total), new)
        if total < new or (self._grouped and cache is not None and total > cache + new and not self._is_in_place):
            past_text = "" if cache is None else f"a past of {cache} and "
            raise InputError(f"A total length of {total} does not fit {past_text}{new} new tokens. It is their sum.")
        return Lengths(new, total, (total if self._is_in_place else total - new) if cache is None else cache)

    def sizes(self, lengths: Lengths) -> dict[Axis, int]:
        """The size of each axis that the lengths decide."""
        rotary = [self._axis(declared.name, 0) for declared in self._having("rotary")]
        return {
            **dict.fromkeys(self._new_axes, lengths.new),
            **dict.fromkeys(self._cache_axes, lengths.cache),
            **dict.fromkeys([*self.total_axes, *rotary], lengths.total),
        }

    def value(self, name: str, shape: tuple[int, ...], lengths: Lengths) -> Array | None:
        """The input's value, if the lengths decide it. The mask has no padding, so that it agrees with them."""
        role, total = self._roles.get(name, ""), lengths.total
        if role == "positions" and shape:
            return np.broadcast_to(np.arange(shape[-1]) + (lengths.past if shape[-1] <= lengths.new else 0), shape)
        scalars = {"last": total - 1, "total": total, "past": lengths.past, "new": lengths.new, "mask": 1}
        scalars["flag"] = lengths.past > 0
        return np.full(shape, scalars[role]) if role in scalars else None

    def with_value(self, feeds: Mapping[str, Value], name: str, value: Array) -> dict[str, Value]:
        """The feeds with one changed. Turning off a merged decoder's cache also takes the past out of the others."""
        changed = {**feeds, name: value}
        if not self or self._roles.get(name) != "flag" or value.any():
            return changed
        new = feeds[self._new_axes[0].input].shape[self._new_axes[0].axis]
        lengths = Lengths(new, new, 0)
        for axis, size in self.sizes(lengths).items():
            if not isinstance(axis.label, int):
                changed[axis.input] = np.take(changed[axis.input], np.arange(size), axis.axis)
        for each, old in changed.items():
            if (decided := self.value(each, np.shape(old), lengths)) is not None:
                changed[each] = decided.astype(old.dtype)
        return changed

    def _role(self, declared: Declared) -> str:
        name, shape = declared.name.lower(), declared.shape or ()
        used = {(node.operator, at) for node, at in self._uses[declared.name]}
        by_use = (role for role, uses in _ROLES_BY_USE.items() if not used.isdisjoint(uses))
        by_name = (role for role, pattern in _ROLES_BY_NAME.items() if re.search(pattern, name))
        named = next(by_name, "cache" if any(map(_is_past, shape)) and len(shape) > 2 else "")
        role = named if named in ("other", "mask") else next(by_use, named)
        if self._has_encoder and role in ("tokens", "mask") and "decoder" not in name:
            return "other"
        is_whole = declared.dtype is not None and declared.dtype.kind in "iu"
        least_rank = {"cache": 3, "tokens": 2, "mask": 2, "bias": 2, "rotary": 2}.get(role, 0)
        return role if len(shape) >= least_rank and (is_whole or least_rank or role == "flag") else ""

    def _having(self, *roles: str) -> list[Declared]:
        return [declared for declared in self._inputs if self._roles[declared.name] in roles]

    def _axis(self, name: str, axis: int) -> Axis:
        shape = self._graph.declared[name].shape or ()
        return Axis(name, axis % len(shape), shape[axis])

    @cached_property
    def _new_axes(self) -> list[Axis]:
        unknown = [declared for declared in self._having("") if len(declared.shape or ()) in (2, 3)]
        tokens = self._having("tokens") or unknown[:1]
        return [self._axis(declared.name, 2 if len(declared.shape or ()) == 4 else 1) for declared in tokens]

    @cached_property
    def _cache_axes(self) -> list[Axis]:
        return [
            self._axis(declared.name, next((at for at, dim in enumerate(declared.shape or ()) if _is_past(dim)), -2))
            for declared in self._having("cache")
        ]

    @cached_property
    def total_axes(self) -> list[Axis]:
        return [self._axis(declared.name, -1) for declared in self._having("mask", "bias")]

    @cached_property
    def _is_in_place(self) -> bool:
        """Whether the cache is a buffer of fixed capacity, which the new tokens are written into."""
        uses = [node for axis in self._cache_axes for node, _ in self._uses[axis.input]]
        if not self._cache_axes or any(node.operator == "Concat" for node in uses):
            return False
        label = self._cache_axes[0].label
        presents = [self._graph.declared.get(name) for node in self._grouped for name in node.outputs[1:2]]
        alike = [axis.label for axis in self.total_axes]
        alike += [dim for present in presents if present for dim in (present.shape or ())[2:3]]
        return (
            (label is not None and label in alike)
            or bool(re.search("max|total", str(label)))
            or any(node.attributes.get("past_present_share_buffer") for node in uses)
        )

    @cached_property
    def _takes_one_token(self) -> bool:
        """Whether a label such as "past_sequence_length + 1" says that it was exported for one token at a time."""
        declared = [*self._inputs, *self._graph.declared_outputs]
        labels = [str(dim) for each in declared for dim in each.shape or ()]
        logits = [each.shape for each in declared if each.name == "logits" and len(each.shape or ()) == 3]
        is_one = any(str(shape[1]) == "1" for shape in logits if shape)
        return is_one or any(re.fullmatch(r"past\w* ?\+ ?1", label) for label in labels)

    @cached_property
    def _rotary_rows(self) -> int | None:
        """The longest sequence that the rotary tables allow."""
        graph, tables = self._graph, [name for node in self._grouped for name in node.inputs[7:8]]
        shapes = (graph.constant_shape(name) or getattr(graph.declared.get(name), "shape", None) for name in tables)
        return min((shape[0] for shape in shapes if shape and isinstance(shape[0], int)), default=None)


def _is_past(dim: int | str | None) -> bool:
    return isinstance(dim, str) and "past" in dim.lower() and "+" not in dim
