"""Checks a caller's feeds against the inputs that the model declares."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Declared, Graph
from gpuonnx.graph.values import FLOATS, Array, DType, Value, same
from gpuonnx.text import listing, shape_text, suggestion


def checked_feeds(graph: Graph, feeds: Any) -> dict[str, Value]:
    """The feeds as private copies of the declared dtypes. A model with one input takes a bare array."""
    required = [declared.name for declared in graph.required_inputs]
    if not isinstance(feeds, Mapping):
        if feeds is None or len(required) != 1:
            raise InputError(f"Feeds must map input names to arrays. The model needs {listing(required)}.")
        feeds = {required[0]: feeds}
    inputs = {declared.name: declared for declared in graph.inputs}
    for name in feeds:
        if name not in inputs:
            raise InputError(
                f"The model has no input {name!r}.{suggestion(name, inputs)} It needs {listing(required)}."
            )
    if missing := [name for name in required if name not in feeds]:
        raise InputError(f"The feeds lack {listing(missing)}, which the model needs.")
    return {name: _checked(inputs[name], value) for name, value in feeds.items()}


def _checked(declared: Declared, value: Any) -> Value:
    if declared.dtype is None:
        return _copied(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The input {declared.name!r} is not an array: {error}") from error
    require_shape(declared, array.shape)
    converted = _converted(declared.name, array, declared.dtype)
    if hasattr(value, "dtype") and array.dtype.name != declared.dtype.name and declared.dtype.kind != "O":
        notice = f"The input {declared.name!r} was converted from {array.dtype.name} to {declared.dtype.name}."
        warnings.warn(notice, stacklevel=2)
    return converted


def _copied(value: Any) -> Value:
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    return value if value is None or isinstance(value, dict) else np.array(value, order="C")


def require_shape(declared: Declared, shape: tuple[int, ...]) -> None:
    if not declared.allows(shape):
        raise InputError(
            f"The input {declared.name!r} has shape {shape_text(shape)}, "
            f"but the model needs {shape_text(declared.shape or ())}."
        )


def _converted(name: str, array: Array, dtype: DType) -> Array:
    if array.dtype.name == dtype.name:
        return np.array(array, dtype, order="C")
    if (array.dtype.kind in "OSU") != (dtype.kind == "O") or array.dtype.kind == "c":
        needed = "strings" if dtype.kind == "O" else dtype.name
        raise InputError(f"The input {name!r} holds {array.dtype.name}, but the model needs {needed}.")
    with np.errstate(all="ignore"):
        converted = np.array(array, order="C").astype(dtype)
        if dtype.kind == "O":
            return converted
        if dtype in FLOATS and array.dtype in FLOATS:
            intact = np.array_equal(np.isfinite(converted), np.isfinite(array))
        else:
            intact = same(converted.astype(array.dtype), array) and np.array_equal(converted < 0, array < 0)
    if not intact:
        raise InputError(
            f"The input {name!r} holds {array.dtype.name} values that the model's {dtype.name} cannot represent."
        )
    return converted
