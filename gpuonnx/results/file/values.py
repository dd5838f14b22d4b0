"""Converts tensors, sequences and maps to and from index entries."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import ml_dtypes  # noqa: F401  (registers its dtype names with numpy)
import msgspec
import numpy as np

from gpuonnx.errors import FileError
from gpuonnx.graph.values import Array, DType, Value, describe
from gpuonnx.results.file import schema
from gpuonnx.results.file.archive import Reader, Writer
from gpuonnx.text import shape_text

_NUMERIC = """
    bool int2 int4 int8 int16 int32 int64 uint2 uint4 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
    float4_e2m1fn float6_e2m3fn float6_e3m2fn float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    float8_e8m0fnu complex64 complex128
"""
DTYPES: dict[str, DType] = {name: np.dtype(name) for name in _NUMERIC.split()} | {"string": np.dtype(object)}


def dtype_name(dtype: DType) -> str:
    name = "string" if dtype.kind in "OSU" else dtype.name
    if name not in DTYPES:
        raise FileError(f"A tensor of {name} cannot be saved: ONNX has no such type.")
    return name


def write_value(writer: Writer, value: Value) -> schema.Value:
    if value is None:
        return None
    if isinstance(value, list | tuple):
        return schema.SequenceEntry([write_value(writer, item) for item in value])
    if isinstance(value, dict):
        return schema.MapEntry(*(write_tensor(writer, _column(list(part))) for part in (value, value.values())))
    return write_tensor(writer, np.asarray(value))


def _column(items: list[Any]) -> Array:
    return np.array(items, object if any(isinstance(item, str | bytes) for item in items) else None)


def write_tensor(writer: Writer, array: Array) -> schema.TensorEntry:
    name = dtype_name(array.dtype)
    if name == "string":
        content: bytes | memoryview = json.dumps([_text(item) for item in array.flat]).encode()
    else:
        content = np.ascontiguousarray(array, DTYPES[name]).reshape(-1).view(np.uint8).data
    return schema.TensorEntry(name, list(array.shape), writer.blob(content))


def _text(item: object) -> str | list[int]:
    if not isinstance(item, str | bytes):
        raise FileError(f"A tensor that holds a {type(item).__name__} cannot be saved: ONNX has no such type.")
    return item if isinstance(item, str) else list(item)


def check_value(reader: Reader, entry: schema.Value) -> None:
    """Validate an entry without reading its data."""
    if isinstance(entry, schema.SequenceEntry):
        for item in entry.items:
            check_value(reader, item)
    elif isinstance(entry, schema.MapEntry):
        check_value(reader, entry.keys)
        check_value(reader, entry.values)
        if len(entry.keys.shape) != 1 or entry.values.shape[:1] != entry.keys.shape:
            raise reader.damaged("a map has not one value for each key")
    elif entry is not None:
        size, dtype = reader.size(entry.data), read_dtype(reader, entry.dtype)
        elements = math.prod(entry.shape)
        is_addressable = math.prod(filter(None, entry.shape)) < 2**56  # numpy asks this of an empty array too
        if not is_addressable or (size < elements if dtype.kind == "O" else size != elements * dtype.itemsize):
            raise reader.damaged(f"a tensor of {describe_entry(entry)} has {size:,} bytes")


def read_dtype(reader: Reader, name: str) -> DType:
    if name not in DTYPES:
        raise reader.damaged(f"{name!r} is not a dtype")
    return DTYPES[name]


def read_value(reader: Reader, entry: schema.Value) -> Value:
    """The entry must have passed `check_value`."""
    if entry is None:
        return None
    if isinstance(entry, schema.SequenceEntry):
        return [read_value(reader, item) for item in entry.items]
    if isinstance(entry, schema.MapEntry):
        keys, values = read_value(reader, entry.keys), read_value(reader, entry.values)
        return dict(zip(keys.tolist(), values.tolist() if values.ndim == 1 else values, strict=True))
    flat = _strings(reader, entry) if entry.dtype == "string" else reader.read(entry.data).view(DTYPES[entry.dtype])
    array = flat.reshape(entry.shape)
    array.flags.writeable = False
    return array


def _strings(reader: Reader, entry: schema.TensorEntry) -> Array:
    try:
        items = msgspec.convert(reader.document(entry.data), list[str | list[int]])
        texts = np.array([item if isinstance(item, str) else bytes(item) for item in items], object)
        return texts.reshape(entry.shape)
    except (msgspec.ValidationError, ValueError) as error:
        raise reader.damaged(f"its part {entry.data!r} does not hold {describe_entry(entry)}") from error


def describe_entry(entry: schema.Value) -> str:
    """What `describe` would say of the value."""
    if isinstance(entry, schema.TensorEntry):
        return f"{entry.dtype}{shape_text(entry.shape)}"
    return describe(entry.items if isinstance(entry, schema.SequenceEntry) else entry and {})


class SavedValues(Mapping[str, Value]):
    """Each value is read when it is asked for, and is the same object for as long as someone holds it."""

    def __init__(self, reader: Reader, entries: Mapping[str, schema.Value]) -> None:
        for entry in entries.values():
            check_value(reader, entry)
        self._reader = reader
        self._entries = entries
        self._in_use: WeakValueDictionary[str, Array] = WeakValueDictionary()
        self._others: dict[str, Value] = {}  # lists and dicts have no weak references
        self._owners: dict[str, SavedValues] = {}

    def share(self, owner: "SavedValues", names: list[str]) -> None:
        """Return the owner's own objects for these names."""
        self._owners = dict.fromkeys(names, owner)

    def __getitem__(self, name: str) -> Value:
        if name in self._owners:
            return self._owners[name][name]
        held = self._in_use if isinstance(self._entries[name], schema.TensorEntry) else self._others
        if (value := held.get(name)) is None:
            value = held[name] = read_value(self._reader, self._entries[name])
        return value

    def describe(self, name: str) -> str:
        return describe_entry(self._entries[name])

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
