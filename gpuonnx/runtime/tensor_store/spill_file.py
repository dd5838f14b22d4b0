"""A temporary file of arrays, which come back as memory maps."""

import mmap
import os
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from gpuonnx.graph.values import Array, DType

_ALIGNMENT = 64
# Arrays that start within one window of this size share a map, since each map holds a file descriptor.
_MAP_WINDOW = 128 << 20


class SpillFile:
    """Created on the first write. The system deletes it once it is closed, even if the process is killed."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._end = 0
        self._maps: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
        self._writing, self._mapping = threading.Lock(), threading.Lock()

    def write(self, array: Array) -> int:
        """Returns the array's offset. After an OSError, what was written earlier can still be read."""
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        with self._writing:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0, prefix="gpuonnx-", dir=self._folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._end + -self._end % _ALIGNMENT
            try:
                self._file.seek(offset)
                while content:
                    content = content[self._file.write(content) :]
            except OSError:
                with suppress(OSError):  # free the space of the partial write
                    os.ftruncate(self._file.fileno(), self._end)
                raise
            self._end = offset + array.nbytes
        return offset

    def read(self, offset: int, shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
        """A read-only view, paged in on access. Its memory is released with the array."""
        assert self._file is not None
        start = offset - offset % _MAP_WINDOW
        with self._mapping:
            mapped = self._maps.get(start)
            if mapped is None or start + len(mapped) < offset + nbytes:
                length = max(offset + nbytes, min(start + _MAP_WINDOW, self._end)) - start
                mapped = mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ, offset=start)
                self._maps[start] = mapped
        return np.frombuffer(mapped, np.uint8, nbytes, offset - start).view(dtype).reshape(shape)
