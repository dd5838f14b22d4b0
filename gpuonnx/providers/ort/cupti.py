"""Records CUDA kernels and copies with CUPTI, which onnxruntime's wheels are built without.

The worker loads this file alone. NVIDIA's own bindings are for Linux only, and need a package for each CUDA version.
"""

import ctypes
import ctypes.util
import importlib.util
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

_COPY, _FILL, _DRIVER_CALL, _RUNTIME_CALL, _KERNEL = _KINDS = 1, 2, 4, 5, 10  # CUpti_ActivityKind
_DIRECTIONS = {1: "upload", 2: "download"}
# New versions of these records only add fields at the end.
_CALL_RECORD = struct.Struct("8x QQ 8x I")  # start, end, correlation
_COPY_RECORD = struct.Struct("4x B 3x QQQ 12x I")  # direction, bytes, start, end, correlation
_KERNEL_RECORD = struct.Struct("16x QQ 20x iii 28x I 8x Q")  # start, end, grid, correlation, address of the name
_BUFFER_WORDS = 1 << 19
_FLUSH_ALL = 1
_REQUESTED = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_COMPLETED = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)
# The clock of onnxruntime's profiler, which is C++'s high_resolution_clock.
_now = time.perf_counter_ns if sys.platform == "win32" else time.time_ns


class Cupti:
    """Keep it for as long as the process lives, since the library holds its callbacks."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(_library_path())
        self._buffers: dict[int, Any] = {}
        self._calls: dict[int, int] = {}  # the time of each call to CUDA, by its correlation number
        self._work: list[tuple[Any, ...]] = []
        self._flush_status = 0
        self._callbacks = _REQUESTED(self._give_buffer), _COMPLETED(self._read_buffer)
        self._call("cuptiActivityRegisterCallbacks", *self._callbacks)

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._calls, self._work = {}, []
        try:
            for kind in _KINDS:
                self._call("cuptiActivityEnable", kind)
            yield
        finally:
            self._flush_status = self._library.cuptiActivityFlushAll(_FLUSH_ALL)
            for kind in _KINDS:
                self._library.cuptiActivityDisable(kind)

    def work(self, origin: int) -> list[tuple[Any, ...]]:
        """The fields of each `GpuWork`. `origin` is the start of onnxruntime's profile, in its nanoseconds."""
        if self._flush_status or any(number not in self._calls for number, *_ in self._work):
            raise OSError("it lost some of its records")
        stamp, offsets = c_uint64(), []
        for _ in range(20):
            self._call("cuptiGetTimestamp", byref(stamp))
            offsets.append(_now() - stamp.value)
        shift = min(offsets) - origin
        return [
            ((self._calls[number] + shift) / 1e9, (start + shift) / 1e9, (end - start) / 1e9, *facts)
            for number, start, end, *facts in self._work
        ]

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuptiGetResultString(status, byref(text))
            raise OSError(f"{name} gives {(text.value or b'an unknown error').decode()}")

    def _give_buffer(self, address: Any, size: Any, max_records: Any) -> None:
        buffer = (c_uint64 * _BUFFER_WORDS)()
        self._buffers[ctypes.addressof(buffer)] = buffer
        address[0], size[0], max_records[0] = ctypes.addressof(buffer), ctypes.sizeof(buffer), 0

    def _read_buffer(self, context: int, stream: int, address: int, size: int, filled: int) -> None:
        buffer, record = self._buffers.pop(address), c_void_p()
        while not self._library.cuptiActivityGetNextRecord(c_void_p(address), c_size_t(filled), byref(record)):
            self._read_record(buffer, (record.value or 0) - address)

    def _read_record(self, buffer: Any, offset: int) -> None:
        (kind,) = struct.unpack_from("I", buffer, offset)
        if kind == _KERNEL:
            start, end, *grid, number, name = _KERNEL_RECORD.unpack_from(buffer, offset)
            self._work.append((number, start, end, "kernel", 0, ctypes.string_at(name).decode(), tuple(grid)))
        elif kind in (_COPY, _FILL):
            direction, nbytes, start, end, number = _COPY_RECORD.unpack_from(buffer, offset)
            self._work.append(
                (number, start, end, "memset" if kind == _FILL else _DIRECTIONS.get(direction, "memcpy"), nbytes)
            )
        else:
            start, end, number = _CALL_RECORD.unpack_from(buffer, offset)
            self._calls[number] = (start + end) // 2


def _library_path() -> str:
    """From NVIDIA's wheel, or else from the CUDA toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    pattern = "*/bin/**/cupti64_*.dll" if sys.platform == "win32" else "*/lib/libcupti.so.*"
    found = [
        path for folder in (wheels and wheels.submodule_search_locations) or () for path in Path(folder).glob(pattern)
    ]
    if path := max(found, key=lambda path: path.name, default=None) or ctypes.util.find_library("cupti"):
        return str(path)
    raise OSError(
        "it is not installed. `pip install nvidia-cuda-cupti` brings it, or nvidia-cuda-cupti-cu12 for CUDA 12"
    )
