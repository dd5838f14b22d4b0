"""Arrays that view a model's bytes, or a mapped file."""

import mmap
import sys
from weakref import WeakValueDictionary

import numpy as np

from gpuonnx.graph.values import Array

_MIN_RELEASED = 4 << 20  # bytes; less is not worth the page faults
_FROZEN: WeakValueDictionary[int, Array] = WeakValueDictionary()  # a user may make their own array writable again


def freeze(array: Array) -> None:
    """For an array that owns its memory, and that is never handed out."""
    array.flags.writeable = False
    _FROZEN[id(array)] = array


def is_fixed(array: Array) -> bool:
    """Whether it is one block of memory that nobody can write to."""
    return array.flags.c_contiguous and _read_only_buffer(array) is not None


def release_pages(array: Array) -> None:
    """Take a large mapped array out of this process's resident memory. It is paged in again when it is next read."""
    mapped = array.nbytes >= _MIN_RELEASED and array.flags.c_contiguous and _read_only_buffer(array)
    if sys.platform != "win32" and isinstance(mapped, mmap.mmap):
        start = array.ctypes.data - np.frombuffer(mapped, np.uint8).ctypes.data
        mapped.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, array.nbytes)


def _read_only_buffer(array: Array) -> object:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        if id(owner) in _FROZEN:
            return owner
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, bytes | mmap.mmap) and memoryview(owner).readonly else None
