"""The installed onnxruntime builds and plugin packages, read from their metadata without importing them."""

import re
import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

PLUGIN_MODULE = re.compile(r"onnxruntime_(ep_\w+|qnn)")


class Build(TypedDict):
    name: str
    version: str
    folder: str
    state: str  # "active"; "overwritten" in its folder; "hidden" by an earlier folder of sys.path; or "missing"


class Plugin(TypedDict):
    name: str
    version: str
    module: str


class Packages(TypedDict):
    builds: list[Build]
    plugins: list[Plugin]
    conflicts: list[list[str]]  # the names of builds that share a folder


def onnxruntime_packages(search_path: Sequence[str] = ()) -> Packages:
    """`search_path` is another interpreter's sys.path."""
    folders = [Path(entry).absolute() for entry in dict.fromkeys(search_path or sys.path)]
    # Installing or removing a package changes its folder's time, so a notebook sees `%pip install`.
    return deepcopy(_scan(tuple((folder, folder.stat().st_mtime_ns) for folder in folders if folder.is_dir())))


def package_version(name: str) -> str | None:
    """The version that was imported, or else the installed one."""
    return getattr(sys.modules.get(name), "__version__", None) or _installed_version(name)


@lru_cache
def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@lru_cache(maxsize=1)
def _scan(folders: tuple[tuple[Path, int], ...]) -> Packages:
    found: Packages = {"builds": [], "plugins": [], "conflicts": []}
    hidden = False
    for folder in dict.fromkeys(folder.resolve() for folder, _ in folders):
        builds = []
        for name, version, modules in _distributions(folder):
            if "onnxruntime" in modules:
                builds.append((name, version))
            for module in sorted(modules):
                if PLUGIN_MODULE.fullmatch(module) and all(module != known["module"] for known in found["plugins"]):
                    found["plugins"].append({"name": name, "version": version, "module": module})
        home = folder / "onnxruntime"
        present = (home / "__init__.py").is_file()
        owner = _owner(home) if len(builds) > 1 else None
        for name, version in builds:
            lost = owner not in (None, name.replace("_", "-"))
            state = "missing" if not present else "overwritten" if lost else "hidden" if hidden else "active"
            found["builds"].append({"name": name, "version": version, "folder": str(home), "state": state})
        if len(builds) > 1:
            found["conflicts"].append([name for name, _ in builds])
        hidden |= present
    return found


def _distributions(folder: Path) -> list[tuple[str, str, set[str]]]:
    """The name, version and top-level packages of each distribution that may be onnxruntime's."""
    found = []
    for info in sorted({*folder.glob("*onnxruntime*-info"), *folder.glob("ort_*-info")}):
        distribution = metadata.Distribution.at(info)
        record = distribution.read_text("RECORD") or ""
        modules = {*re.findall(r"^(\w+)/__init__\.py,", record, re.MULTILINE)}
        modules = modules or {*(distribution.read_text("top_level.txt") or "").split()}
        if modules and distribution.read_text("METADATA" if info.suffix == ".dist-info" else "PKG-INFO"):
            found.append((distribution.name, distribution.version, modules))
    return found


def _owner(home: Path) -> str | None:
    """The build that wrote to this folder last."""
    try:
        text = (home / "capi" / "build_and_package_info.py").read_text(encoding="utf-8")
    except OSError:
        return None
    match = re.search(r"""package_name = ['"]([\w.-]+)""", text)
    return match[1].replace("_", "-") if match else None


def active_packages(environment: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The onnxruntime build that was in use and its plugins, from a result's environment."""
    found = environment.get("onnxruntime", {})
    return [*(build for build in found.get("builds", ()) if build["state"] == "active"), *found.get("plugins", ())]
