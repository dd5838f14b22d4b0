from types import SimpleNamespace

import pytest
import wgpu

import gpuonnx
from gpuonnx import demo
from gpuonnx.providers.wgpu.device.adapters import choose_adapter, native_adapters


@pytest.fixture
def machine_with(monkeypatch):
    """Stands in for hardware that the test machine lacks. An adapter is (name, vendor id, type, backend, driver)."""

    def install(*adapters):
        keys = ("device", "vendor_id", "adapter_type", "backend_type", "description")
        infos = [{"vendor": "", "description": ""} | dict(zip(keys, adapter, strict=False)) for adapter in adapters]
        monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: [SimpleNamespace(info=i) for i in infos])
        monkeypatch.setattr("gpuonnx.providers.wgpu.device.adapters.native_adapters", native_adapters.__wrapped__)
        monkeypatch.delenv("GPUONNX_ADAPTER", raising=False)

    return install


@pytest.mark.parametrize("adapter", range(len(gpuonnx.adapters())))
def test_every_real_adapter_runs_the_demo_model_and_is_named(adapter):
    session = gpuonnx.Session(demo.MODEL, adapter=adapter)
    diff = session.diff()
    assert diff.ok, diff
    assert session.adapter == gpuonnx.adapters()[adapter]
    assert session.adapter.name in repr(diff)
    assert ("software adapter" in repr(diff)) == session.adapter.software
    assert session.adapter.software or "llvmpipe" not in session.adapter.name


def test_hardware_comes_first_and_any_word_chooses(machine_with, monkeypatch):
    machine_with(
        ("Microsoft Basic Render Driver", 0x1414, "Unknown", "D3D12"),
        ("Iris Xe", 0x8086, "IntegratedGPU", "Vulkan"),
        ("GeForce RTX 4090", 0x10DE, "DiscreteGPU", "OpenGL", "4.6.0 NVIDIA 580.178.04"),
        ("Without compute shaders", 0x10DE, "Unknown", "OpenGL", "3.3.0 NVIDIA 580.178.04"),
        ("GeForce RTX 4090", 0x10DE, "DiscreteGPU", "Vulkan"),
    )
    chosen = {None: 0, "nvidia": 0, "4090": 0, "opengl": 1, "INTEL": 2, "integrated": 2, "software": 3, 2: 2, "3": 3}
    assert {wanted: choose_adapter(wanted).index for wanted in chosen} == chosen
    assert str(choose_adapter()) == "GeForce RTX 4090 (discrete GPU, Vulkan)"
    monkeypatch.setenv("GPUONNX_ADAPTER", "iris")
    assert choose_adapter().index == 2
    for wanted in ("amd", 4, -1):
        with pytest.raises(gpuonnx.AdapterError, match=r"(?s)No adapter matches.*2: Iris Xe"):
            choose_adapter(wanted)


@pytest.mark.parametrize(
    ("platform", "advice"), [("linux", "mesa-vulkan-drivers"), ("win32", "Direct3D 12"), ("darwin", "Metal")]
)
def test_with_no_adapter_the_error_says_what_to_install(machine_with, monkeypatch, platform, advice):
    machine_with()
    assert gpuonnx.Session(demo.MODEL, "cpu").trace()["hidden"].shape == (1, 30, 32)
    with monkeypatch.context() as patched, pytest.raises(gpuonnx.AdapterError, match=advice):
        patched.setattr("sys.platform", platform)
        gpuonnx.Session(demo.MODEL)
