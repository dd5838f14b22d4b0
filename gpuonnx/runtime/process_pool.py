"""Worker processes that each hold one object, for work that threads cannot share because it is bound by the GIL."""

import os
import pickle
import queue
import signal
import subprocess
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any

from gpuonnx.runtime.child_process import child_environment, enlarge_pipes, python_command

_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


class ProcessPool:
    """A call gives None if it raises or its process dies. The caller then does the work itself, and meets the error."""

    def __init__(self, size: int, factory: Callable[..., object], *arguments: Any) -> None:
        """Each process calls `factory` once, with these arguments."""
        self._threads = ThreadPoolExecutor(size, "gpuonnx-worker")
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command, environment = python_command("-m", __name__), child_environment() | _ONE_THREAD
        first = pickle.dumps((factory, arguments), 5)
        try:
            for _ in range(size):
                self._processes.append(process := subprocess.Popen(command, env=environment, **pipes))
                enlarge_pipes(process)
                self._threads.submit(self._ask, process, first)
        except BaseException:
            self.close()
            raise

    def submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Call the method on the object of the next idle process."""
        message = pickle.dumps((method, arguments), 5)
        return self._threads.submit(lambda: self._ask(self._idle.get(), message))

    def _ask(self, process: subprocess.Popen[bytes], message: bytes) -> Any:
        assert process.stdin and process.stdout
        try:
            _send(process.stdin, message)
            return _receive(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return None
        finally:
            self._idle.put(process)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with suppress(OSError), process:  # closing flushes into a dead process
                pass


def _send(pipe: IO[bytes], message: bytes) -> None:
    """In one piece, since a thread waits for the GIL after each read or write."""
    pickle.dump(message, pipe)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    return pickle.loads(pickle.load(pipe))


def _serve() -> None:
    # Libraries print to stdout, and on Windows they block on a stdin that another thread is reading.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
    factory, arguments = _receive(requests)
    served, reply = factory(*arguments), None
    del arguments
    while True:  # until `_receive` finds that the parent is gone
        _send(replies, pickle.dumps(reply, 5))
        method, arguments = _receive(requests)
        try:
            reply = method(served, *arguments)
        except Exception:
            reply = None


if __name__ == "__main__":
    _serve()
