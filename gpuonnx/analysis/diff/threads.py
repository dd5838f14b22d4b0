"""The threads on which nodes are judged while the provider runs the next ones."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

T = TypeVar("T")

MIN_FOR_A_THREAD = 128 << 10  # bytes for each node; on less, threads only contend for the GIL
_MAX_THREADS = 10  # more would only contend for the GIL, and each costs memory


class Threads:
    """An in-order pool for each of the two CPU runs, and a parallel pool. Threads start when first needed."""

    def __init__(self) -> None:
        self.ordered = ThreadPoolExecutor(1, "gpuonnx-reference")
        self.float32 = ThreadPoolExecutor(1, "gpuonnx-float32")
        self.unordered = ThreadPoolExecutor(min(cores(), _MAX_THREADS), "gpuonnx-check")

    def close(self) -> None:
        """Drop what has not started, and wait for the rest."""
        for pool in (self.ordered, self.float32, self.unordered):  # in this order: the first gives work to the last
            pool.shutdown(cancel_futures=True)


class _OneBlasThread:
    """numpy's BLAS has one pool of threads, and is many times slower if several threads use it at once.

    The limit is the whole process's, so it is lifted when the last of its users leaves.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = _blas().limit(limits=1)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


one_blas_thread = _OneBlasThread()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start(pool: ThreadPoolExecutor | None, function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Without a pool, the function runs here and now."""
    if pool:
        return pool.submit(_quietly, function, *arguments)
    done: Future[T] = Future()
    done.set_result(_quietly(function, *arguments))
    return done


def _quietly(function: Callable[..., T], *arguments: Any) -> T:
    with np.errstate(all="ignore"):
        return function(*arguments)
