"""Finds providers by name: the built-in ones, and those that packages add under the entry point group."""

import os
from collections.abc import Iterable, Sequence
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from gpuonnx.errors import InputError, ProviderError
from gpuonnx.providers.cpu.provider import CpuProvider
from gpuonnx.runtime.provider.base import Provider, ProviderOptions
from gpuonnx.runtime.provider.kernel import KernelRegistry
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.text import listing

GROUP = "gpuonnx.providers"
_BUILT_IN = {
    "wgpu": "gpuonnx.providers.wgpu.provider:WgpuProvider",
    "cpu": "gpuonnx.providers.cpu.provider:CpuProvider",
    "ort": "gpuonnx.providers.ort.provider:OrtProvider",
}


def find_provider(name: object, default: type[Provider] | None = None) -> type[Provider]:
    """The part of a name before any colon chooses the class, and the rest is for that class to read."""
    key = "ort" if str(name).endswith("ExecutionProvider") else str(name).partition(":")[0].lower()
    key = str(name) if key in ("wgpu", "cpu") else key  # these take no suffix
    found = [EntryPoint(key, _BUILT_IN[key], GROUP)] if key in _BUILT_IN else list(entry_points(group=GROUP, name=key))
    if not found and default:
        return default
    if not found or not isinstance(name, str):
        added = sorted(entry_points(group=GROUP).names)
        raise InputError(
            f"There is no provider {name!r}. The providers are {listing(['wgpu', 'cpu', *added])} and ONNX Runtime's, "
            "such as 'ort:dml', 'ort:cuda' and 'ort:webgpu'."
        )
    try:
        loaded = found[0].load()
    except Exception as error:
        raise ProviderError(f"The provider {name!r} cannot be imported from {found[0].value}: {error}") from error
    if not (isinstance(loaded, type) and issubclass(loaded, Provider)):
        raise ProviderError(f"The provider {name!r}, {found[0].value}, is not a subclass of gpuonnx.Provider.")
    return loaded


def open_provider(options: ProviderOptions) -> Provider:
    provider = find_provider(options.name)
    for argument in ("provider_options", "custom_op_libraries", "session_config", "python", "io_binding"):
        if getattr(options, argument):
            require_accepted(provider, options.name, argument)
    return provider(options)


def require_accepted(provider: type[Provider], name: str, argument: str) -> None:
    if argument not in provider.accepts:
        owner = "the 'wgpu' provider" if argument in ("kernels", "sanitize") else "ONNX Runtime's providers"
        hint = " Give this one its operators with custom_op_libraries=." * (
            argument == "kernels" and "custom_op_libraries" in provider.accepts
        )
        raise InputError(f"The provider {name!r} does not take {argument}=, which is for {owner}.{hint}")


def open_reference(kernels: KernelRegistry | None = None, libraries: Sequence[str] = ()) -> Reference:
    return CpuProvider(ProviderOptions("cpu", kernels=kernels or KernelRegistry(), custom_op_libraries=libraries))


def library_paths(libraries: Iterable[str | os.PathLike[str]]) -> list[str]:
    paths = [Path(library) for library in ([libraries] if isinstance(libraries, str | os.PathLike) else libraries)]
    for path in paths:
        if not path.is_file():
            raise InputError(f"The custom-op library {path} does not exist.")
    return [str(path.absolute()) for path in paths]
