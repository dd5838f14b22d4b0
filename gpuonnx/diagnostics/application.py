"""Which onnxruntime and DirectML another application would load, compared with Python's."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from gpuonnx.diagnostics import dll_search
from gpuonnx.diagnostics.dll_search import DllFile, SearchFolder
from gpuonnx.errors import InputError
from gpuonnx.runtime.environment.binaries import is_older, read_image, version_key
from gpuonnx.runtime.environment.libraries import Library, describe
from gpuonnx.runtime.environment.packages import onnxruntime_packages
from gpuonnx.text import listing

ONNXRUNTIME, DIRECTML = "onnxruntime.dll", "DirectML.dll"
_SYMPTOM = 'A stale DirectML.dll makes healthy nodes, such as Softmax, fail with "The parameter is incorrect".'


class DllChoice(TypedDict):
    name: str
    taken: DllFile | None
    others: list[DllFile]
    python: str | None  # the version that Python has


class Application(TypedDict):
    path: str
    architecture: str | None  # None if it is not a Windows program
    libraries: list[DllChoice]
    warnings: list[str]


def inspect_application(path: str | os.PathLike[str], packaged: Sequence[Library]) -> Application:
    """`path` is an executable, a folder that holds one, or a .NET program's DLL."""
    try:
        return _inspect(_program(Path(path).absolute()), packaged)
    except OSError as error:
        raise InputError(f"The application {str(path)!r} cannot be read: {error}") from error


def _program(path: Path) -> Path:
    if path.is_dir():
        found = sorted(file.name for file in path.iterdir() if file.suffix.lower() == ".exe")
        if len(found) != 1:
            raise InputError(f"Name one executable. The .exe files in {str(path)!r} are: {listing(found)}.")
        path /= found[0]
    path.open("rb").close()
    if path.suffix.lower() == ".dll" and not path.with_suffix(".runtimeconfig.json").exists():
        raise InputError(f"{path.name!r} is a library. Name the executable that loads it, whose folder is searched.")
    return path


def _inspect(program: Path, packaged: Sequence[Library]) -> Application:
    builds = [build["version"] for build in onnxruntime_packages()["builds"] if build["state"] == "active"]
    python_onnxruntime = next(iter(builds), None)
    python_directml = next((library["version"] for library in packaged if library["kind"] == "DirectML"), None)
    image = read_image(program)
    if image is None:
        return _listed_only(program, {"onnxruntime": python_onnxruntime, "DirectML": python_directml})
    architecture = image.architecture

    def choose(name: str, places: list[SearchFolder], python: str | None) -> DllChoice:
        searched = dll_search.copies(name, places)
        taken = next((copy for copy in searched if dll_search.fits(copy, architecture)), None)
        everywhere = dll_search.copies(name, places + dll_search.shipped_places(program))
        return DllChoice(name=name, taken=taken, others=[copy for copy in everywhere if copy != taken], python=python)

    onnxruntime = choose(ONNXRUNTIME, dll_search.onnxruntime_places(program, architecture), python_onnxruntime)
    places = dll_search.directml_places(program, architecture, onnxruntime["taken"])
    directml = choose(DIRECTML, places, python_directml)
    choices = [onnxruntime, directml]
    warnings = [
        *_architecture_warnings(choices, program, architecture),
        *_onnxruntime_warnings(onnxruntime),
        *_directml_warnings(directml, onnxruntime["taken"], program),
    ]
    if dll_search.windows_folder() is None:
        warnings.append("This is not Windows, so the system's copies were not seen. Run this where the program fails.")
    return Application(path=str(program), architecture=architecture, libraries=choices, warnings=warnings)


def _listed_only(program: Path, pythons: dict[str, str | None]) -> Application:
    files = {file.resolve() for file in program.parent.iterdir() if file.is_file()}
    beside = [library for file in sorted(files) if (library := describe(file))]
    choices = []
    for kind, python in pythons.items():
        others = [
            DllFile(path=library["path"], version=library["version"], architecture=None, origin="application")
            for library in beside
            if library["kind"] == kind
        ]
        choices.append(DllChoice(name=kind, taken=None, others=others, python=python))
    warning = f"{program.name} is no Windows program. The libraries beside it are listed, but not which it would load."
    return Application(path=str(program), architecture=None, libraries=choices, warnings=[warning])


def _architecture_warnings(choices: Sequence[DllChoice], program: Path, architecture: str) -> Iterator[str]:
    for choice in choices:
        for copy in choice["others"]:
            if Path(copy["path"]).parent == program.parent and not dll_search.fits(copy, architecture):
                what = f"is built for {copy['architecture']}" if copy["architecture"] else "is no readable DLL"
                yield f"{copy['path']} {what}, so this {architecture} application cannot load it."


def _onnxruntime_warnings(choice: DllChoice) -> Iterator[str]:
    taken, python = choice["taken"], choice["python"]
    if taken is None:
        yield f"The application would find no {ONNXRUNTIME}, unless it has one linked in or loads one by its full path."
        return
    if taken["origin"] != "application":
        yield f"The application would take {_named(taken)}, which is not its own. Put its own beside the executable."
    # The DLL's third number is often a build date.
    if python and taken["version"] and version_key(taken["version"])[:2] != version_key(python)[:2]:
        yield f"The application's onnxruntime is {taken['version']} and Python's is {python}, so results may differ."


def _directml_warnings(choice: DllChoice, onnxruntime: DllFile | None, program: Path) -> Iterator[str]:
    taken, python = choice["taken"], choice["python"]
    image = read_image(Path(onnxruntime["path"])) if onnxruntime else None
    if onnxruntime and image and image.imports and DIRECTML.lower() not in image.imports:
        if python or any(copy and copy["origin"] == "application" for copy in (taken, *choice["others"])):
            yield f"{_named(onnxruntime)} is a build without DirectML: it does not import {DIRECTML}."
        return
    remedy = f"Copy the {DIRECTML} that belongs to its onnxruntime into {program.parent}."
    if taken and taken["origin"] == "application":
        remedy = "Update it together with its onnxruntime."
    elif program.suffix.lower() == ".dll":
        remedy = f"Start it by its own .exe and not through dotnet.exe, with its {DIRECTML} in {program.parent}."
    if taken is None:
        yield f"The application would find no {DIRECTML} of its own, and so take the system's. {_SYMPTOM} {remedy}"
        return
    rivals = [
        (f"its own {copy['path']}", copy["version"]) for copy in choice["others"] if copy["origin"] == "application"
    ]
    rivals.append(("Python's", python))
    newer = [f"{whose} ({version})" for whose, version in rivals if is_older(taken["version"], version)]
    if newer or taken["origin"] != "application":
        flaw = f"is older than {' and '.join(newer)}" if newer else "differs from one PC to the next"
        yield f"The application would load {_named(taken)}, which {flaw}. {_SYMPTOM} {remedy}"


def _named(copy: DllFile) -> str:
    return f"{copy['path']} ({copy['version'] or 'version unknown'})"
