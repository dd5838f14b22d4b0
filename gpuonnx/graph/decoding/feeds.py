"""The feeds of each step of a decoding loop: the new tokens, the mask, the positions and the cache."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpuonnx.errors import InputError
from gpuonnx.graph.decoding.wiring import Role, Wiring
from gpuonnx.graph.inputs.validate import as_array, checked_input
from gpuonnx.graph.values import Array, Declared, Value
from gpuonnx.text import count, shape_text

Cache = dict[str, Value]  # by the name of the input

_LENGTH = re.compile("seq|past|len|time", re.IGNORECASE)


class StepFeeds:
    """All that the provider and the CPU share. Each has a cache of its own."""

    def __init__(self, wiring: Wiring, rows: Sequence[Array], given: Mapping[str, Any], steps: int) -> None:
        """A given mask, positions or cache is that of the first step. Any other array stays the same."""
        self._wiring, self._batch, self.step = wiring, len(rows), 0
        if wiring.roles.get(Role.TOKENS) in given:
            raise InputError("The tokens are the first argument of decode, and cannot be in feeds too.")
        self._functions = {name: value for name, value in given.items() if callable(value)}
        if name := next((name for name in self._functions if name in wiring.cache), None):
            raise InputError(f"The cache {name!r} is fed back from the model. Give an array for its first value.")
        arrays = {name: value for name, value in given.items() if name not in self._functions}
        mask, positions = (arrays.pop(wiring.roles.get(role, ""), None) for role in (Role.MASK, Role.POSITIONS))
        self._constant = {name: checked_input(wiring.inputs[name], value) for name, value in arrays.items()}
        self._tokens, is_real = self._padded(rows)
        self.first_cache: Cache = {name: self._constant.pop(name, None) for name in wiring.cache}
        self._mask = self._first_mask(is_real, mask)
        self.first_cache = {name: self._empty(name) if x is None else x for name, x in self.first_cache.items()}
        self._positions = self._first_positions(positions)
        self._require_room(steps)

    def feeds(self) -> dict[str, Value]:
        """All inputs of the current step but the cache."""
        inputs, roles = self._wiring.inputs, self._wiring.roles
        given = dict(self._constant)
        for name, function in self._functions.items():
            try:
                value = function(self.step, self._tokens.copy())
            except Exception as error:
                raise InputError(f"The function for {name!r} raised {type(error).__name__}: {error}") from error
            given[name] = checked_input(inputs[name], value)
        filled = {name: self._filled(role, inputs[name], given) for role, name in roles.items() if name not in given}
        return filled | given

    def last_logits(self, logits: Value) -> Array | None:
        """Each row's logits for its next token, or None if the output has no such shape."""
        if not isinstance(logits, np.ndarray) or not logits.size or logits.ndim not in (1, 2, 3):
            return None
        width = self._tokens.shape[1]
        if logits.size // logits.shape[-1] not in (self._batch, self._batch * width):
            return None
        by_position = logits.reshape(self._batch, -1, logits.shape[-1])
        last = self._last_real() if by_position.shape[1] == width else 0
        return np.asarray(by_position[np.arange(self._batch), last])

    def advance(self, tokens: Array) -> None:
        """Go on to the next step, with one more token for each row."""
        new = tokens.reshape(-1, 1)
        position = self._positions[..., np.arange(self._batch), self._last_real()][..., None] + 1
        if self._wiring.cache:
            self._tokens, self._positions = new, position
        else:  # a model without a cache reads the whole text again
            self._tokens, self._positions = np.hstack([self._tokens, new]), np.append(self._positions, position, -1)
        self._mask = np.hstack([self._mask, np.ones_like(new)])
        self.step += 1

    def next_cache(self, cache: Cache, outputs: Mapping[str, Value]) -> Cache:
        """A merged decoder gives its encoder's keys and values only once, and empty tensors after that."""
        presents = {name: outputs[output] for name, output in self._wiring.cache.items()}
        return {name: x if getattr(x, "size", 1) else cache[name] for name, x in presents.items()}

    def _last_real(self) -> Array:
        """The position of each row's last token that is not padding, among the new ones."""
        width = self._tokens.shape[1]
        return np.asarray(width - 1 - np.argmax(self._mask[:, : -width - 1 : -1] != 0, axis=1))

    def _padded(self, rows: Sequence[Array]) -> tuple[Array, Array]:
        lengths, width = np.array([[len(row)] for row in rows]), max(map(len, rows))
        if lengths.min() < width and self._wiring.roles.keys().isdisjoint([Role.MASK, Role.LAST_POSITIONS]):
            raise InputError("The prompts differ in length, but the model has no attention_mask to hide padding.")
        is_real = (np.arange(width) if self._wiring.pads_right else np.arange(width)[::-1]) < lengths
        tokens = np.zeros(is_real.shape, np.int64)
        tokens[is_real] = np.concatenate(rows)
        return tokens, is_real.astype(np.int64)

    def _first_mask(self, is_real: Array, given: Any) -> Array:
        if given is None:
            return np.hstack([np.ones((self._batch, self._given_past()), np.int64), is_real])
        name = self._wiring.roles[Role.MASK]
        mask, width = np.atleast_2d(as_array(name, given)), is_real.shape[1]
        if mask.ndim != 2 or len(mask) != self._batch or mask.shape[1] < width or not np.isin(mask, (0, 1)).all():
            raise InputError(
                f"{name!r} is that of the prompt, and must hold 0 or 1 in the shape {shape_text(is_real.shape)}. "
                "For any other mask, give a function of the step and its input_ids."
            )
        if not is_real.all():
            raise InputError(f"Prompts that differ in length get a mask made for them. Pad them, or omit {name!r}.")
        if self._wiring.pads_right and (np.diff(mask.astype(int)) > 0).any():
            raise InputError(
                "The prompts are padded on the left, but GroupQueryAttention needs them padded on the right."
            )
        return mask.astype(np.int64)

    def _given_past(self) -> int:
        """The tokens in a cache that the user gave. One of zeros is an empty buffer."""
        for name, value in self.first_cache.items():
            axes = self._open_axes(self._wiring.inputs[name])
            if (
                isinstance(value, np.ndarray)
                and len(axes) == 1
                and value.any()
                and not re.search("encoder|cross", name)
            ):
                return int(value.shape[axes[0]])
        return 0

    def _first_positions(self, given: Any) -> Array:
        if given is None:
            return np.asarray(np.maximum(np.cumsum(self._mask, axis=1) - 1, 0)[:, -self._tokens.shape[1] :])
        name = self._wiring.roles[Role.POSITIONS]
        positions = np.atleast_2d(as_array(name, given))
        if positions.shape[-2:] != self._tokens.shape:
            raise InputError(
                f"{name!r} is that of the prompt, and must have its shape, {shape_text(self._tokens.shape)}."
            )
        return positions

    def _require_room(self, steps: int) -> None:
        """Fixed sizes must hold the last step too, and not fail after all the others."""
        width, total = self._tokens.shape[1], self._mask.shape[1] + steps - 1
        for role in (Role.TOKENS, Role.MASK):
            name = self._wiring.roles.get(role, "")
            size = _fixed_width(self._wiring.inputs[name]) if name and name not in self._functions else None
            if size is not None and role is Role.MASK and size < total:
                raise InputError(f"{name!r} holds {count(size, 'token')}, but the prompt and the steps need {total}.")
            widths = {width, *([1 if self._wiring.cache else total] if steps > 1 else [])}
            if size is not None and role is Role.TOKENS and widths != {size}:
                raise InputError(
                    f"{name!r} takes exactly {count(size, 'token')}, but decode gives it the prompt, of {width}, and "
                    f"then {'one at a time' if self._wiring.cache else 'the text so far'}."
                )

    def _filled(self, role: Role, declared: Declared, given: Mapping[str, Value]) -> Value:
        total, rank = self._mask.shape[1], None if declared.shape is None else len(declared.shape)
        past = total - self._tokens.shape[1]
        makers: dict[Role, Callable[[], Any]] = {
            Role.TOKENS: lambda: self._tokens,
            Role.MASK: lambda: np.pad(self._mask, [(0, 0), (0, (_fixed_width(declared) or total) - total)]),
            Role.POSITIONS: lambda: self._positions,
            Role.CACHE_POSITIONS: lambda: np.arange(past, total),
            Role.PAST_LENGTH: lambda: past,
            Role.TOTAL_LENGTH: lambda: total,
            Role.LAST_POSITIONS: lambda: self._mask.sum(axis=1) - 1,
            Role.USE_CACHE: lambda: past > 0,
            Role.KEPT_LOGITS: lambda: 1 if self._mask[:, -1].all() else total - past,
            Role.ENCODER_MASK: lambda: np.ones(_encoder_shape(declared.name, given), np.int64),
        }
        value = np.asarray(makers[role]())
        if role is Role.POSITIONS and rank == 3 and value.ndim == 2:  # the same for each rotary section
            sections = declared.shape and declared.shape[0]
            value = np.stack([value] * (sections if isinstance(sections, int) else 3))
        elif rank is not None and (value.ndim < 2 or (rank == 1 and self._batch == 1)):
            value = value.reshape([-1, *[1] * (rank - 1)] if rank else [])
        if not declared.allows(value.shape):
            raise InputError(
                f"decode would feed {declared.name!r} the shape {shape_text(value.shape)}, but the model needs "
                f"{shape_text(declared.shape or ())}. Change the batch, or give it in feeds, as a function of the step "
                "and its input_ids."
            )
        return checked_input(declared, value.tolist())

    def _known_size(self, declared: Declared, axis: int) -> int | None:
        shape, config = declared.shape or (), self._wiring.config
        size, names = shape[axis], [str(each).lower() for each in shape]
        if isinstance(size, int):
            return size
        if axis == next((at for at, name in enumerate(names) if "batch" in name), 0):
            return self._batch
        if len(shape) == 4 and axis in (1, 3) and not _LENGTH.search(names[axis]):
            found = config.get("num_key_value_heads" if axis == 1 else "head_size")
            return found if isinstance(found, int) and found > 0 else None
        return None

    def _open_axes(self, declared: Declared) -> list[int]:
        return [axis for axis in range(len(declared.shape or ())) if self._known_size(declared, axis) is None]

    def _empty(self, name: str) -> Value:
        """A cache with no tokens, or a buffer of zeros if its size is fixed."""
        declared = self._wiring.inputs[name]
        if declared.dtype is None or declared.shape is None or len(self._open_axes(declared)) > 1:
            known = "is not declared" if declared.shape is None else f"is {shape_text(declared.shape)}"
            raise InputError(
                f"decode cannot make an empty cache for {name!r}, whose shape {known}. Give one for each cache input "
                f"in feeds, such as feeds={{{name!r}: np.zeros((batch, heads, 0, head_size))}}."
            )
        shape = [self._known_size(declared, axis) or 0 for axis in range(len(declared.shape))]
        return checked_input(declared, np.zeros(shape, declared.dtype))


def _fixed_width(declared: Declared) -> int | None:
    size = declared.shape[-1] if declared.shape else None
    return size if isinstance(size, int) else None


def _encoder_shape(mask: str, given: Mapping[str, Value]) -> tuple[int, ...]:
    for name, value in given.items():
        if re.search("encoder|cross", name) and np.ndim(value) in (3, 4):
            return len(value), value.shape[-2]
    raise InputError(f"decode does not know the length of {mask!r}. Give it in feeds.")
