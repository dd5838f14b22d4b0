from functools import cache, partial

import pytest

import gpuonnx
from gpuonnx import demo


@cache
def _obstacle():
    try:
        gpuonnx.Session(demo.MODEL, "ort:webgpu").close()
    except gpuonnx.ProviderError as error:
        return f"needs a GPU, or lavapipe from Mesa 26: {str(error)[:200]}"
    return None


@pytest.fixture
def webgpu():
    """Makes Sessions on ONNX Runtime's real WebGPU plugin."""
    if _obstacle():
        pytest.skip(_obstacle())
    return partial(gpuonnx.Session, provider="ort:webgpu")
