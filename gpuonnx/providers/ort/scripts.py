"""Reproducers and workarounds that need only onnxruntime, from a run's saved settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
import onnx_ir as ir

from gpuonnx.errors import Failure
from gpuonnx.providers.ort_errors import ort_failure
from gpuonnx.runtime.environment.packages import active_packages
from gpuonnx.runtime.provider.abilities import WritesScripts
from gpuonnx.runtime.provider.templating import checked_settings, render

_BY_NAME, _BY_MARK = "session.name_based_layer_assignment", "session.layer_assignment_settings"
_MARK = "keep_on_cpu"
_PLAIN_NAME = re.compile(r"[\w/.:-]+", re.ASCII)


@dataclass(frozen=True)
class OrtSettings:
    providers: Annotated[list[tuple[str, dict[str, str]]], msgspec.Meta(min_length=1)]  # with their options
    adapter: int | None = None  # the device's index among the plugin's
    plugin: Annotated[str, msgspec.Meta(pattern=r"\A(onnxruntime_ep_\w+)?\Z")] = ""  # the package's module
    optimization: Literal["none", "basic", "extended", "all"] = "all"
    custom_op_libraries: list[str] = field(default_factory=list)
    timeout: float | None = None


class OrtScripts(WritesScripts):
    @classmethod
    def session_arguments(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        own = checked_settings(settings, OrtSettings)
        same = ("adapter", "optimization", "custom_op_libraries", "timeout")
        return {key: getattr(own, key) for key in same} | {"provider_options": own.providers[0][1]}

    @classmethod
    def may_load_code(cls, settings: Mapping[str, Any]) -> bool:
        """Options may name libraries too, as QNN's backend_path does."""
        own = checked_settings(settings, OrtSettings)
        options = {key for _, options in own.providers for key in options}
        return bool(own.custom_op_libraries or options - {"device_id", "use_tf32"})

    @classmethod
    def reproducer_script(cls, settings: Mapping[str, Any], **case: Any) -> str:
        return _render("repro.py", settings, **case)

    @classmethod
    def workaround_code(
        cls, settings: Mapping[str, Any], model: str, optimization: str, entries: Mapping[str, str], is_edited: bool
    ) -> str:
        changed = ["optimization"] * (optimization != settings.get("optimization")) + ["model"] * is_edited
        facts = {"model": ascii(model), "optimization": optimization, "entries": entries, "changed": changed}
        return _render("workaround.py", settings, **facts)

    @classmethod
    def confirmation_script(cls, settings: Mapping[str, Any], code: str, runs: int) -> str:
        return _render("confirm.py", settings, code=code, runs=runs)

    @classmethod
    def keep_on_cpu(cls, model: ir.Model, nodes: Sequence[ir.Node]) -> tuple[dict[str, str], bool]:
        """onnxruntime matches parts of names. Where that would catch other nodes, the model gets marks instead."""
        names = list(dict.fromkeys(node.name or "" for node in nodes))
        bodies = [model.graph, *(function.graph for function in model.functions.values())]
        others = "\0".join({node.name or "" for body in bodies for node in body.all_nodes() if node not in nodes})
        if all(_PLAIN_NAME.fullmatch(name) and name not in others for name in names):
            return {_BY_NAME: f"cpu({','.join(names)})"}, False
        for node in nodes:
            node.metadata_props["layer_ann"] = _MARK
        return {_BY_MARK: f"cpu(={_MARK})"}, True

    @classmethod
    def requirements(cls, settings: Mapping[str, Any], environment: Mapping[str, Any]) -> str:
        plugin = settings.get("plugin", "")
        used = [each for each in active_packages(environment) if each.get("module", plugin) == plugin]
        runtime = " ".join(f"{each['name']}=={each['version']}" for each in used)
        return f"numpy onnx {runtime or 'onnxruntime'}"

    @classmethod
    def script_failure(cls, message: str) -> Failure:
        return ort_failure(message)


def _render(template: str, settings: Mapping[str, Any], **values: Any) -> str:
    return render(__file__, template, settings=checked_settings(settings, OrtSettings), **values)
