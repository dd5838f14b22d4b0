"""How a run was set up, in enough detail to open its provider again: here, or in a script."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.errors import InputError
from gpuonnx.providers.ort.provider import OrtProvider
from gpuonnx.providers.wgpu.device.adapters import Adapter
from gpuonnx.runtime.record import RunRecord


@dataclass(frozen=True)
class Settings:
    adapter: int | None = None  # a wgpu adapter's index, or the place of a device among a plugin's own
    providers: list[tuple[str, dict[str, str]]] = field(default_factory=list)  # onnxruntime's, with their options
    plugin: Annotated[str, msgspec.Meta(pattern=r"\A(onnxruntime_ep_\w+)?\Z")] = ""  # the package's module
    optimization: Literal["none", "basic", "extended", "all"] = "all"
    custom_op_libraries: list[str] = field(default_factory=list)
    timeout: float | None = None
    on_cpu: list[str] = field(default_factory=list)
    rtol: float | None = None
    atol: float | None = None
    sanitize: bool = False
    kernels: list[str] = field(default_factory=list)  # the op types that had a kernel of the user's
    model: str = ""  # its path as the user gave it, if they gave one

    @property
    def loads_code(self) -> bool:
        """Options may name libraries too, as QNN's backend_path does."""
        options = {key for _, options in self.providers for key in options}
        return bool(self.custom_op_libraries or options - {"device_id", "use_tf32"})

    @property
    def session_arguments(self) -> dict[str, Any]:
        shared = {"adapter": self.adapter, "on_cpu": self.on_cpu}
        if not self.providers:
            return shared
        own = {"optimization": self.optimization, "custom_op_libraries": self.custom_op_libraries}
        return {**shared, **own, "provider_options": self.providers[0][1], "timeout": self.timeout}

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol)


def provider_settings(ort: OrtProvider | None, adapter: Adapter | None) -> dict[str, Any]:
    """The provider's share of `RunRecord.settings`."""
    if ort is None:
        return {"adapter": adapter and adapter.index}
    runtime = ort.runtime
    plugin, rank = runtime.choice.plugin or ("", None)
    return {
        "adapter": rank,
        "providers": [[name, dict(options)] for name, options in runtime.choice.providers],
        "plugin": plugin,
        "optimization": ort.optimization,
        "custom_op_libraries": list(runtime.libraries),
        "timeout": runtime.timeout,
    }


def check_settings(tolerance: Tolerance, sanitize: bool) -> dict[str, Any]:
    """A diff's share of `RunRecord.settings`."""
    bounds = {name: None if bound is None else float(bound) for name, bound in vars(tolerance).items()}
    return {**bounds, "sanitize": bool(sanitize)}


def settings_of(record: RunRecord) -> Settings:
    """Checked, since they may come from a file, and go into a script."""
    if not record.settings:
        raise InputError("This result does not say how its provider was set up, so it cannot be run again.")
    try:
        return msgspec.convert(record.settings, Settings)
    except msgspec.ValidationError as error:
        raise InputError(f"The settings of this result are damaged: {error}") from error
