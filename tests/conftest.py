import os
import signal
import sys
from functools import cache, partial

import pytest
from hypothesis import HealthCheck, settings

import gpuonnx
from gpuonnx import demo

pytest_plugins = ["tests.support.ledger"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=500)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

# A job in the background starts with SIGINT ignored, which its children inherit. Some tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# For the tests that import onnxruntime themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(params=["onnxruntime", "onnx.reference"])
def each_reference(request, monkeypatch):
    """Runs a test with onnxruntime, and again as if it were not installed."""
    if request.param == "onnx.reference":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    return request.param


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


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """A file's tests share a worker, and so their fixtures. Those marked `spread` go to any."""
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("browser")
        if item.path.parent.name == "integration":
            item.add_marker("slow")
        if not item.get_closest_marker("spread"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs all that the tests need, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("GPUONNX_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped, which GPUONNX_NO_SKIPS forbids: {report.longrepr}"
    return report
