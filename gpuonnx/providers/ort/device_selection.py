"""What is known of each execution provider by name, and the selection of a provider and one of its devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import Any, Self

from gpuonnx.errors import AdapterError, ProviderError
from gpuonnx.providers.wgpu.device.adapters import Adapter, adapters, native_adapters
from gpuonnx.text import suggestion

CPU = "CPUExecutionProvider"
_SUFFIX = "ExecutionProvider"
_ALIASES = {"directml": "dml", "trt": "tensorrt"}
_NO_ACCELERATOR = "(software: it runs on the CPU)"
# How options spell False and True. The others take 0 and 1.
_BOOLEANS = {"tensorrt": ("False", "True"), "dml": ("false", "true"), "openvino": ("false", "true")}
_PACKAGES = {
    "coreml": "onnxruntime, on macOS",
    "cuda": "onnxruntime-gpu",
    "dml": "onnxruntime-directml, on Windows",
    "openvino": "onnxruntime-openvino",
    "qnn": "onnxruntime-qnn",
    "tensorrt": "onnxruntime-gpu, and TensorRT itself",
    "webgpu": "onnxruntime and onnxruntime-ep-webgpu",
}
_FULL_PRECISION = {
    "coreml": 'provider_options={"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU"}',
    "cuda": 'provider_options={"use_tf32": 0}',
    "openvino": 'provider_options={"precision": "FP32"}',
    "qnn": 'provider_options={"enable_htp_fp16_precision": 0}',
    "tensorrt": 'NVIDIA_TF32_OVERRIDE=0 in the environment, and "trt_fp16_enable" and "use_tf32" off',
}


@dataclass(frozen=True)
class DeviceSelection:
    providers: list[tuple[str, dict[str, str]]]  # with their options; the chosen one is first
    plugin_device: int | None  # its index among the worker's devices
    device: str  # a description
    wgpu_adapter: Adapter | None  # the same GPU as wgpu sees it, where that is known
    plugin: tuple[str, int] | None = None  # its module, and the device's index among the plugin's
    unnamed_cuda_device: int | None = None  # its device_id, where onnxruntime does not say which GPU that is

    @property
    def provider(self) -> str:
        return self.providers[0][0]

    def named(self, name: str) -> Self:
        """With the name that the driver gives. Among several GPUs of one name, wgpu's cannot be told."""
        alike = [adapter for adapter in adapters() if adapter.name == name]
        is_one_gpu = len({adapter.backend for adapter in alike}) == len(alike) > 0
        return replace(self, device=f"{name} (GPU)", wgpu_adapter=alike[0] if is_one_gpu else None) if name else self


def short_name(name: str) -> str:
    short = name.lower().removeprefix("ort:").removesuffix(_SUFFIX.lower())
    return _ALIASES.get(short, short)


def install_advice(name: str) -> str:
    package = _PACKAGES.get(short_name(name), "a build of onnxruntime that has it")
    return f"Install {package}. Builds of onnxruntime overwrite each other, so uninstall any other first."


def full_precision_switch(name: str) -> str:
    """How to make the provider compute float32 nodes in float32. Empty where no way is known."""
    return _FULL_PRECISION.get(short_name(name), "")


def prepare_choice(name: str) -> None:
    """List the adapters that will name the device. It takes about as long as a worker's start, so do both at once."""
    if short_name(name) in ("cuda", "tensorrt", "webgpu"):
        native_adapters()


def choose(name: str, adapter: object, options: Mapping[str, Any], survey: Mapping[str, Any]) -> DeviceSelection:
    provider = _full_name(name, survey)
    booleans = _BOOLEANS.get(short_name(provider), ("0", "1"))
    texts = {key: booleans[value] if isinstance(value, bool) else str(value) for key, value in options.items()}
    if short_name(provider) == "qnn" and "backend_path" not in texts:
        texts.setdefault("backend_type", "htp")  # the NPU, which is the default only on ARM
    listed = [(at, facts) for at, facts in enumerate(survey["devices"]) if facts["provider"] == provider]
    listed.sort(key=lambda pair: pair[1]["type"] == "CPU")
    if provider in survey["plugins"]:
        if not listed:
            raise ProviderError(f"{provider} is installed, but finds no device. `gpuonnx doctor` lists the drivers.")
        at, facts = _pick(adapter, listed, provider)
        plugin = survey["plugins"][provider], listed.index((at, facts))
        device, wgpu_adapter = _identify(facts)
        return DeviceSelection(
            [(provider, texts)], at, _processor(provider, texts, survey) or device, wgpu_adapter, plugin
        )

    device, wgpu_adapter = "its default device", None
    if isinstance(adapter, int) or (isinstance(adapter, str) and adapter.isdigit() and len(adapter) == 1):
        texts["device_id"] = str(adapter)
    elif adapter is not None:
        texts = _pick(adapter, listed, provider)[1]["options"] | texts
    is_cuda, unnamed = short_name(provider) in ("cuda", "tensorrt"), None
    if device_id := texts.get("device_id", "0" if is_cuda else ""):
        same = [facts for _, facts in listed if facts["options"].get("device_id") == device_id]
        device, wgpu_adapter = _identify(same[0]) if same else (f"its device {device_id}", None)
        unnamed = int(device_id) if is_cuda and not wgpu_adapter and device_id.isdecimal() else None
    providers = [(provider, texts)]
    if short_name(provider) == "tensorrt" and "CUDAExecutionProvider" in survey["available"]:
        # As onnxruntime's documentation advises, CUDA takes the nodes that TensorRT does not.
        providers.append(("CUDAExecutionProvider", {"device_id": texts.get("device_id", "0")}))
    device = _processor(provider, texts, survey) or device
    return DeviceSelection(providers, None, device, wgpu_adapter, unnamed_cuda_device=unnamed)


