"""The GPU adapters of this machine, and the choice among them."""

import os
import re
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import wgpu

from gpuonnx.errors import AdapterError

_VENDORS = {0x1002: "AMD", 0x106B: "Apple", 0x10DE: "NVIDIA", 0x1414: "Microsoft", 0x8086: "Intel", 0x10005: "Mesa"}
_TYPES = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}
_BEST_FIRST = ("discrete", "integrated", "unknown", "software")
# Some backends report a software renderer's type as unknown.
_SOFTWARE = re.compile("llvmpipe|lavapipe|softpipe|swiftshader|basic render", re.IGNORECASE)
_INSTALL = {
    "win32": "Install your GPU's driver from its maker or through Windows Update. gpuonnx needs Direct3D 12 or "
    "Vulkan; Windows 10 and later also include a software adapter, Microsoft Basic Render Driver.",
    "darwin": "gpuonnx needs Metal, which is part of macOS. In a virtual machine, turn on GPU acceleration.",
    "linux": "Install your GPU's Vulkan driver and the Vulkan loader, or Mesa for a software adapter: "
    "`apt install libvulkan1 mesa-vulkan-drivers` on Debian and Ubuntu, "
    "`dnf install vulkan-loader mesa-vulkan-drivers` on Fedora.",
}
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_INSTALL_NVIDIA = (
    "NVIDIA's driver is loaded, but Vulkan cannot reach it, as on Colab and in CUDA containers. Install the Vulkan "
    "loader and NVIDIA's GL package, and restart Python: `apt install libvulkan1 libnvidia-gl-N` on Ubuntu, where N is "
    "the driver's major version in `nvidia-smi`. Mesa's package would give only a software adapter."
)

_driver_pids: list[int] = []  # of the process that loaded the drivers, once one has


@dataclass(frozen=True)
class Adapter:
    """A GPU, or a software renderer, as one graphics API sees it."""

    index: int
    name: str
    vendor: str
    type: str  # "discrete", "integrated", "software" or "unknown"
    backend: str  # "Vulkan", "D3D12", "Metal" or "OpenGL"
    driver: str

    @property
    def software(self) -> bool:
        """Whether shaders run on the CPU, so that results say nothing of a hardware GPU."""
        return self.type == "software"

    def __str__(self) -> str:
        kind = {"software": "software adapter", "unknown": "GPU"}.get(self.type, f"{self.type} GPU")
        return f"{self.name} ({kind}, {self.backend})"


def adapters() -> list[Adapter]:
    """The adapters that the `wgpu` provider can use, best first."""
    return list(native_adapters())


@cache
def native_adapters() -> dict[Adapter, Any]:
    if sys.platform == "linux":  # without it, Mesa prints an error while it looks for a display
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
    _driver_pids.append(os.getpid())
    found = sorted(
        filter(_has_compute, wgpu.gpu.enumerate_adapters_sync()),
        key=lambda native: (_BEST_FIRST.index(_type(native.info)), native.info["backend_type"] == "OpenGL"),
    )
    return {_adapter(index, native.info): native for index, native in enumerate(found)}


def require_unforked() -> None:
    """A driver's threads do not survive a fork, so the child's first submission would wait for ever."""
    if _driver_pids and _driver_pids[0] != os.getpid():
        raise AdapterError(
            "This process was forked from one that had opened the GPU, whose driver cannot be used after a fork. "
            'Start workers with multiprocessing.get_context("spawn").'
        )


def _has_compute(native: Any) -> bool:
    """Compute shaders came with OpenGL 4.3. NVIDIA's driver gives wgpu 3.3, yet reports limits for them."""
    version = re.match(r"(\d)\.(\d)", native.info["description"])
    return native.info["backend_type"] != "OpenGL" or not version or version.groups() >= ("4", "3")


def _type(info: Any) -> str:
    return "software" if _SOFTWARE.search(info["device"]) else _TYPES.get(info["adapter_type"], "unknown")


def _adapter(index: int, info: Any) -> Adapter:
    vendor = _VENDORS.get(info["vendor_id"], info["vendor"])
    return Adapter(index, info["device"], vendor, _type(info), info["backend_type"], info["description"])


def missing_driver_advice() -> str:
    """What to install where the machine has an NVIDIA GPU that no adapter stands for. Otherwise empty."""
    is_unseen = sys.platform == "linux" and _NVIDIA_DRIVER.exists() and all(each.software for each in adapters())
    return _INSTALL_NVIDIA if is_unseen else ""


def same_gpu(adapter: Adapter) -> list[Adapter]:
    """The adapter, and then the same GPU under the other graphics APIs."""

    def marks(each: Adapter) -> set[object]:
        info = native_adapters()[each].info
        # OpenGL gives no device id, and NVIDIA's adds "/PCIe/SSE2" to the name.
        return {each.name.partition("/")[0], *([(info["vendor_id"], info["device_id"])] if info["device_id"] else [])}

    return [adapter, *(each for each in adapters() if each.backend != adapter.backend and marks(each) & marks(adapter))]


def candidates(wanted: int | str | Adapter | None = None) -> list[Adapter]:
    """The adapters to try in turn: only the one that is named, here or in the environment, or else all."""
    first = choose_adapter(wanted)
    return adapters() if wanted is None and not os.environ.get("GPUONNX_ADAPTER") else [first]


def choose_adapter(wanted: int | str | Adapter | None = None) -> Adapter:
    """The best adapter that matches an index, or part of a name, vendor, type or backend."""
    found = adapters()
    if not found:
        advice = missing_driver_advice() or _INSTALL.get(sys.platform, _INSTALL["linux"])
        raise AdapterError(f"No GPU adapter was found. {advice}")
    if wanted is None:
        wanted = os.environ.get("GPUONNX_ADAPTER") or 0
    word = str(wanted.index if isinstance(wanted, Adapter) else wanted).lower()
    # One digit is an index; longer numbers, as in "4090", are parts of names.
    is_index = not isinstance(wanted, str) or (word.isdigit() and len(word) == 1)
    for adapter in found:
        words = (adapter.name, adapter.vendor, adapter.type, adapter.backend)
        if word == str(adapter.index) if is_index else any(word in part.lower() for part in words):
            return adapter
    choices = "".join(f"\n  {adapter.index}: {adapter}" for adapter in found)
    raise AdapterError(f"No adapter matches {wanted!r}. This machine has:{choices}")
