"""Tensors that another program wrote, and how they map to the model's tensors."""

import os
import re
import urllib.parse
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.values import Array, DType, Value, is_beyond_numpy, same

_PROTOS = (".pb", ".tensorproto")

Loaders = dict[str, Callable[[], Value]]


def folder_loaders(folder: Path) -> Loaders:
    """By each file's path within the folder, without its suffix; or by the name that a .pb file holds."""
    loaders: Loaders = {}
    files: dict[str, Path] = {}
    for path in sorted(Path(root, name) for root, _, names in os.walk(folder) for name in names):
        if path.suffix.lower() not in (".npy", *_PROTOS) or path.name.startswith("._"):  # the latter are macOS's
            continue
        name = path.relative_to(folder).with_suffix("").as_posix()
        if path.suffix.lower() in _PROTOS:
            name = _proto(path).name or name
        if files.setdefault(name, path) != path:
            raise InputError(f"{files[name]} and {path} are both the tensor {name!r}. Give the folder of one run.")
        loaders[name] = partial(_read, path)
    if not loaders:
        raise InputError(f"The folder {folder} holds no .npy or .pb file.")
    return loaders


def mapping_loaders(tensors: Mapping[Any, Any]) -> Loaders:
    return {str(name): partial(_converted, tensors, name) for name in tensors}


def _converted(tensors: Mapping[Any, Any], name: Any) -> Value:
    value = tensors[name]
    is_sequence = isinstance(value, list) and all(isinstance(item, np.ndarray | dict) for item in value)
    try:
        return value if is_sequence or value is None or isinstance(value, dict) else _native(np.asarray(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The tensor {name!r} is not an array: {error}") from error


def _proto(path: Path) -> onnx.TensorProto:
    try:
        proto = onnx.TensorProto.FromString(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except DecodeError as error:
        raise InputError(f"{path} is not an ONNX tensor, or is cut short.") from error
    if not proto.data_type or not isinstance(proto.name, str):
        raise InputError(f"{path} is not an ONNX tensor.")
    if proto.data_location == proto.EXTERNAL:
        raise InputError(f"{path} refers to another file for its data. Write the data into it.")
    return proto


def _read(path: Path) -> Array:
    proto = _proto(path) if path.suffix.lower() in _PROTOS else None
    try:
        if proto is not None:
            return onnx.numpy_helper.to_array(proto)
        # Mapping it first checks the header's shape against the file's size.
        return _native(np.array(np.lib.format.open_memmap(path, "r")))
    except Exception as error:  # numpy and onnx refuse a file with any exception they like
        raise InputError(f"Cannot read the tensor in {path}: {getattr(error, 'strerror', None) or error}") from error


def _native(array: Array) -> Array:
    if array.dtype.kind in "SU":
        return (np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array).astype(object)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def model_names(labels: Collection[str], names: Collection[str], graph: Graph) -> dict[str, str]:
    """The model's name for each label that has exactly one. A name may hold characters that a file's cannot."""
    positions = {
        f"{kind}_{at}": declared.name
        for kind, listed in (("input", graph.required_inputs), ("output", graph.declared_outputs))
        for at, declared in enumerate(listed)
    }
    spellings: list[Callable[[str], str]] = [str, urllib.parse.unquote, _plain, lambda name: _plain(name).lower()]
    found: dict[str, str] = {}
    for spell in spellings:
        taken = set(found.values())
        known = _grouped([name for name in names if name not in taken], str if spell is spellings[1] else spell)
        for key, same_labels in _grouped([label for label in labels if label not in found], spell).items():
            if len(same_labels) == len(known.get(key, ())) == 1:
                found[same_labels[0]] = known[key][0]
    rest = [label for label in labels if label not in found and label in positions]
    return found | {label: positions[label] for label in rest if positions[label] not in found.values()}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _grouped(names: Sequence[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return groups


def restored(value: Value, dtype: DType | None, shape: Sequence[int] | None) -> Value:
    """Restore the dtype and shape that the other program could not write. No value is changed."""
    if not isinstance(value, np.ndarray):
        return value
    if dtype is not None and value.dtype != dtype and "O" not in (dtype.kind, value.dtype.kind):
        is_raw = value.dtype.kind in "uV" and not is_beyond_numpy(value.dtype) and value.itemsize == dtype.itemsize
        if is_raw and (dtype == np.float16 or is_beyond_numpy(dtype)):
            value = value.view(dtype)
        elif value.dtype.kind in "biuf":
            with np.errstate(all="ignore"):
                narrow = value.astype(dtype)
                value = narrow if same(narrow.astype(value.dtype), value) else value
    is_flat = shape is not None and value.ndim == 1 and value.size == np.prod(shape)
    return value.reshape(shape) if is_flat else value


class DumpedTensors(Mapping[str, Value]):
    """Each tensor is read when it is asked for."""

    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders

    def __getitem__(self, name: str) -> Value:
        return self._loaders[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)
