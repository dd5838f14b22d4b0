"""Messages between a session and its worker. The worker loads this file alone, so it imports no gpuonnx."""

import io
import pickle
import struct
from typing import IO, Any

import numpy as np

_MIN_APART = 64 << 10  # bytes; a smaller array is copied sooner than the other process wakes up for it


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """numpy's own way names private modules, which the other side's version may lack."""
        if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
            return NotImplemented
        return np.ndarray, (
            value.shape,
            value.dtype.str,
            pickle.PickleBuffer(np.ascontiguousarray(value).reshape(-1).data),
        )


def send(pipe: IO[bytes], message: Any) -> None:
    """Large arrays go from their own memory into the pipe, not through the pickle."""
    buffers: list[pickle.PickleBuffer] = []

    def is_copied(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= _MIN_APART:
            buffers.append(buffer)
            return False
        return True

    header = io.BytesIO()
    _Pickler(header, protocol=5, buffer_callback=is_copied).dump(message)
    parts = [header.getbuffer(), *(buffer.raw() for buffer in buffers)]
    pipe.write(struct.pack(f"<{len(parts) + 1}Q", len(parts), *(part.nbytes for part in parts)))
    for part in parts:
        pipe.write(part)
    pipe.flush()


def receive(pipe: Any) -> Any:
    """Raises EOFError once the other side is gone. Large arrays are read straight into their final memory."""
    (count,) = struct.unpack("<Q", _read(pipe, 8))
    header, *buffers = (_read(pipe, size) for size in struct.unpack(f"<{count}Q", _read(pipe, 8 * count)))
    return pickle.loads(header, buffers=buffers)


def _read(pipe: Any, size: int) -> memoryview:
    content = np.empty(size, np.uint8).data
    filled = 0
    while filled < size:
        if not (received := pipe.readinto(content[filled:])):
            raise EOFError
        filled += received
    return content
