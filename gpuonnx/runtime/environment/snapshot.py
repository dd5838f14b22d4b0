"""What a result records of the machine that it came from."""

import platform
from typing import Any

from gpuonnx.runtime.environment.libraries import loaded_libraries
from gpuonnx.runtime.environment.packages import onnxruntime_packages, package_version


def snapshot() -> dict[str, Any]:
    """Plain data, and quick: it opens no device and imports no onnxruntime."""
    return {
        "os": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: package_version(name) for name in ("gpuonnx", "onnx", "numpy", "wgpu")},
        "onnxruntime": onnxruntime_packages(),
        "libraries": loaded_libraries(),
    }
