"""Imports onnxruntime with its telemetry off. The worker process runs this file too, so it imports no gpuonnx."""

import importlib
import os
from types import ModuleType


def import_onnxruntime() -> ModuleType:
    """Set ORT_DISABLE_TELEMETRY=0 to leave telemetry on."""
    is_wanted = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "0"
    ort = importlib.import_module("onnxruntime")
    if not is_wanted:  # the variable does nothing in Windows builds, or once onnxruntime has been imported
        ort.disable_telemetry_events()
    return ort
