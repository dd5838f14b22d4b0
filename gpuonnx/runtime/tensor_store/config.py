"""The user's choice of how much memory a result may hold, and of where the rest goes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from gpuonnx.errors import InputError
from gpuonnx.runtime.tensor_store.store import Budget

# Few of a diff's tensors are ever looked at, whereas a trace is made to be read.
_DIFF_BUDGET = 512 << 20
_TRACE_SHARE = 0.25


class SpillConfig:
    def __init__(self, memory_budget: float | str | None, spill_folder: str | os.PathLike[str] | None) -> None:
        self._limit = None if memory_budget is None else _bytes(memory_budget)
        self._shared: Budget | None = None
        self._folder = Path(spill_folder).absolute() if isinstance(spill_folder, str | os.PathLike) else None
        if spill_folder is not None and not (self._folder and self._folder.is_dir()):
            raise InputError(f"spill_folder is {str(spill_folder)!r}, which is not a folder.")

    @contextmanager
    def one_budget(self) -> Iterator[None]:
        """The diffs that start within this make up one result. Needs the Session's lock."""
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
