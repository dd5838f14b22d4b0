"""Brings buffers to the host through a ring of staging buffers, which threads empty while the GPU goes on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuonnx.providers.wgpu.device.pool import Lease, Pool, Purpose
from gpuonnx.runtime.profiling.buckets import whole_words

_MAX_STAGING = 8 << 20
_RING = 8
# Mapping also belongs on these threads because Ctrl-C never reaches them: wgpu cannot cancel a mapping.
_THREADS = ThreadPoolExecutor(_RING, "gpuonnx-readback")

Piece = tuple[int, NDArray[np.uint8]]  # its offset in the staging buffer, and where it goes


class Readback:
    def __init__(
        self, pool: Pool, total: int, name: str, encoder: Callable[[], Any], submit: Callable[[], None]
    ) -> None:
        """`total` is the sum of `whole_words` of all that will be added."""
        self._size = min(total, _MAX_STAGING)
        ring = min(_RING, -(-total // _MAX_STAGING))
        self._free = [pool.lease(self._size, Purpose("staging", name)) for _ in range(ring)]
        self._encoder, self._submit = encoder, submit
        self._busy: deque[tuple[Lease, Future[None]]] = deque()
        self._pieces: list[Piece] = []
        self._filled = 0
        self._sent = 0

    @property
    def arrived(self) -> int:
        """Tickets below this number are complete."""
        return self._sent - len(self._busy)

    def add(self, buffer: Any, offset: int, target: NDArray[Any]) -> int:
        """Fill the array from the buffer as the commands so far leave it. Returns a ticket."""
        rest, ticket = target.reshape(-1).view(np.uint8), -1
        while rest.size:
            if not self._free:
                self._await_oldest()
            piece, rest = rest[: self._size - self._filled], rest[self._size - self._filled :]
            size, ticket = whole_words(piece.size), self._sent
            self._encoder().copy_buffer_to_buffer(buffer, offset, self._free[-1].buffer, self._filled, size)
            self._pieces.append((self._filled, piece))
            self._filled += size
            offset += size
            if self._filled == self._size:
                self._send()
        return ticket

    def finish(self) -> None:
        if self._pieces:
            self._send()
        while self._busy:
            self._await_oldest()

    def _send(self) -> None:
        self._submit()
        staging = self._free.pop()
        self._busy.append((staging, _THREADS.submit(_empty, [staging], self._filled, self._pieces)))
        self._pieces, self._filled, self._sent = [], 0, self._sent + 1

    def _await_oldest(self) -> None:
        staging, emptied = self._busy.popleft()
        emptied.result()
        self._free.append(staging)


def _empty(handed: list[Lease], size: int, pieces: list[Piece]) -> None:
    """The lease is taken out of the list, so that the executor does not keep it from the pool afterwards."""
    staging = handed.pop()
    staging.buffer.map_sync("READ_NOSYNC", 0, size)  # plain READ submits an empty command buffer first
    content = np.frombuffer(staging.buffer.read_mapped(0, size, copy=False), np.uint8)
    for start, piece in pieces:
        piece[:] = content[start : start + piece.size]
    del content
    staging.buffer.unmap()
