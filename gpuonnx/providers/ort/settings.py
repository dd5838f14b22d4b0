"""How an ONNX Runtime provider is set up, and which of those settings each kind of session gets."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

import msgspec

from gpuonnx.errors import InputError
from gpuonnx.runtime.environment.packages import PLUGIN_MODULE
from gpuonnx.runtime.provider.abilities import Switch

BY_NAME, BY_MARK = "session.name_based_layer_assignment", "session.layer_assignment_settings"
_DML_NO_FUSION = "ep.dml.disable_graph_fusion"
# These write compiled models to disk, keyed by graph and tensor names that different sub-models share.
_CACHE = re.compile(
    r"trt_(engine|timing)_cache_\w+|trt_(dump_)?ep_context_\w+|ModelCacheDirectory|\w*cache_(dir|path)"
    r"|migraphx_(save|load)_\w+"
)
_CONTEXT_MODEL = re.compile(r"ep\.context_\w+")  # it writes a new model beside the user's
_CAPTURE = re.compile(r".*(enableGraphCapture|enable_graph_capture|enable_(cuda|hip)_graph|trt_cuda_graph_enable)")
_NO_FALLBACK = "session.disable_cpu_ep_fallback"
_WHOLE_MODEL_ONLY = re.compile(r"(trt|nv)_profile_(min|opt|max)_shapes|reshape_input|layout|disable_cpu_ep_fallback")
# Any other option or entry might name a library or a file to write, as QNN's backend_path does.
_HARMLESS = {"device_id", "use_tf32", "disable_metacommands", "enableGraphCapture", "enable_cuda_graph", _DML_NO_FUSION}
_BINDING_DEVICES = {
    "WebGpuExecutionProvider": "webgpu",
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "DmlExecutionProvider": "dml",
}


@dataclass(frozen=True)
class OrtSettings:
    providers: Annotated[list[tuple[str, dict[str, str]]], msgspec.Meta(min_length=1)]  # with their options
    adapter: int | None = None  # the device's index among the plugin's
    plugin: Annotated[str, msgspec.Meta(pattern=rf"\A({PLUGIN_MODULE.pattern})?\Z")] = ""  # the package's module
    optimization: Literal["none", "basic", "extended", "all"] = "all"
    custom_op_libraries: list[str] = field(default_factory=list)
    timeout: float | None = None
    session_config: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    io_binding: bool = False

    @property
    def provider(self) -> str:
        return self.providers[0][0]

    @property
    def provider_options(self) -> dict[str, str]:
        return self.providers[0][1]

    @property
    def may_load_code(self) -> bool:
        return bool(self.custom_op_libraries or self.python or {key for key, _ in self._entries()} - _HARMLESS)

    @property
    def captures_graph(self) -> bool:
        return any(_CAPTURE.fullmatch(key) and _is_on(value) for key, value in self._entries())

    @property
    def binding(self) -> tuple[str, int, bool] | None:
        """The arguments of `BoundSession`, if the model runs with IO binding. Graph capture needs that."""
        if not (self.io_binding or self.captures_graph):
            return None
        device_id = self.provider_options.get("device_id", "")
        return (
            _BINDING_DEVICES.get(self.provider, "cpu"),
            int(device_id) if device_id.isdecimal() else 0,
            self.captures_graph,
        )

    def for_worker(self) -> dict[str, Any]:
        return {"providers": self.providers, "config": self.session_config, "binding": self.binding}

    def as_shipped(self) -> Self:
        """For the one session of the whole model that is kept."""
        return self._without(_CONTEXT_MODEL)

    def uncached(self) -> Self:
        """For other sessions of the whole model, which must neither use the user's engine cache nor add to it."""
        plain = self.as_shipped()._without(_CACHE)
        config, options = _without_cache_dir(plain.session_config), _without_cache_dir(plain.provider_options)
        return plain.switched(Switch("", config, options))

    def for_sub_models(self) -> Self:
        return replace(self.uncached()._without(_CAPTURE)._without(_WHOLE_MODEL_ONLY), io_binding=False)

    def switches(self) -> list[Switch]:
        """The provider's own optimizations that are on, and that no optimization level turns off."""
        found = []
        if self.captures_graph:
            config, options = (_captures_off(entries) for entries in (self.session_config, self.provider_options))
            found.append(Switch("graph capture", config, options, is_for_sub_models=False))
        if _is_on(self.session_config.get(_NO_FALLBACK, "")):
            found.append(Switch("the ban on CPU fallback", {_NO_FALLBACK: "0"}, is_for_sub_models=False))
        if self.provider == "DmlExecutionProvider":
            if not _is_on(self.session_config.get(_DML_NO_FUSION, "")):
                found.append(Switch("DirectML's graph fusion", {_DML_NO_FUSION: "1"}))
            if not _is_on(self.provider_options.get("disable_metacommands", "")):
                found.append(Switch("DirectML's meta commands", provider_options={"disable_metacommands": "true"}))
        return found

    def switched(self, switch: Switch) -> Self:
        first = self.provider, {**self.provider_options, **switch.provider_options}
        config = {**self.session_config, **switch.session_config}
        if (own := self.session_config.get(BY_NAME)) and (added := switch.session_config.get(BY_NAME)):
            config[BY_NAME] = own.replace("cpu(", f"{added[:-1]},", 1) if "cpu(" in own else f"{own};{added}"
        return replace(self, providers=[first, *self.providers[1:]], session_config=config)

    def _entries(self) -> list[tuple[str, str]]:
        return [*self.session_config.items(), *(pair for _, options in self.providers for pair in options.items())]

    def _without(self, keys: re.Pattern[str]) -> Self:
        def kept(entries: Mapping[str, str]) -> dict[str, str]:
            """A provider's option may also be a session config entry, after a prefix."""
            ends = {key: (key, key.rpartition(".")[2]) for key in entries}
            return {key: value for key, value in entries.items() if not any(map(keys.fullmatch, ends[key]))}

        providers = [(name, kept(options)) for name, options in self.providers]
        return replace(self, providers=providers, session_config=kept(self.session_config))


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "true")


def _captures_off(entries: Mapping[str, str]) -> dict[str, str]:
    """In the spelling that the user gave, since each provider takes only its own."""
    off = {"1": "0", "true": "false", "True": "False"}
    return {key: off.get(value, "0") for key, value in entries.items() if _CAPTURE.fullmatch(key) and _is_on(value)}


def _without_cache_dir(entries: Mapping[str, str]) -> dict[str, str]:
    """The entries for OpenVINO's load_config, which is JSON with properties for each device."""

    def kept(properties: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in properties.items() if key != "CACHE_DIR"}

    configs = {key: value for key, value in entries.items() if key.endswith("load_config") and "CACHE_DIR" in value}
    try:
        return {key: json.dumps(json.loads(value, object_hook=kept)) for key, value in configs.items()}
    except ValueError as error:
        raise InputError(f"The provider option load_config is not valid JSON: {error}") from error
