"""The doctor's report, as data and as text."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from gpuonnx.diagnostics.application import Application
from gpuonnx.diagnostics.dll_search import DllFile
from gpuonnx.diagnostics.run_probe import Facts
from gpuonnx.providers.wgpu.device.adapters import Adapter
from gpuonnx.runtime.environment.libraries import Library
from gpuonnx.text import count, printable

# The limits that decide whether a model fits. `to_dict` has every limit and feature.
_LIMITS = (
    "max-buffer-size",
    "max-storage-buffer-binding-size",
    "max-storage-buffers-per-shader-stage",
    "max-compute-workgroup-storage-size",
    "max-compute-invocations-per-workgroup",
    "max-compute-workgroups-per-dimension",
)
_GRAPHICS_ONLY = re.compile(
    "texture|depth|blend|filterable|render|vertex|draw|bgra8|polygon|clip-|multiview|raster|primitive|mesh|barycentric"
    "|address-mode|multisample|ray-|acceleration|first-instance"
)


class DoctorReport:
    """What `gpuonnx.doctor` found. It shows as text."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts

    @property
    def ok(self) -> bool:
        """Whether at least one adapter passed its self-test."""
        return self._passed > 0

    @property
    def warnings(self) -> list[str]:
        """A message for each thing that needs attention."""
        return list(self._facts["warnings"])

    def to_dict(self) -> dict[str, Any]:
        """As JSON: `ok`, `os`, `python`, `packages`, `adapters`, `onnxruntime`, `libraries`, `app`, `warnings`."""
        return {"ok": self.ok, **deepcopy(self._facts)}

    @property
    def _passed(self) -> int:
        return sum(not adapter["self_test"]["failure"] for adapter in self._facts["adapters"])

    def __repr__(self) -> str:
        facts = self._facts
        versions = ", ".join(f"{name} {version}" for name, version in facts["packages"].items())
        sections = {
            "System": [f"{facts['os']}, Python {facts['python']}", versions],
            "Adapters": [line for adapter in facts["adapters"] for line in _adapter_lines(adapter)],
            "onnxruntime": list(_onnxruntime_lines(facts["onnxruntime"])),
            "GPU libraries loaded": list(_library_lines(facts)),
            "Application": list(_application_lines(facts["app"])) if facts["app"] else [],
            "Warnings": ["- " + warning.replace("\n", "\n  ") for warning in self.warnings],
        }
        blocks = [f"{title}\n" + textwrap.indent("\n".join(lines), "  ") for title, lines in sections.items() if lines]
        total = len(facts["adapters"])
        passed = (
            f"{self._passed} of {count(total, 'adapter')} passed the self-test" if total else "No adapter was found"
        )
        verdict = f"{passed}; {count(len(self.warnings), 'warning')}."
        return printable("\n\n".join([*blocks, verdict]))


def _adapter_lines(facts: Facts) -> Iterator[str]:
    adapter = Adapter(*(facts[key] for key in ("index", "name", "vendor", "type", "backend", "driver")))
    yield f"{adapter.index}: {adapter}{' [default]' if facts['default'] else ''}"
    yield from _test_lines(facts["self_test"])
    yield f"   driver: {adapter.vendor}, {adapter.driver or 'version unknown'}"
    yield _wrapped("compute features", (name for name in facts["features"] if not _GRAPHICS_ONLY.search(name)))
    yield _wrapped("limits", (f"{name}={facts['limits'][name]}" for name in _LIMITS if name in facts["limits"]))


def _wrapped(label: str, words: Iterable[str]) -> str:
    text = f"{label}: {', '.join(words) or 'none'}"
    return textwrap.fill(text, 116, initial_indent="   ", subsequent_indent="     ", break_on_hyphens=False)


def _test_lines(test: Facts) -> Iterator[str]:
    outcome = "FAILED: " + test["failure"].replace("\n", "\n     ") if test["failure"] else "passed"
    yield f"   self-test with {test['help']}: {outcome}" if "help" in test else f"   self-test: {outcome}"
    yield from (f"     | {line}" for line in test["output"])


def _onnxruntime_lines(facts: Facts) -> Iterator[str]:
    for build in facts["builds"]:
        state = "" if build["state"] == "active" else f" [{build['state']}]"
        yield f"{build['name']} {build['version']} in {build['folder']}{state}"
    if facts["version"] and all(build["folder"] != facts["path"] for build in facts["builds"]):
        yield f"imported: {facts['version']} from {facts['path']}"
    elif not facts["builds"]:
        yield "None is usable, so onnx.reference serves as the CPU reference."
    yield from (f"{plugin['name']} {plugin['version']} (plugin)" for plugin in facts["plugins"])
    for provider in facts["providers"]:
        yield provider["name"]
        for device in provider["devices"]:
            name = device["metadata"].get("Description") or f"{device['vendor_id']:04x}:{device['device_id']:04x}"
            yield "   device: " + " ".join(filter(None, (device["type"], device["vendor"], name)))
        tests = _tests(provider)
        for test in tests[-1:] if all(test["failure"] == tests[0]["failure"] for test in tests) else tests:
            yield from _test_lines(test)


def _tests(provider: Facts) -> list[Facts]:
    return [test for test in (provider["self_test"], provider["with_help"]) if test]


def _library_lines(facts: Facts) -> Iterator[str]:
    users: dict[str, list[Library]] = {
        "this process": facts["libraries"],
        "wgpu": [library for adapter in facts["adapters"] for library in adapter["self_test"]["libraries"]],
        "onnxruntime": facts["onnxruntime"]["libraries"],
    }
    for provider in facts["onnxruntime"]["providers"]:
        loaded = [library for test in _tests(provider) for library in test["libraries"]]
        users[provider["name"]] = [library for library in loaded if library not in users["onnxruntime"]]
    for user, libraries in users.items():
        lines = [f"   {each['kind']:<20} {each['version'] or '?':<12} {each['path']}" for each in libraries]
        yield from (f"by {user}", *dict.fromkeys(lines)) if lines else ()


def _application_lines(app: Application) -> Iterator[str]:
    yield app["path"] + (f" ({app['architecture']})" if app["architecture"] else "")
    for choice in app["libraries"]:
        yield f"{choice['name']} (Python has {choice['python'] or 'none'})"
        if app["architecture"]:
            yield f"   would load: {_copy_text(choice['taken']) if choice['taken'] else 'none found'}"
        for copy in choice["others"]:
            yield f"   {'not loaded' if app['architecture'] else 'beside it'}: {_copy_text(copy)}"


def _copy_text(copy: DllFile) -> str:
    details = filter(None, (copy["version"] or "version unknown", copy["architecture"], copy["origin"]))
    return f"{copy['path']} ({', '.join(details)})"
