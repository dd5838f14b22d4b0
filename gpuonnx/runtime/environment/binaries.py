"""Reads the version, architecture and imports of a native binary without loading it."""

import re
from dataclasses import dataclass
from pathlib import Path

import pefile

_ARCHITECTURES = {0x14C: "x86", 0x8664: "x64", 0xAA64: "arm64", 0x1C4: "arm"}
_IMPORTS, _RESOURCES, _DELAYED_IMPORTS, _DOTNET_HEADER = 1, 2, 13, 14
_DOTNET_32_BITS = 0x2
_NUMBERS = r"\d+(?:\.\d+)*"


@dataclass(frozen=True)
class Image:
    """A Windows executable or DLL."""

    architecture: str  # as in .NET's runtime identifiers
    version: str | None
    imports: frozenset[str]  # in lower case, with those that are loaded on first use


def read_image(path: Path) -> Image | None:
    """None for a file that cannot be read or is of another format."""
    try:
        with pefile.PE(str(path), fast_load=True) as pe:
            pe.parse_data_directories([_IMPORTS, _RESOURCES, _DELAYED_IMPORTS], import_dllnames_only=True)
            entries = getattr(pe, "DIRECTORY_ENTRY_IMPORT", []) + getattr(pe, "DIRECTORY_ENTRY_DELAY_IMPORT", [])
            imports = frozenset(entry.dll.decode(errors="replace").lower() for entry in entries)
            return Image(_architecture(pe), _resource_version(pe), imports)
    except Exception:  # pefile raises a bare Exception for a file that it cannot open
        return None


def library_version(path: Path) -> str | None:
    """A DLL's version resource, or the numbers in the real name of a .so or .dylib. None where there is neither."""
    if path.suffix.lower() in (".dll", ".pyd", ".exe"):
        image = read_image(path)
        return image.version if image else None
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


def _architecture(pe: pefile.PE) -> str:
    architecture = _ARCHITECTURES.get(pe.FILE_HEADER.Machine, "unknown")
    for header in pe.OPTIONAL_HEADER.DATA_DIRECTORY[_DOTNET_HEADER : _DOTNET_HEADER + 1]:
        # An "Any CPU" assembly is marked x86, and runs as x64 unless it asks for 32 bits.
        if header.Size and architecture == "x86":
            return "x86" if pe.get_dword_at_rva(header.VirtualAddress + 16) & _DOTNET_32_BITS else "x64"
    return architecture


def _resource_version(pe: pefile.PE) -> str | None:
    # The text is the release's name. The four numbers beside it often hold a build date instead.
    for info in getattr(pe, "FileInfo", [[]])[0]:
        for table in getattr(info, "StringTable", []):
            if match := re.match(r"\d+(?:\.\d+\b)+", table.entries.get(b"FileVersion", b"").decode(errors="replace")):
                return match[0]
    for fixed in getattr(pe, "VS_FIXEDFILEINFO", []):
        return ".".join(map(str, (*divmod(fixed.FileVersionMS, 65536), *divmod(fixed.FileVersionLS, 65536))))
    return None
