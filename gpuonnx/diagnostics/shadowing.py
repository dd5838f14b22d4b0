"""The GPU libraries that came with Python's packages, and older copies that were loaded in their place."""

import re
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from gpuonnx.runtime.environment.binaries import is_older
from gpuonnx.runtime.environment.libraries import Library, describe, load_name
from gpuonnx.runtime.environment.packages import onnxruntime_packages

# Other packages bundle such libraries too, but for themselves: a browser's Vulkan loader is not meant for us.
_SUPPLIERS = re.compile("onnxruntime|ort[-_]|nvidia|tensorrt", re.IGNORECASE)


def packaged_libraries() -> list[Library]:
    """The GPU libraries of the active onnxruntime, its plugins, NVIDIA's wheels and a conda environment."""
    found: dict[str, Library] = {}
    for path, release in _packaged_files():
        if (library := describe(path)) and path.is_file():
            # A wheel's libcudnn.so.9 names only the major version. The wheel's own version has the rest.
            is_unnumbered_own = library["version"] is None and library["kind"].startswith("onnxruntime")
            if release and (is_unnumbered_own or release.startswith(f"{library['version']}.")):
                library["version"] = release
            found.setdefault(library["path"], library)
    return list(found.values())


def shadow_warnings(loaded: Sequence[Library], packaged: Sequence[Library]) -> list[str]:
    """A warning for each library that a process loaded in place of a newer, packaged copy."""
    in_use = {Path(library["path"]).resolve() for library in loaded}
    return [
        f"{old['path']} ({old['version']}) is loaded in place of the newer {new['path']} ({new['version']})."
        for old in loaded
        for new in packaged
        if load_name(old) == load_name(new)
        and is_older(old["version"], new["version"])
        and Path(new["path"]) not in in_use
    ]


def _packaged_files() -> Iterator[tuple[Path, str]]:
    builds = onnxruntime_packages()["builds"]
    unused = {(build["name"], Path(build["folder"]).parent) for build in builds if build["state"] != "active"}
    for distribution in metadata.distributions():
        name = distribution.metadata.get("Name") or ""  # type: ignore[attr-defined, unused-ignore]
        if _SUPPLIERS.match(name) and (name, Path(str(distribution.locate_file(""))).resolve()) not in unused:
            for file in distribution.files or ():
                yield Path(str(file.locate())).resolve(), distribution.version
    prefix = Path(sys.prefix)
    if (prefix / "conda-meta").is_dir():
        for path in (*prefix.glob("lib/*"), *prefix.glob("Library/bin/*")):
            yield path.resolve(), ""
