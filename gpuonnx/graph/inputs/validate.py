"""Checks a caller's feeds, or several samples of them, against the inputs that the model declares."""

import os
import warnings
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from gpuonnx.errors import InputError
from gpuonnx.files_in_use import INPUT
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.inputs.read import read_feeds
from gpuonnx.graph.io.normalize import stored_array
from gpuonnx.graph.limits import excess
from gpuonnx.graph.values import FLOATS, Array, Declared, DType, Value, is_beyond_numpy, same
from gpuonnx.text import listing, shape_text, suggestion


def checked_feeds(graph: Graph, feeds: Any) -> dict[str, Value]:
    """The feeds as private copies of the declared dtypes."""
    feeds = _by_name(graph, feeds)
    required = [declared.name for declared in graph.required_inputs]
    inputs = {declared.name: declared for declared in graph.inputs}
    for name in feeds:
        if name not in inputs:
            near = suggestion(name, [known for known in inputs if known not in feeds])
            raise InputError(f"The model has no input {name!r}.{near} It needs {listing(required)}.")
    if missing := [name for name in required if name not in feeds]:
        raise InputError(f"The feeds lack {listing(missing)}, which the model needs.")
    return {name: checked_input(inputs[name], feeds[name]) for name in feeds}


def feeds_by_name(graph: Graph, feeds: Any) -> Mapping[str, Any]:
    """Some of the inputs, unchecked: None, a mapping, or the path of a file that names them."""
    if isinstance(feeds, str | os.PathLike):
        path, feeds = feeds, read_feeds(Path(feeds))
        graph.files.add(path, INPUT)
    if not (feeds is None or isinstance(feeds, Mapping)):
        raise InputError("feeds must map input names to values, or be the path of a file that does, such as an .npz.")
    return feeds or {}


def _by_name(graph: Graph, feeds: Any) -> Mapping[str, Any]:
    required = graph.required_inputs
    names = [declared.name for declared in required]
    takes_text = len(required) == 1 and required[0].dtype == object
    if isinstance(feeds, os.PathLike) or (isinstance(feeds, str) and not takes_text):
        path, feeds = feeds, read_feeds(Path(feeds), graph)
        graph.files.add(path, INPUT)
    if isinstance(feeds, Mapping):
        return feeds
    if feeds is None and not names:
        return {}
    if feeds is not None and len(names) == 1:
        return {names[0]: _unwrapped(required[0], feeds)}
    if isinstance(feeds, list | tuple) and len(feeds) == len(names):
        return dict(zip(names, feeds, strict=True))
    raise InputError(f"Feeds must map input names to arrays, or list them in order. The model needs {listing(names)}.")


def _unwrapped(declared: Declared, feeds: Any) -> Any:
    """`[x]` lists the only input, unless x is one row of it."""
    is_listed = isinstance(feeds, list | tuple) and len(feeds) == 1 and hasattr(feeds[0], "shape")
    return feeds[0] if is_listed and declared.dtype is not None and declared.allows(feeds[0].shape) else feeds


def checked_input(declared: Declared, value: Any) -> Value:
    if declared.dtype is None:
        return _copied(declared.name, value)
    array, dtype = as_array(declared.name, value), declared.dtype
    is_plain = isinstance(value, int | float | str | list | tuple)  # no dtype, so no conversion warning
    if is_plain and not array.ndim and not declared.allows(()) and declared.allows((1,)):
        array = array.reshape(1)
    require_shape(declared, array.shape)
    if found := excess(array.shape, dtype):
        raise InputError(f"The input {declared.name!r} of {found}.")
    if is_beyond_numpy(dtype) and array.dtype == np.dtype(f"V{dtype.itemsize}"):  # as numpy saves bfloat16
        array = array.view(dtype)
    converted = _converted(declared.name, array, dtype)
    if not is_plain and array.dtype.name != dtype.name and dtype.kind != "O":
        notice = f"The input {declared.name!r} was converted from {array.dtype.name} to {dtype.name}."
        warnings.warn(notice, stacklevel=2)
    return converted


