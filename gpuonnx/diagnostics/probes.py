"""What runs in the child processes. Each probe yields what it knows before each step that may crash."""

import importlib
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import onnx.parser

from gpuonnx import demo
from gpuonnx.diagnostics.run_probe import Facts, error_text
from gpuonnx.errors import AdapterError, Error
from gpuonnx.providers.ort_errors import ort_failure
from gpuonnx.providers.ort_import import import_onnxruntime
from gpuonnx.providers.wgpu.device.adapters import candidates, choose_adapter, missing_driver_advice, native_adapters
from gpuonnx.providers.wgpu.device.device import open_device
from gpuonnx.session import Session

_MODEL = """<ir_version: 8, opset_import: ["": 13]>
    probe (float[4, 8] x, float[8, 8] w) => (float[4, 8] y) { scores = MatMul(x, w)  y = Softmax(scores) }"""
_ON_CPU = "it did not start or take the nodes, so onnxruntime would run them on the CPU"
_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_PRELOAD = "a call of onnxruntime.preload_dlls()"


@dataclass(frozen=True)
class Help:
    """What a provider may need to start, and the user's own program may not do."""

    needs: str
    options: dict[str, str] = field(default_factory=dict)
    session: str = "A gpuonnx Session does that"
    otherwise: str = ""  # advice for when it fails even so


HELP = {
    "CUDAExecutionProvider": Help(_PRELOAD),
    "DmlExecutionProvider": Help("the option device_id=0", {"device_id": "0"}, "Give a gpuonnx Session adapter=0"),
    "QNNExecutionProvider": Help("the option backend_type=htp", {"backend_type": "htp"}),
    "TensorrtExecutionProvider": Help(
        _PRELOAD,
        otherwise="onnxruntime.preload_dlls() loads only CUDA and cuDNN. TensorRT's own libraries must be in a folder "
        "of PATH on Windows, or of LD_LIBRARY_PATH on Linux.",
    ),
    "WebGpuExecutionProvider": Help(f"{_SOFTWARE}=1"),
}


def list_adapters() -> Iterator[Facts]:
    found = native_adapters().items()
    yield {"wgpu-native": ".".join(map(str, importlib.import_module("wgpu.backends.wgpu_native").lib_version_info))}
    yield {
        "adapters": [
            {**asdict(adapter), "features": sorted(native.features), "limits": dict(native.limits)}
            for adapter, native in found
        ]
    }
    yield {"candidates": [adapter.index for adapter in candidates()], "advice": missing_driver_advice()}


def try_adapter(index: int) -> Iterator[Facts]:
    """Diff the demo's attention model. Every node must be right, and none may fall back to the CPU."""
    sys.modules["onnxruntime"] = None  # type: ignore[assignment]  # a broken build must not fail the adapter
    try:
        open_device(choose_adapter(index))
    except AdapterError:
        yield {"refused": True}
        raise
    yield {}
    diff = Session(demo.MODEL, adapter=index, progress=False).diff()
    if diff.culprits:
        raise AdapterError(repr(diff.culprits[0]))
    nodes = [node for node in diff.to_dict()["nodes"] if node["placement"] != "host"]
    for node in nodes:
        if node["verdict"] != "ok":
            raise AdapterError(f"{node['op_type']} was not checked: {node['reason']}")
    yield {"nodes": len(nodes)}


def list_providers(plugin: str | None) -> Iterator[Facts]:
    """The providers of the installed build, or those that one plugin package adds."""
    ort = import_onnxruntime()
    yield {"version": ort.__version__, "path": ort.__path__[0]}
    names = _register(ort, plugin) if plugin else ort.get_available_providers()
    yield {"providers": {name: [] for name in names}}
    yield {"providers": {name: [_device(found.device) for found in _devices(ort, name)] for name in names}}


def try_provider(name: str, plugin: str | None, helped: bool) -> Iterator[Facts]:
    """Run two nodes on a provider, which is when it loads its libraries."""
    if helped:
        os.environ.setdefault(_SOFTWARE, "1")
    ort = import_onnxruntime()
    if helped and HELP[name].needs == _PRELOAD:
        ort.preload_dlls()
    given = HELP[name].options if helped else {}
    options = ort.SessionOptions()
    options.enable_mem_pattern = False  # as DirectML requires
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if plugin:
        _register(ort, plugin)
        if not (devices := _devices(ort, name)):
            raise Error("it lists no device")
        options.add_provider_for_devices(devices[:1], given)
    yield {}
    model = onnx.parser.parse_model(_MODEL).SerializeToString()
    try:
        providers = None if plugin else [(name, given)]
        session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    except Exception as error:
        text = error_text(error)
        raise Error(_ON_CPU if "fallback to CPU EP" in text else ort_failure(text).detail) from None
    if name not in session.get_providers():
        raise Error(_ON_CPU)
    yield {}
    x, w = np.split(np.random.default_rng(0).uniform(-1, 1, (12, 8)).astype(np.float32), [4])
    powers = np.exp(x.astype(np.float64) @ w)
    try:
        [y] = session.run(None, {"x": x, "w": w})
    except Exception as error:
        raise Error(ort_failure(error_text(error)).detail) from None
    off_by = np.abs(y - powers / powers.sum(axis=1, keepdims=True)).max()
    if not off_by < 5e-3:  # some providers compute in float16 or TF32 by default
        raise Error(f"MatMul and Softmax gave a result that is wrong by {off_by:.2g}")
    yield {}


def _register(ort: Any, plugin: str) -> list[str]:
    package = importlib.import_module(plugin)
    names = list(package.get_ep_names()) if hasattr(package, "get_ep_names") else [package.get_ep_name()]
    # Some plugins call their provider by the name that they are registered under.
    ort.register_execution_provider_library(names[0], package.get_library_path())
    return names


def _devices(ort: Any, name: str) -> list[Any]:
    """Old builds list none."""
    return [device for device in getattr(ort, "get_ep_devices", list)() if device.ep_name == name]


def _device(device: Any) -> Facts:
    return {
        "type": device.type.name,
        "vendor": device.vendor,
        "vendor_id": device.vendor_id,
        "device_id": device.device_id,
        "metadata": dict(device.metadata),
    }
