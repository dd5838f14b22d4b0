"""Reads feeds from a file or a test_data_set folder. Nothing is ever unpickled."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import safetensors
from google.protobuf.message import DecodeError

from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.file_formats import HEAD, SAFETENSORS, foreign_kind
from gpuonnx.graph.io.normalize import stored_array
from gpuonnx.graph.limits import excess
from gpuonnx.graph.values import Value
from gpuonnx.text import count, listing

_NUMPY = (b"PK", b"\x93NUMPY")
# safetensors.numpy has no bfloat16 or float8, in which language models' inputs are saved.
_SAFETENSORS_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IUF" for size in (1, 2, 4, 8)},
}


def read_feeds(path: Path, graph: Graph | None = None) -> Any:
    """Values by name, or one bare value. With the `graph`, those that are only numbered get its inputs' names."""
    try:
        return _folder(path, graph) if path.is_dir() else _file(path, graph)
    except OSError as error:
        raise InputError(f"Cannot read inputs from {path}: {error.strerror or error}.") from error
    except Exception as error:  # zipfile, zlib and numpy raise many exception types for a damaged file
        raise InputError(f"Cannot read inputs from {path}: {str(error).rstrip('.') or 'it is damaged'}.") from error


def _file(path: Path, graph: Graph | None) -> Any:
    with path.open("rb") as file:
        head = file.read(HEAD)
    suffix, kind = path.suffix.lower(), foreign_kind(head)
    if not head:
        raise ValueError("it is empty")
    if head.startswith(_NUMPY) and (suffix in (".npz", ".npy") or "NumPy" in kind) and "PyTorch" not in kind:
        return _numpy(path, graph)
    if kind == SAFETENSORS or (suffix == ".safetensors" and not kind):
        return _safetensors(path)
    if kind and not head.startswith(b"\x08"):
        raise ValueError(f"it is {kind}")
    if suffix == ".json":
        return json.loads(path.read_bytes(), object_pairs_hook=_unique)
    if suffix == ".pb":
        return _protos([path], graph)
    if suffix in (".npz", ".npy"):
        raise ValueError("it was not written by numpy.save or numpy.savez")
    raise ValueError("it must be .npz, .npy, .safetensors, .json, .pb or a test_data_set folder")


def _numpy(path: Path, graph: Graph | None) -> Any:
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"PK"):
            return _array(file)
        try:
            archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise ValueError("it is cut short, or damaged") from None
        named = {name.removesuffix(".npy"): _array(archive.open(name)) for name in archive.namelist()}
    is_numbered = list(named) == [f"arr_{at}" for at in range(len(named))]  # as numpy.savez(file, x, y) writes
    return _matched(list(named), list(named.values()), graph) if is_numbered else named


def _safetensors(path: Path) -> dict[str, Value]:
    named = {}
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        if tensor["dtype"] not in _SAFETENSORS_DTYPES:
            raise ValueError(f"its tensor {name!r} has the unsupported dtype {tensor['dtype']}")
        named[name] = np.frombuffer(tensor["data"], _SAFETENSORS_DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
    return named


def _array(file: Any) -> Value:
    npy = np.lib.format
    shape, _, dtype = (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never opened. Save plain arrays, each by name")
    if found := excess(shape, dtype):
        raise ValueError(f"its {found}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in pairs:
        if name in named:
            raise ValueError(f"it gives {name!r} twice")
        named[name] = value
    return named


def _folder(folder: Path, graph: Graph | None) -> Any:
    matches = (re.fullmatch(r"input_(\d+)\.pb", path.name, re.IGNORECASE) for path in folder.iterdir())
    numbered = sorted((int(match[1]), folder / match[0]) for match in matches if match)
    if not numbered:
        sets = sorted(path.name for path in folder.glob("test_data_set*"))
        raise ValueError(f"it holds no input_0.pb{f'. Choose among its folders {listing(sets)}' if sets else ''}")
    if missing := set(range(len(numbered))) - {number for number, _ in numbered}:
        raise ValueError(f"it lacks input_{min(missing)}.pb")
    return _protos([path for _, path in numbered], graph)


def _protos(paths: list[Path], graph: Graph | None) -> dict[str, Value]:
    """Read .pb files. Only the model says whether a file holds a tensor, a sequence or an optional."""
    inputs = graph.model.graph.inputs if graph and graph.model else []
    types = [type(value.type) for value in inputs if value.const_value is None]
    kinds: dict[type, Any] = {ir.SequenceType: onnx.SequenceProto, ir.OptionalType: onnx.OptionalProto}
    protos = []
    for path, declared in zip(paths, [*types, *[ir.TensorType] * len(paths)], strict=False):
        try:
            protos.append(kinds.get(declared, onnx.TensorProto).FromString(path.read_bytes()))
        except DecodeError:
            raise ValueError(f"{path.name} is not an ONNX tensor, or is cut short") from None
    return _matched([proto.name for proto in protos], list(map(_value, protos)), graph)


def _value(proto: Any) -> Value:
    if isinstance(proto, onnx.SequenceProto):
        return list(map(_value, [*proto.tensor_values, *proto.sequence_values]))
    if isinstance(proto, onnx.OptionalProto):
        return next((_value(getattr(proto, f)) for f in ("tensor_value", "sequence_value") if proto.HasField(f)), None)
    return stored_array(proto)


def _matched(names: list[str], values: list[Value], graph: Graph | None) -> dict[str, Value]:
    """Match values to inputs by name if the model has any of the names, and otherwise by position."""
    if graph is None or any(declared.name in names for declared in graph.inputs):
        return _unique(list(zip(names, values, strict=True)))
    required = [declared.name for declared in graph.required_inputs]
    if len(values) != len(required):
        raise ValueError(f"it holds {count(len(values), 'tensor')}, but the model needs {listing(required)}")
    return dict(zip(required, values, strict=True))