def as_array(name: str, value: Any) -> Array:
    if value is None or isinstance(value, Mapping | set):
        raise InputError(f"The input {name!r} is {'None' if value is None else type(value).__name__}, not an array.")
    try:
        if isinstance(value, onnx.TensorProto):
            return stored_array(value)
        if hasattr(value, "detach"):  # torch's numpy() refuses bfloat16 and tensors that require gradients
            value = value.detach().cpu()
            if str(value.dtype) == "torch.bfloat16":
                return np.asarray(value.float().numpy(force=True)).astype("bfloat16")
            return np.asarray(value.numpy(force=True))
        return np.asarray(value.numpy() if hasattr(value, "numpy") and not hasattr(value, "__array__") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The input {name!r} is not an array: {error}") from error


def _copied(name: str, value: Any) -> Value:
    """A sequence, a map, an optional, or a tensor of no declared type."""
    if isinstance(value, list | tuple):
        return [_copied(name, item) for item in value]
    if value is None or isinstance(value, Mapping):
        return value if value is None else dict(value)
    array = as_array(name, value)
    return _converted(name, array, np.dtype(object) if array.dtype.kind in "OSUT" else array.dtype.newbyteorder("="))


def require_shape(declared: Declared, shape: tuple[int, ...]) -> None:
    if declared.allows(shape):
        return
    wanted = declared.shape or ()
    if len(shape) != len(wanted):
        why = f"its rank is {len(shape)}, not {len(wanted)}"
    else:
        axis = next(at for at, size in enumerate(wanted) if isinstance(size, int) and size != shape[at])
        why = f"axis {axis} is {shape[axis]}, not {wanted[axis]}"
    raise InputError(
        f"The input {declared.name!r} has shape {shape_text(shape)}, but the model needs {shape_text(wanted)}: {why}."
    )


def _converted(name: str, array: Array, dtype: DType) -> Array:
    if dtype.kind == "O":
        return _strings(name, array)
    if array.dtype.kind == "O":  # as pandas gives; or a list that holds None, or an integer beyond 64 bits
        array = as_array(name, array.tolist()).reshape(array.shape) if all(map(np.isscalar, array.flat)) else array
    is_numeric = array.dtype.kind in "biuf" or is_beyond_numpy(array.dtype) or array.dtype.kind == dtype.kind == "c"
    if not is_numeric:
        held = {"O": "values that are not 64-bit numbers", "U": "text", "S": "text"}.get(array.dtype.kind)
        raise InputError(f"The input {name!r} holds {held or array.dtype.name}, but the model needs {dtype.name}.")
    if array.dtype.name == dtype.name:
        return np.array(array, dtype, order="C")
    with np.errstate(all="ignore"):
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        # numpy has no direct cast between some of the small types.
        source = array.astype(np.float32) if is_beyond_numpy(array.dtype) else array
        converted = source.astype(dtype, order="C")
        if _is_inexact(dtype) and _is_inexact(array.dtype):
            intact = np.array_equal(np.isfinite(converted), np.isfinite(source))
        else:
            back = (converted.real if dtype.kind == "c" else converted).astype(source.dtype)
            intact = same(back, source) and np.array_equal(converted < 0, source < 0)
    if not intact:
        raise InputError(
            f"The input {name!r} holds {array.dtype.name} values that the model's {dtype.name} cannot represent."
        )
    return converted


def _is_inexact(dtype: DType) -> bool:
    return dtype in FLOATS or dtype.kind in "fc" or dtype.name.startswith("float")


def _strings(name: str, array: Array) -> Array:
    items = array.astype(object).ravel()
    if not all(isinstance(item, str | bytes) for item in items):
        raise InputError(f"The input {name!r} holds {array.dtype.name}, but the model needs strings.")
    try:
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in items]
    except UnicodeDecodeError as error:
        raise InputError(f"The input {name!r} holds bytes that are not UTF-8.") from error
    return np.array(texts, object).reshape(array.shape)


def are_samples(graph: Graph, feeds: Any) -> bool:
    """Whether it is a list of feeds. A list of maps may also be the value of a model's only input."""
    if not (isinstance(feeds, list | tuple) and feeds and all(isinstance(each, Mapping) for each in feeds)):
        return False
    inputs = graph.required_inputs
    return len(inputs) != 1 or inputs[0].dtype is not None or all(inputs[0].name in each for each in feeds)


def named_samples(graph: Graph, feeds: Any, samples: Any, seed: int) -> dict[int | str, tuple[Any, int]]:
    """Each sample's feeds, or None and a seed to generate them from. All are checked before any is run."""
    if feeds is not None and samples is not None:
        raise InputError("feeds and samples cannot both be given. Make the feeds one of the samples.")
    samples = feeds if samples is None else samples
    named: dict[int | str, tuple[Any, int]]
    if isinstance(samples, Integral) and not isinstance(samples, bool):
        named = {f"seed {each}": (None, each) for each in range(seed, seed + int(samples))}
    elif isinstance(samples, Iterable) and not isinstance(samples, str | bytes):
        named = {key: (checked, seed) for key, checked in _checked_samples(graph, samples).items()}
    else:
        raise InputError(
            f"samples is {samples!r}, but must be a list of feeds, a mapping of names to feeds, "
            "or the number of samples to generate."
        )
    if not named:
        raise InputError("There must be at least one sample.")
    return named


def _checked_samples(graph: Graph, samples: Iterable[Any]) -> dict[int | str, dict[str, Value]]:
    if isinstance(samples, Mapping) and samples:
        inputs = {declared.name for declared in graph.inputs}
        if all(name in inputs and not isinstance(given, Mapping) for name, given in samples.items()):
            raise InputError("samples holds the feeds of one run. Give a list of feeds, or map a name to each.")
    checked = {}
    for name, given in samples.items() if isinstance(samples, Mapping) else enumerate(samples):
        key = int(name) if isinstance(name, Integral) else str(name)
        if key in checked:
            raise InputError(f"Two samples are called {key!r}.")
        try:
            checked[key] = checked_feeds(graph, given)
        except InputError as error:
            raise InputError(f"Sample {key!r}: {error}") from error
    return checked
