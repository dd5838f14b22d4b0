"""Runs the self-tests, and derives the warnings from their results."""

import math
import os
from collections.abc import Iterator
from importlib.util import find_spec

from gpuonnx.diagnostics import probes
from gpuonnx.diagnostics.application import inspect_application
from gpuonnx.diagnostics.report import DoctorReport
from gpuonnx.diagnostics.run_probe import Facts, in_child
from gpuonnx.diagnostics.shadowing import packaged_libraries, shadow_warnings
from gpuonnx.errors import InputError
from gpuonnx.runtime.environment.packages import Packages
from gpuonnx.runtime.environment.snapshot import snapshot

_NO_DEVICE_OF_ITS_OWN = ("CPUExecutionProvider", "AzureExecutionProvider")


def doctor(app: str | os.PathLike[str] | None = None, *, timeout: float = 120) -> DoctorReport:
    """Test each adapter and onnxruntime provider, and list the GPU libraries that they load.

    Args:
        app: A Windows executable, a folder with one, or a .NET program's DLL. The onnxruntime and DirectML libraries
            that it would load are compared with Python's. It is read, and never run.
        timeout: The seconds that each test may take. It runs in a child process, so a crash or hang is only reported.
    """
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if not isinstance(app, str | os.PathLike | None):
        raise InputError(f"app must be the path of an executable, not {app!r}.")
    facts, packaged = snapshot(), packaged_libraries()
    facts["app"] = None if app is None else inspect_application(app, packaged)
    listed = in_child(probes.list_adapters, timeout=timeout)
    facts["adapters"] = listed.get("adapters", [])
    warnings = _test_adapters(listed, timeout)
    onnxruntime = facts["onnxruntime"]
    warnings += _package_warnings(onnxruntime)
    warnings += _examine_onnxruntime(onnxruntime, timeout)

    tested = [*facts["adapters"], *onnxruntime["providers"]]
    tests = [entry[key] for entry in tested for key in ("self_test", "with_help") if entry.get(key)]
    versions = {library["path"]: library["version"] for library in packaged}
    for process in (facts, onnxruntime, *tests):
        for library in process["libraries"]:  # a .so in a wheel seldom has its version in its name
            known = listed.get("wgpu-native") if library["kind"] == "wgpu" else versions.get(library["path"])
            library["version"] = known or library["version"]
        warnings += shadow_warnings(process["libraries"], packaged)
    warnings += facts["app"]["warnings"] if facts["app"] else []
    return DoctorReport({**facts, "warnings": list(dict.fromkeys(warnings))})


def _test_adapters(listed: Facts, timeout: float) -> list[str]:
    """Add each adapter's self-test to it, and return the warnings."""
    adapters = listed.get("adapters", [])
    for adapter in adapters:
        adapter["self_test"] = in_child(probes.try_adapter, adapter["index"], timeout=timeout)
    # A Session goes past an adapter that refuses to open, but not past one that crashes or computes wrongly.
    choices = [adapters[index] for index in listed.get("candidates", [])]
    default = next((each for each in choices if not each["self_test"].get("refused")), choices and choices[0])
    for adapter in adapters:
        adapter["default"] = adapter is default
    passing = [adapter for adapter in adapters if not adapter["self_test"]["failure"]]
    warnings = []
    if listed["failure"]:
        warnings.append(listed["failure"] if "adapters" in listed else f"Listing the adapters failed: {_why(listed)}")
    elif passing and not any(adapter["default"] for adapter in passing):
        index = passing[0]["index"]
        warnings.append(
            f"The default adapter fails its self-test. Pass adapter={index}, or set GPUONNX_ADAPTER={index}."
        )
    if default and default is not choices[0]:
        warnings.append(
            f"Adapter {choices[0]['index']} cannot be opened, so the default is adapter {default['index']}."
        )
    if passing and all(adapter["type"] == "software" for adapter in passing):
        warnings.append("Only software adapters work here, and their results say nothing of a hardware GPU.")
    if listed.get("advice"):
        warnings.append(listed["advice"])
    return warnings


def _package_warnings(packages: Packages) -> Iterator[str]:
    for names in packages["conflicts"]:
        yield (
            f"{' and '.join(names)} install into the same folder and overwrite each other. "
            f"Run `pip uninstall {' '.join(names)}`, and then install only one."
        )
    for build in packages["builds"]:
        if build["state"] == "missing":
            yield (
                f"{build['name']} is installed but its files are gone, as happens when another build is uninstalled. "
                f"Run `pip install --force-reinstall {build['name']}`."
            )
        elif build["state"] == "hidden":
            yield f"{build['name']} in {build['folder']} is hidden by an onnxruntime earlier on sys.path."


def _examine_onnxruntime(facts: Facts, timeout: float) -> list[str]:
    """Add the imported build and its providers to the facts, and return the warnings."""
    facts |= {"version": None, "path": None, "providers": [], "libraries": []}
    if not find_spec("onnxruntime"):
        return [f"{plugin['name']} needs onnxruntime, which is not installed." for plugin in facts["plugins"]]
    warnings = []
    for plugin in (None, *(plugin["module"] for plugin in facts["plugins"])):
        listed = in_child(probes.list_providers, plugin, timeout=timeout)
        if "version" not in listed:
            return [f"onnxruntime cannot be imported: {_why(listed)}"]
        if plugin is None:
            facts |= {key: listed[key] for key in ("version", "path", "libraries")}
        if listed["failure"]:
            warnings.append(f"Listing the providers of {plugin or 'onnxruntime'} failed: {_why(listed)}")
        for name, devices in listed.get("providers", {}).items():
            provider = {"name": name, "plugin": plugin, "devices": devices, "self_test": None, "with_help": None}
            facts["providers"].append(provider)
            if name not in _NO_DEVICE_OF_ITS_OWN:
                warnings += _test_provider(provider, timeout)
    return warnings


def _test_provider(provider: Facts, timeout: float) -> list[str]:
    """Test the provider as an ordinary program starts it, to see which libraries that loads; then with help."""
    name = provider["name"]
    provider["self_test"] = in_child(probes.try_provider, name, provider["plugin"], False, timeout=timeout)
    if not provider["self_test"]["failure"]:
        return []
    if aid := probes.HELP.get(name):
        test = in_child(probes.try_provider, name, provider["plugin"], True, timeout=timeout)
        provider["with_help"] = {**test, "help": aid.needs}
        if not test["failure"]:
            return [f"{name} works only with {aid.needs}. {aid.session}; your own program needs it too."]
    return [f"{name} is installed, but fails its self-test. {aid.otherwise if aid else ''}".strip()]


def _why(answer: Facts) -> str:
    return "\n".join([answer["failure"], *answer["output"]])
