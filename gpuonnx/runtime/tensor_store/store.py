"""Captured tensors: in memory up to a budget, and on disk beyond it."""

from __future__ import annotations

import ctypes
import math
import os
import re
import sys
import tempfile
import threading
import weakref
from collections import UserDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from gpuonnx.errors import InputError
from gpuonnx.graph.values import Array, Value
from gpuonnx.runtime.tensor_store.spill_file import SpillFile
from gpuonnx.text import size_text

_MIN_SPILLED = 4096  # bytes; a smaller array is not worth the bookkeeping
_AHEAD = 0.6  # the share of the limit that spilling ahead leaves in memory
_GROWTH = 2  # the process may grow by this many times the limit: the stored tensors, plus working memory
# glibc keeps freed memory, in an arena for each thread, which can double a diff's peak. This returns it to the system.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
# Few of a diff's tensors are ever looked at, whereas a trace is made to be read.
_DIFF_BUDGET = 512 << 20
_TRACE_SHARE = 0.25


class Budget:
    """The memory that several stores share. The oldest arrays leave it first. Any thread may use it."""

    def __init__(self, limit: float = float("inf"), folder: Path | None = None) -> None:
        self.limit = limit
        self.folder = folder
        self.held = 0
        self.spilled = 0
        self._max_rss = _rss() + _GROWTH * limit if math.isfinite(limit) else None  # below it, reusing memory is faster
        self._failure: OSError | None = None
        self._queue: deque[weakref.ref[_StoredArray]] = deque()
        self._by_id: weakref.WeakValueDictionary[int, _StoredArray] = weakref.WeakValueDictionary()
        self._files: weakref.WeakValueDictionary[str, SpillFile] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()  # an array may be garbage-collected inside any call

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
        """Once spilling has begun, let an idle thread make room for the next arrays."""
        if self.spilled:
            self._make_room(self.limit * _AHEAD)
            if _malloc_trim and self._max_rss and _rss() > self._max_rss:
                _malloc_trim(0)

    def tidy(self) -> None:
        """At the end of a run, return the memory of spilled arrays to the system."""
        if self.spilled and _malloc_trim and self._max_rss:
            _malloc_trim(0)

    def _keep(self, array: Array, file: SpillFile) -> _StoredArray:
        """An array that is kept twice, as by two runs that agree, is counted and written once."""
        with self._lock:
            stored = self._by_id.get(id(array))
            if stored is None or stored.alive() is not array:
                stored = self._by_id[id(array)] = _StoredArray(array, self, file)
                self.held += array.nbytes
                self._queue.append(weakref.ref(stored))
        self._make_room(self.limit)
        return stored

    def _make_room(self, limit: float) -> None:
        while True:
            with self._lock:
                if self.held <= limit or self._failure or not self._queue:
                    return
                oldest = self._queue.popleft()()
            if oldest:
                self._spill(oldest)

    def _spill(self, stored: _StoredArray) -> None:
        with self._lock:
            if stored.array is None or not stored.is_counted:
                return
            stored.is_counted = False
            self.held -= stored.nbytes
        try:
            stored.offset = stored.file.write(stored.array)
        except OSError as error:
            with self._lock:
                self._failure, stored.is_counted = error.with_traceback(None), True
                self.held += stored.nbytes
                self._queue.appendleft(weakref.ref(stored))
        else:
            with self._lock:
                stored.array = None
                self.spilled += stored.nbytes


class _StoredArray:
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


class Store(UserDict[str, Value]):
    """Values by name. Strings, sequences and maps stay in memory."""

    def __init__(self, budget: Budget, purpose: str = "") -> None:
        """A budget's stores of one purpose share a file, which lasts until the last of them is gone."""
        super().__init__()
        self.budget = budget
        self._file = budget._files.setdefault(purpose, SpillFile(budget.folder))

    def __getitem__(self, name: str) -> Value:
        entry = self.data[name]
        return entry.value() if isinstance(entry, _StoredArray) else entry

    def __setitem__(self, name: str, value: Value) -> None:
        self.data[name] = self.budget._keep(value, self._file) if _can_spill(value) else value

    def offloaded(self, value: Value) -> Value:
        """For a value held outside any store: a memory-mapped copy once spilling has begun, else the value."""
        if not (self.budget.spilled and _can_spill(value)):
            return value
        stored = self.budget._keep(value, self._file)
        self.budget._spill(stored)
        return stored.mapped() if stored.array is None else value


def _rss() -> int:
    return psutil.Process().memory_info().rss


def _can_spill(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes >= _MIN_SPILLED and not value.dtype.hasobject


class SpillConfig:
    def __init__(self, memory_budget: float | str | None, spill_folder: str | os.PathLike[str] | None) -> None:
        self._limit = None if memory_budget is None else _bytes(memory_budget)
        self._shared: Budget | None = None
        self._folder = Path(spill_folder).absolute() if isinstance(spill_folder, str | os.PathLike) else None
        if spill_folder is not None and not (self._folder and self._folder.is_dir()):
            raise InputError(f"spill_folder is {str(spill_folder)!r}, which is not a folder.")

    @contextmanager
    def one_budget(self) -> Iterator[None]:
        """Share one budget among the diffs started in this block. Needs the Session's lock."""
        outer, self._shared = self._shared, self.budget(is_diff=True)
        try:
            yield
        finally:
            self._shared = outer

    def budget(self, is_diff: bool) -> Budget:
        if self._shared and is_diff:
            return self._shared
        limit = self._limit
        if limit is None:
            limit = min(_TRACE_SHARE * psutil.virtual_memory().available, _DIFF_BUDGET if is_diff else float("inf"))
        return Budget(limit, self._folder)


def _bytes(size: float | str) -> float:
    if isinstance(size, str):
        if match := re.fullmatch(r"(\d+\.?\d*|inf) ?([kmgt]?)(i?)b?", size.strip().lower()):
            return float(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    elif isinstance(size, int | float) and not isinstance(size, bool) and size >= 0:
        return size
    raise InputError(f"memory_budget is {size!r}, but must be a number of bytes, 0 or more, or a size such as '2GiB'.")
