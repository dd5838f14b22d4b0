"""Sends requests to a worker process, and reports its crashes and timeouts."""

import math
import os
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from gpuonnx.errors import Cause, Failure, ProviderError
from gpuonnx.providers.ort.wire import receive, send
from gpuonnx.providers.ort_errors import ort_failure
from gpuonnx.runtime.child_process import (
    child_environment,
    clean_log,
    describe_exit,
    enlarge_pipes,
    log_lines,
    python_command,
)

_START_SECONDS = 120
_WATCH_SECONDS = 0.2


class _Watchdog:
    """Kills the process once it is past the deadline. A timer for each request would take longer than most do."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.deadline = math.inf
        self.has_killed = self.is_stopped = False
        threading.Thread(target=self._watch, args=(process,), name="onnxruntime-watchdog", daemon=True).start()

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        while not self.is_stopped:
            if time.monotonic() > self.deadline:
                self.has_killed = True
                return process.kill()
            time.sleep(_WATCH_SECONDS)


class Worker:
    def __init__(self, python: str | None = None) -> None:
        self.timeout: float | None = _START_SECONDS
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (closed with the process)
        self._log_start = 0
        # The device's description then says that it is a software adapter.
        environment = {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1", **child_environment(python)}
        command = python_command(str(Path(__file__).with_name("worker.py")), python=python)
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment
        )
        enlarge_pipes(self._process)
        self._watchdog = _Watchdog(self._process)
        self.close = weakref.finalize(self, _shut_down, self._process, self._log, self._watchdog)

    @property
    def alive(self) -> bool:
        return self.close.alive and self._process.poll() is None

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises ProviderError for an error of onnxruntime's, a crash or a timeout."""
        self.request(method, *arguments)
        return self.reply()

    def request(self, method: str, *arguments: Any) -> None:
        """The first half of `call`. Take its `reply` before the next request."""
        assert self._process.stdin is not None
        self._log_start = os.fstat(self._log.fileno()).st_size
        with self._watched():
            send(self._process.stdin, (method, arguments))

    def reply(self) -> Any:
        with self._watched():
            succeeded, reply = receive(self._process.stdout)
        if not succeeded:
            raise ProviderError(ort_failure(reply))
        return reply

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            self._watchdog.deadline = time.monotonic() + (self.timeout or math.inf)
            yield
        except (EOFError, OSError):
            failure = self._exit_failure(self._watchdog.has_killed)
            self.close()
            raise ProviderError(failure) from None
        except BaseException:  # an interrupt leaves a message half sent, or its answer unread
            self.close()
            raise
        finally:
            self._watchdog.deadline = math.inf

    def log(self) -> list[str]:
        """What the worker printed during the last request."""
        self._log.seek(self._log_start)
        return log_lines(clean_log(self._log.read()))

    def _exit_failure(self, expired: bool) -> Failure:
        if expired:
            return Failure(Cause.HANG, f"it hung: onnxruntime gave no answer within the timeout of {self.timeout:g} s")
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        log_tail = "".join(f"\n    {line[:300]}" for line in self.log()[-3:])
        how = describe_exit(self._process.returncode or 0)
        return Failure(Cause.CRASH, f"onnxruntime's process crashed ({how}){log_tail}")


def _shut_down(process: subprocess.Popen[bytes], log: IO[bytes], watchdog: _Watchdog) -> None:
    watchdog.is_stopped = True
    process.kill()
    process.wait()
    for file in (process.stdin, process.stdout, log):
        with suppress(OSError):  # flushing into a dead process
            assert file is not None
            file.close()
