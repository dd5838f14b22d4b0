"""Where Windows and .NET look for an application's onnxruntime.dll and DirectML.dll."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from gpuonnx.runtime.environment.binaries import read_image, version_key

# From this release on, onnxruntime.dll tries its own folder for DirectML.dll before Windows searches.
_LOOKS_BESIDE_ITSELF = (1, 21)


class SearchFolder(NamedTuple):
    folder: Path
    origin: str  # "application", "system" or "PATH"


class DllFile(TypedDict):
    path: str
    version: str | None
    architecture: str | None  # None for a file that is not a DLL
    origin: str


def windows_folder() -> Path | None:
    root = os.environ.get("SYSTEMROOT")
    return Path(root) if root else None


def onnxruntime_places(program: Path, architecture: str) -> list[SearchFolder]:
    """.NET tries the native folders that the program's .deps.json names, and the program's own, before Windows does."""
    native = f"runtimes/win-{architecture}/native/"
    manifest = program.with_suffix(".deps.json")
    named = manifest.is_file() and native.encode() in manifest.read_bytes()
    folders = [program.parent / native, program.parent] if named else [program.parent]
    return [SearchFolder(folder, "application") for folder in folders] + _shared_places(architecture)


def directml_places(program: Path, architecture: str, onnxruntime: DllFile | None) -> list[SearchFolder]:
    """Native code loads DirectML.dll, so .NET's folders play no part."""
    places = []
    if onnxruntime and version_key(onnxruntime["version"]) >= _LOOKS_BESIDE_ITSELF:
        places.append(SearchFolder(Path(onnxruntime["path"]).parent, onnxruntime["origin"]))
    if program.suffix.lower() != ".dll":  # under `dotnet App.dll` the executable is dotnet.exe, which lies elsewhere
        places.append(SearchFolder(program.parent, "application"))
    return places + _shared_places(architecture)


def shipped_places(program: Path) -> list[SearchFolder]:
    """Where builds put native libraries, whether or not anything looks there."""
    folders = [program.parent, *sorted(program.parent.glob("runtimes/win*/native"))]
    return [SearchFolder(folder, "application") for folder in folders]


def copies(name: str, places: Sequence[SearchFolder]) -> list[DllFile]:
    """The files of that name, in the order of their places."""
    found: dict[Path, DllFile] = {}
    for folder, origin in places:
        if (path := _child(folder, name)) and path.resolve() not in found:
            image = read_image(path)
            version, architecture = (image.version, image.architecture) if image else (None, None)
            found[path.resolve()] = DllFile(path=str(path), version=version, architecture=architecture, origin=origin)
    return list(found.values())


def fits(copy: DllFile, architecture: str) -> bool:
    # The system's libraries on ARM64 are hybrids that x64 programs load too.
    return copy["architecture"] == architecture or (copy["origin"] == "system" and copy["architecture"] == "arm64")


def _shared_places(architecture: str) -> list[SearchFolder]:
    """The rest of the standard order, without the application's working directory, which cannot be known."""
    windows = windows_folder()
    if windows is None:
        return []
    system = (_child(windows, "SysWOW64") if architecture == "x86" else None) or _child(windows, "System32")
    folders = [folder for folder in (system, _child(windows, "System"), windows) if folder]
    on_path = [SearchFolder(Path(entry), "PATH") for entry in os.get_exec_path() if entry]
    return [SearchFolder(folder, "system") for folder in folders] + on_path


def _child(folder: Path, name: str) -> Path | None:
    """Windows ignores case, also where its files are read from another system."""
    try:
        return next((path for path in folder.iterdir() if path.name.lower() == name.lower()), None)
    except OSError:
        return None
