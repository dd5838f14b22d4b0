"""The causes of failures as data, and every exception that gpuonnx raises."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class Cause(StrEnum):
    """The kind of a finding or a failure. docs/verdicts.md describes each."""

    VALUES = "values"
    SHAPE = "shape"
    SANITIZER = "sanitizer"
    FUSION = "fusion"
    EARLIER_RUN = "earlier_run"
    OVERFLOW = "overflow"
    ROUNDING = "rounding"
    PROVIDER_ERROR = "provider_error"
    CRASH = "crash"
    HANG = "hang"
    DEVICE_LOST = "device_lost"
    OUT_OF_MEMORY = "out_of_memory"
    HOST_MEMORY = "host_memory"
    REPLACEMENT = "replacement"
    INVALID_MODEL = "invalid_model"
    LIMIT = "limit"
    UNSUPPORTED = "unsupported"
    BROKEN_REFERENCE = "broken_reference"


ANY_CPU_NODE = "(on the CPU)"  # as `Failure.node`: the session's settings allow no node there


@dataclass(frozen=True)
class Failure:
    """Why a provider or the CPU gave no result."""

    cause: Cause
    detail: str  # the original error message
    while_loading: bool = False  # whether it failed while loading the model, before running it
    node: str = ""  # the node that the provider's own error names

    @property
    def is_rejection(self) -> bool:
        """Whether the CPU rejects the node, as opposed to not supporting it or running out of memory."""
        return self.cause in (Cause.INVALID_MODEL, Cause.LIMIT, Cause.BROKEN_REFERENCE)

    def __str__(self) -> str:
        return f"it cannot be loaded: {self.detail}" if self.while_loading else self.detail


class Error(Exception):
    """The base of every gpuonnx exception."""

    cause = Cause.PROVIDER_ERROR
    """The cause to report when this error stops a node."""

    @property
    def failure(self) -> Failure:
        """This error as plain data."""
        return Failure(self.cause, str(self) or type(self).__name__)


class ModelError(Error):
    """The model cannot be read, or is not a well-formed graph."""


class InputError(Error, ValueError):
    """The feeds or an argument do not suit the model."""


class UnknownTensorError(Error, KeyError):
    """No tensor of that name was captured."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the sentence in quotes


class FileError(Error):
    """A result cannot be written, or a saved one cannot be read."""


class AdapterError(Error):
    """There is no GPU adapter, or not the one that was asked for."""


class DeviceLost(AdapterError):
    """The driver took the device away during a run. The Session has opened it again."""

    cause = Cause.DEVICE_LOST
    partial: Any = None
    """From `trace`, the Trace of the nodes that had run."""


class SpillError(Error):
    """Tensors beyond the memory budget cannot be written to disk.

    `partial` holds what was computed: the Trace so far, or for a diff a Stepper, whose `finish` goes on from there.
    Of several samples, `samples` holds the Diffs of those that were finished.
    """

    def __init__(self, message: str, partial: Any = None) -> None:
        super().__init__(message)
        self.partial = partial
        self.samples: dict[int | str, Any] = {}


class ProviderError(Error):
    """An ONNX Runtime provider is missing, fails to start, or fails on a model."""

    def __init__(self, failure: Failure | str) -> None:
        super().__init__(failure)
        self._failure = Failure(self.cause, failure) if isinstance(failure, str) else failure
        self.cause = self._failure.cause

    @property
    def failure(self) -> Failure:
        """This error as plain data."""
        return self._failure


class NodeError(Error):
    """A node could not be run. `node` is its name and `op_type` its operator."""

    def __init__(self, message: str, node: str = "", op_type: str = "") -> None:
        super().__init__(message)
        self.node = node
        self.op_type = op_type


class Unsupported(Error):
    """Raised by a kernel to decline a node, which then runs on the CPU with this reason."""

    cause = Cause.UNSUPPORTED


class HostOutOfMemory(Unsupported):
    """The CPU reference cannot allocate what a node needs."""

    cause = Cause.HOST_MEMORY


class InvalidNode(Error):
    """An attribute or input breaks the operator's definition."""

    cause = Cause.INVALID_MODEL


class BeyondLimit(InvalidNode):
    """A node asks for a larger tensor or a longer loop than is allowed."""

    cause = Cause.LIMIT


class KernelError(Error):
    """A kernel or its shader is at fault, or asks for more than the device allows."""


class OutOfMemory(KernelError):
    """The device has no room for another buffer."""

    cause = Cause.OUT_OF_MEMORY


class LateFailure(KernelError):
    """A run failed at a point where the node at fault was long past. A run node by node can tell more."""

    def __init__(self, failure: Failure, node: str = "") -> None:
        """`node` is the one that refused its input, if any. Those before it ran as they should."""
        super().__init__(f"{node!r}: {failure}" if node else str(failure))
        self.cause, self.node = failure.cause, node
