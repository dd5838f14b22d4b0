"""Reads a model's large weights straight from its file. protobuf would copy each twice, holding the GIL."""

import io
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import onnx

from gpuonnx.graph.io.read_only import freeze
from gpuonnx.graph.values import Array

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_MIN_ZERO_COPY = 4096  # bytes
_MAX_PARTS = 64  # of an initializer; strings and unpacked numbers are a field each
_ALIGNMENT = 64


class UnusualLayout(Exception):
    """The file has an unusual layout. The caller falls back to protobuf, which decides whether it is valid."""


class _Field(NamedTuple):
    number: int  # 0 unless it has a length
    start: int
    body: int
    end: int


def read_zero_copy(file: io.BufferedReader, size: int) -> tuple[bytes, dict[int, Array]]:
    """The model without its large initializers' `raw_data`, and those bytes by each initializer's position."""
    model, spans, position = [], {}, 0
    for outer in _fields(file, 0, size):
        if outer.number != _GRAPH:
            model.append(_bytes(file, outer))
            continue
        graph = []
        for field in _fields(file, outer.body, outer.end):
            # Only a large initializer is looked into, and it is split only if all of its fields were seen.
            most = _MAX_PARTS if _is_large(field, _INITIALIZER) else 0
            parts = list(islice(_fields(file, field.body, field.end), most))
            data = [part for part in parts if part.number == _RAW_DATA]
            if len(data) == 1 and _is_large(data[0], _RAW_DATA) and parts[-1].end == field.end:
                spans[position] = data[0]
                graph.append(_sized(_INITIALIZER, [_bytes(file, part) for part in parts if part not in data]))
            else:
                graph.append(_bytes(file, field))
            position += field.number == _INITIALIZER
        model.append(_sized(_GRAPH, graph))
    return b"".join(model), _contents(file, spans)


def _contents(file: io.BufferedReader, spans: dict[int, _Field]) -> dict[int, Array]:
    """Read the spans into one allocation, which the system can back with huge pages."""
    whole = room = np.empty(sum(span.end - span.body + _ALIGNMENT for span in spans.values()), np.uint8)
    contents = {}
    for position, span in spans.items():
        content, room = np.split(room[-room.ctypes.data % _ALIGNMENT :], [span.end - span.body])
        file.seek(span.body)
        if file.readinto(content.data) != content.size:
            raise UnusualLayout
        content.flags.writeable = False
        contents[position] = content
    freeze(whole)
    return contents


def _is_large(field: _Field, number: int) -> bool:
    return field.number == number and field.end - field.body >= _MIN_ZERO_COPY


def _fields(file: io.BufferedReader, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        file.seek(start)
        number, kind = divmod(_varint(file), 8)
        if not number or kind not in (_VARINT, _SIZED, *_FIXED_SIZES):
            raise UnusualLayout
        length = _FIXED_SIZES.get(kind) or _varint(file) * (kind == _SIZED)
        field = _Field(number if kind == _SIZED else 0, start, file.tell(), file.tell() + length)
        if (start := field.end) > end:
            raise UnusualLayout
        yield field


def _varint(file: io.BufferedReader) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise UnusualLayout


def _bytes(file: io.BufferedReader, field: _Field) -> bytes:
    file.seek(field.start)
    return file.read(field.end - field.start)


def _sized(number: int, parts: list[bytes]) -> bytes:
    length, head = sum(map(len, parts)), bytearray([number << 3 | _SIZED])
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return b"".join([head, bytes([length]), *parts])
