"""Guards each use of a Session: one thread at a time, deferred interrupts, and recovery from device loss."""

import threading
from contextlib import ExitStack

from gpuonnx.errors import DeviceLost
from gpuonnx.runtime.interrupts import SafeInterrupts, checkpoint
from gpuonnx.runtime.messages import LOSS_CAUSES
from gpuonnx.runtime.provider.base import Provider


class SessionLock:
    """A reentrant context manager."""

    def __init__(self) -> None:
        self.provider: Provider | None = None
        self._lock = threading.RLock()
        self._entries: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as entry:
            entry.enter_context(SafeInterrupts())
            while not self._lock.acquire(timeout=0.1):
                checkpoint()
            entry.callback(self._lock.release)
            if self.provider and not self._entries:
                self.provider.recover()
            self._entries.append(entry.pop_all())

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        entry = self._entries.pop()
        try:
            if kind is KeyboardInterrupt and self.provider:
                self.provider.close()
            elif isinstance(error, Exception) and not isinstance(error, DeviceLost) and self._is_newly_lost():
                raise DeviceLost(f"The GPU device was lost. {LOSS_CAUSES} The Session has opened it again.") from error
        finally:
            entry.__exit__(kind, error, None)

    def _is_newly_lost(self) -> bool:
        """Whether there is a device loss that the executor has not already handled."""
        return self.provider is not None and self.provider.device_loss_count != self.provider.recover()
