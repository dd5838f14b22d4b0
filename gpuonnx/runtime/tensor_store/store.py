"""Captured tensors: in memory up to a budget, and on disk beyond it."""

from __future__ import annotations

import math
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator, MutableMapping
from pathlib import Path

import numpy as np

from gpuonnx.graph.values import Array, Value
from gpuonnx.runtime.tensor_store.heap import Heap
from gpuonnx.runtime.tensor_store.spill_file import SpillFile
from gpuonnx.text import size_text

_MIN_SPILLED = 4096  # bytes; a smaller array would not repay its bookkeeping
_AHEAD = 0.6  # the share of the limit that spilling ahead leaves in memory
_GROWTH = 2  # times the limit: what is kept, and the work on it


class Budget:
    """The memory that several stores share. The oldest arrays leave it first. Any thread may use it."""

    def __init__(self, limit: float = float("inf"), folder: Path | None = None) -> None:
        self.limit = limit
        self.folder = folder
        self.held = 0
        self.spilled = 0
        self._heap = Heap(_GROWTH * limit) if math.isfinite(limit) else None
        self._failure: OSError | None = None
        self._queue: deque[weakref.ref[_Kept]] = deque()
        self._by_id: weakref.WeakValueDictionary[int, _Kept] = weakref.WeakValueDictionary()
        self._files: weakref.WeakValueDictionary[str, SpillFile] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()  # an array may be let go of inside any call

    def problem(self) -> str:
        """Why the budget cannot be kept, after one more try; empty if it can. Nothing has been lost."""
        if self._failure:
            self._failure = None
            self._make_room(self.limit)
        if not self._failure:
            return ""
        return (
            f"Tensors beyond the memory budget of {size_text(self.limit)} cannot be written to "
            f"{self.folder or tempfile.gettempdir()}, after {size_text(self.spilled)}: "
            f"{self._failure.strerror or self._failure}. Free some space there, choose another spill_folder, "
            "raise memory_budget, or keep fewer tensors with capture."
        )

    def spill_ahead(self) -> None:
        """Once spilling has begun, a thread with time to spare can free the next arrays' room for them."""
        if self.spilled:
            self._make_room(self.limit * _AHEAD)
            if self._heap:
                self._heap.trim_if_grown()

    def tidy(self) -> None:
        """For the end of a run, after which the room that spilled arrays have left is not needed again."""
        if self.spilled and self._heap:
            self._heap.trim()

    def _keep(self, array: Array, file: SpillFile) -> _Kept:
        """An array that is kept twice, as by two runs that agree, is counted and written once."""
        with self._lock:
            kept = self._by_id.get(id(array))
            if kept is None or kept.alive() is not array:
                kept = self._by_id[id(array)] = _Kept(array, self, file)
                self.held += array.nbytes
                self._queue.append(weakref.ref(kept))
        self._make_room(self.limit)
        return kept

    def _make_room(self, limit: float) -> None:
        while True:
            with self._lock:
                if self.held <= limit or self._failure or not self._queue:
                    return
                oldest = self._queue.popleft()()
            if oldest:
                self._spill(oldest)

    def _spill(self, kept: _Kept) -> None:
        with self._lock:
            if kept.array is None or not kept.is_counted:
                return
            kept.is_counted = False
            self.held -= kept.nbytes
        try:
            kept.offset = kept.file.write(kept.array)
        except OSError as error:
            with self._lock:
                self._failure, kept.is_counted = error.with_traceback(None), True
                self.held += kept.nbytes
                self._queue.appendleft(weakref.ref(kept))
        else:
            with self._lock:
                kept.array = None
                self.spilled += kept.nbytes


class _Kept:
    def __init__(self, array: Array, budget: Budget, file: SpillFile) -> None:
        self.array: Array | None = array
        self.alive = weakref.ref(array)  # while anyone holds the array, all get that same one
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        self.budget, self.file, self.offset = budget, file, 0
        self.is_counted = True

    def value(self) -> Array:
        array = self.array
        if array is None and (array := self.alive()) is None:
            array = self.mapped()
        return array

    def mapped(self) -> Array:
        array = self.file.read(self.offset, self.shape, self.dtype, self.nbytes)
        with self.budget._lock:
            self.alive, self.budget._by_id[id(array)] = weakref.ref(array), self
        return array

    def __del__(self) -> None:
        if self.is_counted:
            with self.budget._lock:
                self.budget.held -= self.nbytes


class Store(MutableMapping[str, Value]):
    """Values by name. Strings, sequences and maps stay in memory."""

    def __init__(self, budget: Budget, purpose: str = "") -> None:
        """A budget's stores of one purpose share a file, which lasts until the last of them is gone."""
        self.budget = budget
        self._file = budget._files.setdefault(purpose, SpillFile(budget.folder))
        self._entries: dict[str, Value] = {}

    def __getitem__(self, name: str) -> Value:
        entry = self._entries[name]
        return entry.value() if isinstance(entry, _Kept) else entry

    def __setitem__(self, name: str, value: Value) -> None:
        self._entries[name] = self.budget._keep(value, self._file) if _can_spill(value) else value

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def offloaded(self, value: Value) -> Value:
        """For a value that is held outside any store: once memory has run short, an equal one on disk."""
        if not (self.budget.spilled and _can_spill(value)):
            return value
        kept = self.budget._keep(value, self._file)
        self.budget._spill(kept)
        return kept.mapped() if kept.array is None else value


def _can_spill(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes >= _MIN_SPILLED and not value.dtype.hasobject
