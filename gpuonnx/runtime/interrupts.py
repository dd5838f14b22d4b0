"""Defers Ctrl-C while it would corrupt state.

Python raises KeyboardInterrupt between any two instructions. Inside wgpu, the buffer pool or an import, that leaves
state half changed, which later hangs or aborts the process; inside a finalizer the interrupt is lost. There it is
deferred to the next `checkpoint`. A second interrupt is never deferred.
"""

import signal
import threading
from types import FrameType
from typing import Any

# Prefixes of the modules that must not be interrupted.
_LIBRARIES = ("wgpu", "importlib._", "threading", "tqdm", "weakref")
_OWN_MODULES = ("gpuonnx.providers.wgpu.device", "gpuonnx.runtime.lock", __name__)


class SafeInterrupts:
    """For a `with` block, which may be nested. Only the main thread is ever interrupted."""

    _active: "SafeInterrupts | None" = None

    def __enter__(self) -> None:
        self._is_pending = False
        if threading.current_thread() is threading.main_thread() and SafeInterrupts._active is None:
            self._previous: Any = signal.getsignal(signal.SIGINT)
            if callable(self._previous):
                signal.signal(signal.SIGINT, self._handle)
                SafeInterrupts._active = self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if SafeInterrupts._active is self:
            SafeInterrupts._active = None
            signal.signal(signal.SIGINT, self._previous)
            if kind is not KeyboardInterrupt:
                self.deliver()

    def deliver(self) -> None:
        if self._is_pending:
            self._is_pending = False
            self._previous(signal.SIGINT, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        may_wait, self._is_pending = not self._is_pending, True
        if not (may_wait and _is_unsafe(frame)):
            self._previous(number, frame)  # stays pending if this raises, in case the exception is swallowed
            self._is_pending = False


def checkpoint() -> None:
    """Raise a deferred interrupt."""
    if SafeInterrupts._active and threading.current_thread() is threading.main_thread():
        SafeInterrupts._active.deliver()


def _is_unsafe(frame: FrameType | None) -> bool:
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == "__del__" or module.startswith(_LIBRARIES + _OWN_MODULES):
            return True
        frame = frame.f_back
    return False
