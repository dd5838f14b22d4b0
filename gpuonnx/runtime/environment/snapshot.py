"""The environment that a result records, and the differences between two of them."""

import platform
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

from gpuonnx.runtime.environment.libraries import loaded_libraries
from gpuonnx.runtime.environment.packages import onnxruntime_packages, package_version

Difference = tuple[str, str | None, str | None]  # what, and its value in each run; None where a run has none


def snapshot() -> dict[str, Any]:
    """Plain data, and quick: it opens no device and imports no onnxruntime."""
    return {
        "os": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: package_version(name) for name in ("gpuonnx", "onnx", "numpy", "wgpu")},
        "onnxruntime": onnxruntime_packages(),
        "libraries": loaded_libraries(),
    }


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[Difference]:
    """The environments may come from other releases, so nothing is assumed of their form."""
    a, b = _flat(first), _flat(second)
    return [(what, a.get(what), b.get(what)) for what in {**a, **b} if a.get(what) != b.get(what)]


def _flat(environment: Mapping[str, Any]) -> dict[str, str]:
    found: dict[str, set[str]] = {}  # a process may hold two copies of one library
    for what, text in _facts("", environment):
        found.setdefault(what, set()).add(text)
    return {what: ", ".join(sorted(texts)) for what, texts in found.items()}


def _facts(what: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _facts(f"{what}: {key}" if what else key, part)
    elif isinstance(value, list):
        for item in value:
            yield from _component(what, item) if isinstance(item, Mapping) else [(what, str(item))]
    elif value is not None and value != "":
        yield what, str(value)


def _component(what: str, item: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A library or a package counts by its name and version. Its folder differs between any two machines."""
    name = item.get("name") or PureWindowsPath(str(item.get("path"))).name.lower()  # which splits at either slash
    state = "" if item.get("state") in (None, "active") else f" ({item['state']})"
    yield f"{what}: {name}", f"{item.get('version') or 'version unknown'}{state}"
