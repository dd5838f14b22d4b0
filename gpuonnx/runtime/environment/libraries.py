"""The GPU libraries that a process has really loaded."""

import ctypes
import os
import re
import sys
from functools import lru_cache
from pathlib import Path
from typing import TypedDict

import psutil

from gpuonnx.runtime.environment.binaries import library_version

# By a file's name in lower case, without "lib" in front and without its suffixes.
_KINDS = {
    "onnxruntime": r"onnxruntime|onnxruntime_pybind11_state",
    "onnxruntime provider": r"onnxruntime_providers_(?!shared)\w+|webgpu_dawn",
    "wgpu": r"wgpu_native.*",
    "DirectML": r"directml",
    "Direct3D": r"d3d12|d3d12core|dxgi|dxcore|dxcompiler|dxil|d3dcompiler_\d+",
    "Vulkan loader": r"vulkan|vulkan-1",
    "OpenGL loader": r"egl|gl|opengl32",
    "Metal": r"metal|coreml|metalperformanceshaders",
    "CUDA": r"(cudart|cublas|cublaslt|cufft|curand|nvrtc|nvjitlink)(64)?(_\d+)*",
    "cuDNN": r"cudnn\w*",
    "TensorRT": r"(nvinfer|nvonnxparser|tensorrt_rtx)\w*",
    "ROCm": r"(amdhip64|miopen|migraphx|rocblas)(_\w+)?",
    "OpenVINO": r"openvino|openvino_intel_\w+",
    "driver": r"cuda|nvcuda|nvidia-(gl|egl)core|(glx|egl)_(nvidia|mesa)|nvwgf2umx|nvoglv64|amdxc64|amdvlk\w*"
    r"|igd12\w+|igvk64|d3d10warp|vulkan_\w+|\w+_dri|gallium.*|vk_swiftshader|moltenvk|agxmetal\w+",
}
_FILE_NAME = re.compile(r"(?:lib)?([^.]+)(?:.*\.(?:dll|pyd|dylib|so(?:\.[\d.]+)?))?")


class Library(TypedDict):
    kind: str
    path: str
    version: str | None


def loaded_libraries(pid: int | None = None) -> list[Library]:
    """The GPU libraries in a process, by default this one.

    Empty for a process that has ended or may not be inspected, as on macOS any but this one.
    """
    try:
        paths = _mapped_files(os.getpid() if pid is None else pid)
    except (OSError, psutil.Error):
        return []
    found = [library.copy() for path in sorted(paths) if (library := _loaded(path))]
    return sorted(found, key=lambda library: list(_KINDS).index(library["kind"]))


def describe(path: Path) -> Library | None:
    """What a file is, if it is a GPU library."""
    name = _FILE_NAME.fullmatch(path.name.lower())
    if name and (path.suffix or ".framework" in str(path)):
        for kind, pattern in _KINDS.items():
            if re.fullmatch(pattern, name[1]):
                return {"kind": kind, "path": str(path), "version": library_version(path)}
    return None


def load_name(library: Library) -> str:
    """The name that a program asks for, which all copies of a library share: libcudart.so.12, directml.dll."""
    return re.sub(r"(\.so\.\d+)[.\d]*$", r"\1", Path(library["path"]).name.lower())


@lru_cache(maxsize=4096)
def _loaded(path: str) -> Library | None:
    # Linux marks a file that was replaced after loading, as by an upgrade under a running notebook.
    library = describe(Path(path.removesuffix(" (deleted)")))
    return {**library, "path": path} if library else None


def _mapped_files(pid: int) -> set[str]:
    if sys.platform == "linux":  # psutil reads smaps, whose cost grows with the memory in use
        lines = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines()
        return {line[line.index("/") :] for line in lines if "/" in line}
    if sys.platform == "darwin":
        return _dyld_images() if pid == os.getpid() else set()
    return {mapping.path for mapping in psutil.Process(pid).memory_maps()}


def _dyld_images() -> set[str]:
    system = ctypes.CDLL(None)
    system._dyld_get_image_name.restype = ctypes.c_char_p
    names = (system._dyld_get_image_name(index) for index in range(system._dyld_image_count()))
    return {os.fsdecode(name) for name in names if name}
