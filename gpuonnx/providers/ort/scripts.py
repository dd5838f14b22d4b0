"""Reproducers and workarounds that need only onnxruntime, from a run's saved settings."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from gpuonnx.errors import Failure
from gpuonnx.providers.ort.settings import BY_MARK, BY_NAME, OrtSettings
from gpuonnx.providers.ort_errors import ort_failure
from gpuonnx.runtime.environment.packages import active_packages
from gpuonnx.runtime.provider.abilities import Switch, WritesScripts
from gpuonnx.runtime.provider.templating import checked_settings, render

_MARK = "keep_on_cpu"
_PLAIN_NAME = re.compile(r"[\w/.:-]+", re.ASCII)


class OrtScripts(WritesScripts):
    @classmethod
    def session_arguments(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        own = checked_settings(settings, OrtSettings)
        same = "adapter optimization custom_op_libraries timeout provider_options session_config python io_binding"
        return {key: getattr(own, key) for key in same.split()}

    @classmethod
    def may_load_code(cls, settings: Mapping[str, Any]) -> bool:
        return checked_settings(settings, OrtSettings).may_load_code

    @classmethod
    def reproducer_script(cls, settings: Mapping[str, Any], **case: Any) -> str:
        own = checked_settings(settings, OrtSettings)
        return _render("repro.py", own.uncached() if case["is_whole"] else own.for_sub_models(), **case)

    @classmethod
    def workaround_code(
        cls, settings: Mapping[str, Any], model: str, optimization: str, switch: Switch, is_edited: bool
    ) -> str:
        changed = ["optimization"] * (optimization != settings.get("optimization")) + ["model"] * is_edited
        changed += [*switch.session_config, *["provider_options"] * bool(switch.provider_options)]
        own = checked_settings(settings, OrtSettings).uncached().switched(switch)
        return _render("workaround.py", own, model=ascii(model), optimization=optimization, changed=changed)

    @classmethod
    def confirmation_script(cls, settings: Mapping[str, Any], code: str, switch: Switch, runs: int) -> str:
        return _render("confirm.py", checked_settings(settings, OrtSettings).switched(switch), code=code, runs=runs)

    @classmethod
    def keep_on_cpu(cls, model: ir.Model, nodes: Sequence[ir.Node]) -> tuple[dict[str, str], bool]:
        """onnxruntime matches parts of names. Where that would catch other nodes, the model gets marks instead."""
        names = list(dict.fromkeys(node.name or "" for node in nodes))
        bodies = [model.graph, *(function.graph for function in model.functions.values())]
        others = "\0".join({node.name or "" for body in bodies for node in body.all_nodes() if node not in nodes})
        if all(_PLAIN_NAME.fullmatch(name) and name not in others for name in names):
            return {BY_NAME: f"cpu({','.join(names)})"}, False
        for node in nodes:
            node.metadata_props["layer_ann"] = _MARK
        return {BY_MARK: f"cpu(={_MARK})"}, True

    @classmethod
    def requirements(cls, settings: Mapping[str, Any], environment: Mapping[str, Any]) -> str:
        plugin = settings.get("plugin", "")
        used = [each for each in active_packages(environment) if each.get("module", plugin) == plugin]
        runtime = " ".join(f"{each['name']}=={each['version']}" for each in used)
        return f"{'numpy' if settings.get('python') else 'numpy onnx'} {runtime or 'onnxruntime'}"

    @classmethod
    def script_failure(cls, message: str) -> Failure:
        return ort_failure(message)


def _render(template: str, settings: OrtSettings, **values: Any) -> str:
    source = Path(__file__).with_name("io_binding.py").read_text(encoding="utf-8")
    return render(__file__, template, settings=settings, bound_session=source[source.index("class Bound") :], **values)
