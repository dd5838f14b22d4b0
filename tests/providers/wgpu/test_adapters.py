from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import wgpu

import gpuonnx
from gpuonnx import demo
from gpuonnx.providers.wgpu.device.adapters import choose_adapter, missing_driver_advice, native_adapters, same_gpu
from tests.support.cases import CASES
from tests.support.graphs import one_node, rand

ADAPTERS = "gpuonnx.providers.wgpu.device.adapters"


@pytest.fixture
def machine_with(monkeypatch):
    """Stands in for hardware that this machine lacks. An adapter is (name, vendor id, type, backend, driver, id)."""

    def install(*adapters):
        keys = ("device", "vendor_id", "adapter_type", "backend_type", "description", "device_id")
        infos = [
            {"vendor": "", "description": "", "device_id": 0} | dict(zip(keys, adapter, strict=False))
            for adapter in adapters
        ]
        monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: [SimpleNamespace(info=i) for i in infos])
        monkeypatch.setattr(f"{ADAPTERS}.native_adapters", native_adapters.__wrapped__)
        monkeypatch.setattr(f"{ADAPTERS}._NVIDIA_DRIVER", Path("absent"))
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


def test_with_nvidias_driver_but_no_adapter_for_it_the_advice_is_not_mesa(machine_with, monkeypatch, tmp_path):
    def with_nvidias_driver(*adapters):
        machine_with(*adapters)
        monkeypatch.setattr(f"{ADAPTERS}._NVIDIA_DRIVER", tmp_path)
        monkeypatch.setattr("sys.platform", "linux")

    with_nvidias_driver()
    with pytest.raises(gpuonnx.AdapterError, match="libvulkan1 libnvidia-gl") as raised:
        choose_adapter()
    assert "mesa-vulkan-drivers" not in str(raised.value)
    with_nvidias_driver(("llvmpipe", 0x10005, "CPU", "Vulkan"))
    assert "libnvidia-gl" in missing_driver_advice()
    with_nvidias_driver(("Tesla T4", 0x10DE, "DiscreteGPU", "Vulkan"))
    assert not missing_driver_advice()


def test_a_gpu_is_known_under_its_other_back_ends(machine_with):
    machine_with(
        ("NVIDIA RTX A2000", 0x10DE, "DiscreteGPU", "D3D12", "", 0x2531),
        ("NVIDIA RTX A2000", 0x10DE, "DiscreteGPU", "D3D12", "", 0x2531),
        ("NVIDIA RTX 4090", 0x10DE, "DiscreteGPU", "Vulkan", "", 0x2684),
        ("RTX A2000", 0x10DE, "DiscreteGPU", "Vulkan", "", 0x2531),
        ("NVIDIA RTX A2000/PCIe/SSE2", 0x10DE, "Unknown", "OpenGL"),
        ("NVIDIA RTX 4090/PCIe/SSE2", 0x10DE, "Unknown", "OpenGL"),
    )
    assert [adapter.index for adapter in same_gpu(choose_adapter(0))] == [0, 3, 4]


@pytest.fixture
def behind_a_refuser(monkeypatch):
    """Lists an adapter that cannot be opened ahead of the real one, as the same GPU or as another."""
    real = choose_adapter()
    native = native_adapters()[real]

    attempts = []
    monkeypatch.setattr("gpuonnx.providers.wgpu.device.device._refused", set())

    def refuse(**options):
        attempts.append(options)
        raise RuntimeError("the driver says no")

    def install(name):
        refuser = replace(real, index=0, name=name, type="discrete", backend="Other")
        found = {
            refuser: SimpleNamespace(info={"device_id": 0}, features=set(), request_device_sync=refuse),
            replace(real, index=1): native,
        }
        for module in (ADAPTERS, "gpuonnx.providers.wgpu.device.device"):
            monkeypatch.setattr(f"{module}.native_adapters", lambda: found)
        monkeypatch.delenv("GPUONNX_ADAPTER", raising=False)
        return *found, attempts

    return install


def test_a_default_session_goes_on_to_the_next_adapter_and_says_so(behind_a_refuser, monkeypatch):
    refuser, real, attempts = behind_a_refuser("Refuser")
    model, feeds = one_node("Neg", rand(0, 4))
    session = gpuonnx.Session(model)
    diff = session.diff(feeds)
    assert diff.ok and session.adapter == real
    assert f"wgpu on {real}, since {refuser} cannot be opened" in repr(diff)
    assert (gpuonnx.Session(model).adapter, len(attempts)) == (real, 1)

    refusal = r"(?s)Refuser .* cannot be opened: the driver says no.*also has:\s+1: "
    with pytest.raises(gpuonnx.AdapterError, match=refusal):
        gpuonnx.Session(model, adapter=0)
    monkeypatch.setenv("GPUONNX_ADAPTER", "refuser")
    with pytest.raises(gpuonnx.AdapterError, match=refusal):
        gpuonnx.Session(model)


@pytest.mark.slow
@pytest.mark.parametrize("is_same_gpu", [True, False])
def test_the_second_opinion_goes_on_and_claims_only_what_it_knows(webgpu, behind_a_refuser, is_same_gpu):
    model, feeds = CASES["softmax_opset11_flattens_trailing_axes"]()
    session = webgpu(model)
    refuser, real, _ = behind_a_refuser(choose_adapter().name if is_same_gpu else "Refuser")
    runtime = session._provider.runtime
    runtime.selection = replace(runtime.selection, wgpu_adapter=refuser)
    opinion = session.diff(feeds).culprits[0].message.partition("Second opinion: ")[2]
    assert opinion.startswith(f"wgpu on {'the same' if is_same_gpu else 'what may be another'} device, {real},")
    assert ("points to the provider." in opinion) == is_same_gpu
