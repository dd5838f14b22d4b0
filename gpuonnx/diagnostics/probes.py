"""What runs in the child processes. Each probe yields what it knows before each step that may crash."""

import importlib
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx.parser

from gpuonnx import demo
from gpuonnx.diagnostics.run_probe import Facts
from gpuonnx.errors import AdapterError, Error
from gpuonnx.providers.ort_errors import ort_failure
from gpuonnx.providers.ort_import import import_onnxruntime
from gpuonnx.providers.wgpu.device.adapters import choose_adapter, native_adapters
from gpuonnx.providers.wgpu.device.device import open_device
from gpuonnx.session import Session

_MODEL = """<ir_version: 8, opset_import: ["": 13]>
    probe (float[4, 8] x, float[8, 8] w) => (float[4, 8] y) { scores = MatMul(x, w)  y = Softmax(scores) }"""
_ON_CPU = "it did not start or take the nodes, so onnxruntime would run them on the CPU"
_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_PRELOAD = "a call of onnxruntime.preload_dlls()"
# What a Session does for these providers, and the user's own program may not.
HELP = {
    "CUDAExecutionProvider": _PRELOAD,
    "TensorrtExecutionProvider": _PRELOAD,
    "WebGpuExecutionProvider": f"{_SOFTWARE}=1",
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
    yield {"default": choose_adapter().index}


def try_adapter(index: int) -> Iterator[Facts]:
    """Diff the demo's attention model. Every node must be right, and none may fall back to the CPU."""
    sys.modules["onnxruntime"] = None  # type: ignore[assignment]  # a broken build must not fail the adapter
    open_device(choose_adapter(index))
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
    if helped and HELP[name] == _PRELOAD:
        ort.preload_dlls()
    options = ort.SessionOptions()
    options.enable_mem_pattern = False  # as DirectML requires
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if plugin:
        _register(ort, plugin)
        if not (devices := _devices(ort, name)):
            raise Error("it lists no device")
        options.add_provider_for_devices(devices[:1], {})
    yield {}
    model = onnx.parser.parse_model(_MODEL).SerializeToString()
    try:
        session = ort.InferenceSession(model, options, providers=None if plugin else [name], enable_fallback=False)
    except Exception as error:
        raise Error(_ON_CPU if "fallback to CPU EP" in str(error) else ort_failure(str(error)).detail) from None
    if name not in session.get_providers():
        raise Error(_ON_CPU)
    yield {}
    x, w = np.split(np.random.default_rng(0).uniform(-1, 1, (12, 8)).astype(np.float32), [4])
    powers = np.exp(x.astype(np.float64) @ w)
    off_by = np.abs(session.run(None, {"x": x, "w": w})[0] - powers / powers.sum(axis=1, keepdims=True)).max()
    if not off_by < 5e-3:  # some providers compute in float16 or TF32 by default
        raise Error(f"MatMul and Softmax gave a result that is wrong by {off_by:.2g}")
    yield {}


def _register(ort: Any, plugin: str) -> list[str]:
    package = importlib.import_module(plugin)
    ort.register_execution_provider_library(plugin, package.get_library_path())
    return list(package.get_ep_names()) if hasattr(package, "get_ep_names") else [package.get_ep_name()]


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
