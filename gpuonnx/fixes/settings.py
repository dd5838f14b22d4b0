"""The part of a run's saved settings that is the same for every provider."""

from dataclasses import dataclass, field
from typing import Literal

from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.errors import InputError
from gpuonnx.runtime.provider.templating import checked_settings
from gpuonnx.runtime.record import RunRecord


@dataclass(frozen=True)
class Settings:
    optimization: Literal["none", "basic", "extended", "all"] = "all"
    timeout: float | None = None
    on_cpu: list[str] = field(default_factory=list)
    rtol: float | None = None
    atol: float | None = None
    sanitize: bool = False
    kernels: list[str] = field(default_factory=list)  # the op types that had a kernel of the user's
    model: str = ""  # its path as the user gave it, if they gave one
    adapter: int | str | None = None

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol)


def settings_of(record: RunRecord) -> Settings:
    if not record.settings:
        raise InputError("This result does not say how its provider was set up, so it cannot be run again.")
    return checked_settings(record.settings, Settings)
