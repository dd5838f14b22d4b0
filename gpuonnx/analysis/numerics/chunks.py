"""Splits large tensors into chunks, so that temporaries stay small and in the processor's cache."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuonnx.graph.values import Array

# With much smaller chunks, threads would spend their time handing over the GIL.
_MAX_ELEMENTS = 1 << 17
_WHOLE_LOCK, _LARGE = threading.RLock(), 1 << 20


@dataclass(frozen=True)
class Chunk:
    """Some elements of a tensor of this shape; by default all."""

    shape: tuple[int, ...]
    index: Any = ...

    def of(self, array: Array) -> Array:
        """The same elements of any array that broadcasts to the shape."""
        return np.asarray((array if array.shape == self.shape else np.broadcast_to(array, self.shape))[self.index])


def chunks(shape: Sequence[int]) -> Iterator[Chunk]:
    shape = tuple(shape)
    axis, inner = len(shape), 1
    while axis and inner * shape[axis - 1] <= _MAX_ELEMENTS:
        axis -= 1
        inner *= shape[axis]
    if not axis or 0 in shape:
        yield Chunk(shape)
        return
    step = _MAX_ELEMENTS // inner
    for outer in np.ndindex(shape[: axis - 1]):
        for start in range(0, shape[axis - 1], step):
            yield Chunk(shape, (*outer, slice(start, start + step)))


def unchunked(array: Array) -> AbstractContextManager[object]:
    """Hold this for work that takes many times the tensor's memory. One thread at a time does that to a large one."""
    return _WHOLE_LOCK if array.size > _LARGE else nullcontext()


def chunk_values(array: Array) -> Iterator[Array]:
    return (chunk.of(array) for chunk in chunks(array.shape))
