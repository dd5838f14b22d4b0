"""Why a node is a culprit or could not run, as data. Messages are rendered from these and never parsed."""

from dataclasses import dataclass
from enum import StrEnum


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


@dataclass(frozen=True)
class Failure:
    """Why a provider or the CPU gave no result."""

    cause: Cause
    detail: str  # in the words of whatever failed
    while_loading: bool = False  # whether the model never got to run
    node: str = ""  # the node that the provider's own error names

    @property
    def is_rejection(self) -> bool:
        """Whether the CPU refuses the node, as opposed to lacking the means to compute it."""
        return self.cause in (Cause.INVALID_MODEL, Cause.LIMIT, Cause.BROKEN_REFERENCE)

    def __str__(self) -> str:
        return f"it cannot be loaded: {self.detail}" if self.while_loading else self.detail