def _processor(provider: str, options: Mapping[str, str], survey: Mapping[str, Any]) -> str:
    """For providers whose options choose between processors: the one that runs. Empty for the others."""
    if short_name(provider) == "openvino":
        # An option may list several, as in AUTO:GPU,CPU. Without one, the build decides, as in CPU-OPENVINO_CPU.
        kind = options.get("device_type") or survey["built_for"].partition("OPENVINO_")[2]
        if not kind or ":" in kind or kind == "AUTO":
            return "a processor that OpenVINO chooses, which may be the CPU"
        return f"OpenVINO's CPU device {_NO_ACCELERATOR}" if kind.startswith("CPU") else f"OpenVINO's {kind} device"
    if short_name(provider) == "qnn":
        backend = PureWindowsPath(options.get("backend_path") or options["backend_type"]).name.lower()
        if "cpu" in backend:
            return f"QNN's CPU back end {_NO_ACCELERATOR}"
        if "htp" not in backend:
            return f"QNN's back end {backend}"
        is_arm = survey["machine"] in ("arm64", "aarch64")
        return "QNN's HTP (NPU)" if is_arm else f"QNN's HTP simulator {_NO_ACCELERATOR}"
    return "the CPU" if provider == CPU else ""


def _full_name(name: str, survey: Mapping[str, Any]) -> str:
    available = {short_name(full): str(full) for full in survey["available"]}
    if short_name(name) in available:
        return available[short_name(name)]
    known = {*_PACKAGES, *map(short_name, survey["known"])}
    hint = f" {install_advice(name)}" if short_name(name) in known else suggestion(short_name(name), known)
    offered = ", ".join(f"ort:{short}" for short in available)
    broken = "".join(f"\n{line}" for line in survey["broken"])
    raise ProviderError(f"onnxruntime {survey['version']} has no provider {name!r}. It has {offered}.{hint}{broken}")


def _pick(wanted: object, listed: Sequence[tuple[int, Any]], provider: str) -> tuple[int, Any]:
    for index, (at, facts) in enumerate(listed):
        words = f"{facts['name']} {facts['vendor']} {facts['type']} {_identify(facts)[0]}".lower()
        is_named = isinstance(wanted, str) and not (wanted.isdigit() and len(wanted) == 1) and wanted.lower() in words
        if is_named or str(wanted or 0) == str(index) or (wanted is not None and wanted == _identify(facts)[1]):
            return at, facts
    choices = "".join(f"\n  {index}: {_identify(facts)[0]}" for index, (_, facts) in enumerate(listed))
    remedy = f"It has:{choices}" if listed else "It lists none by name, so give its device_id as a number."
    raise AdapterError(f"No device of {provider} matches {wanted!r}. {remedy}")


def _identify(facts: Mapping[str, Any]) -> tuple[str, Adapter | None]:
    if facts["type"] != "CPU":
        for adapter, native in native_adapters().items():
            if (native.info["vendor_id"], native.info["device_id"]) == tuple(facts["ids"]):
                return f"{adapter.name} ({facts['type']})", adapter
        return f"{facts['name'] or facts['vendor']} ({facts['type']})", None
    if short_name(facts["provider"]) != "webgpu":
        return "the CPU", None
    # Where onnxruntime discovers no GPU, as in containers, this provider picks an adapter without saying which.
    usable = [adapter for adapter in adapters() if adapter.backend != "OpenGL"]
    if len(usable) == 1:
        return str(usable[0]), usable[0]
    if all(adapter.software for adapter in usable):
        return "a software adapter", None
    return "an adapter of its own choosing, which may be a software adapter", None
