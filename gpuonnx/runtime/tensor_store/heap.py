"""Returns freed memory to the system. glibc keeps it, apart for each thread, and that can double a diff's peak."""

import ctypes
import sys

import psutil

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Heap:
    def __init__(self, allowance: float) -> None:
        """`allowance` is how far the process may grow from now on. Memory that is kept is quicker to use again."""
        self._process = psutil.Process()
        self._most = self._process.memory_info().rss + allowance

    def trim_if_grown(self) -> None:
        if _trim and self._process.memory_info().rss > self._most:
            self.trim()

    def trim(self) -> None:
        if _trim:
            _trim(0)
