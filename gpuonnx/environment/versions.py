"""The version of a native library, read without loading it."""

import re
from pathlib import Path

import pefile

_RESOURCES = pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_RESOURCE"]
_NUMBERS = r"\d+(?:\.\d+)*"


def library_version(path: Path) -> str | None:
    """A DLL's version resource, or the numbers in the real name of a .so or .dylib. None where there is neither."""
    if path.suffix.lower() in (".dll", ".pyd", ".exe"):
        return _resource_version(path)
    match = re.search(rf"\.so\.({_NUMBERS})$|\.({_NUMBERS})\.dylib$", path.resolve().name)
    return (match[1] or match[2]) if match else None


def version_key(version: str | None) -> tuple[int, ...]:
    """The leading numbers, which order versions; empty for an unknown one."""
    match = re.match(_NUMBERS, version or "")
    return tuple(map(int, match[0].split("."))) if match else ()


def is_older(version: str | None, other: str | None) -> bool:
    """Whether both are known and the first is older, in the parts that both spell out."""
    first, second = version_key(version), version_key(other)
    return first[: len(second)] < second[: len(first)]


def _resource_version(path: Path) -> str | None:
    try:
        with pefile.PE(str(path), fast_load=True) as image:
            image.parse_data_directories([_RESOURCES])
    except Exception:  # pefile raises a bare Exception for a file that it cannot open
        return None
    # The text is the release's name. The four numbers beside it often hold a build date instead.
    for info in getattr(image, "FileInfo", [[]])[0]:
        for table in getattr(info, "StringTable", []):
            if match := re.match(r"\d+(?:\.\d+\b)+", table.entries.get(b"FileVersion", b"").decode(errors="replace")):
                return match[0]
    for fixed in getattr(image, "VS_FIXEDFILEINFO", []):
        return ".".join(map(str, (*divmod(fixed.FileVersionMS, 65536), *divmod(fixed.FileVersionLS, 65536))))
    return None
