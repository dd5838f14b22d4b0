"""Small well-formed Windows executables and DLLs, laid out as the PE format's specification says. None holds code."""

import struct

_MACHINES = {"x86": 0x14C, "x64": 0x8664, "arm64": 0xAA64}
_BASE, _FILE_ALIGNMENT = 0x1000, 0x200
_RESOURCES, _DELAYED_IMPORTS, _DOTNET_HEADER = 2, 13, 14


def write_pe(path, version=None, architecture="x64", *, numbers=(9, 9, 9, 9), delayed=(), dotnet_flags=None):
    """`version` is the text of the version resource and `numbers` its fixed part; with None there is no resource."""
    section, directories = bytearray(), [(0, 0)] * 16

    def add(data):
        address = _BASE + len(section)
        section.extend(_padded(data, 16))
        return address, len(data)

    if version is not None:
        directories[_RESOURCES] = add(_resources(_version_info(version, numbers)))
    if delayed:
        directories[_DELAYED_IMPORTS] = add(b"".join(_delayed_import(name, add) for name in delayed) + bytes(32))
    if dotnet_flags is not None:
        directories[_DOTNET_HEADER] = add(struct.pack("<IHH8xI52x", 72, 2, 5, dotnet_flags))
    add(bytes(16))
    body = _padded(section, _FILE_ALIGNMENT)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_headers(architecture, directories, len(body)) + body)
    return path


def _headers(architecture, directories, size):
    start, sizes = ("<H26xI", "16x") if architecture == "x86" else ("<H22xQ", "32x")
    optional = struct.pack(start, 0x10B if architecture == "x86" else 0x20B, 0x10000000)
    optional += struct.pack(f"<II16xII4xH2x{sizes}4xI", _BASE, _FILE_ALIGNMENT, 2 * _BASE, _FILE_ALIGNMENT, 3, 16)
    optional += b"".join(struct.pack("<II", *entry) for entry in directories)
    coff = struct.pack("<4sHH12xHH", b"PE", _MACHINES[architecture], 1, len(optional), 0x2)
    section = struct.pack("<8sIIII12xI", b".rdata", size, _BASE, size, _FILE_ALIGNMENT, 0x40000040)
    return _padded(struct.pack("<60sI", b"MZ", 64) + coff + optional + section, _FILE_ALIGNMENT)


def _delayed_import(name, add):
    thunks = struct.pack("<QQ", add(b"\0\0Create\0")[0], 0)
    return struct.pack("<5I12x", 1, add(name.encode() + b"\0")[0], add(bytes(8))[0], add(thunks)[0], add(thunks)[0])


def _resources(data):
    """A tree of three levels (type, name, language) at the start of the section, with one leaf."""
    levels = ((16, 0x80000000 | 24), (1, 0x80000000 | 48), (0x409, 72))
    tree = b"".join(struct.pack("<14xHII", 1, *entry) for entry in levels)
    return tree + struct.pack("<II8x", _BASE + 88, len(data)) + data


def _version_info(text, numbers):
    high, low = numbers[0] << 16 | numbers[1], numbers[2] << 16 | numbers[3]
    fixed = struct.pack("<6I28x", 0xFEEF04BD, 0x10000, high, low, high, low)
    entry = _block("FileVersion", f"{text}\0".encode("utf-16-le"), is_text=True)
    return _block("VS_VERSION_INFO", fixed, _block("StringFileInfo", b"", _block("040904B0", b"", entry, True), True))


def _block(key, value, children=b"", is_text=False):
    head = struct.pack("<HH", len(value) // (2 if is_text else 1), is_text) + f"{key}\0".encode("utf-16-le")
    block = _padded(_padded(b"\0\0" + head, 4) + value, 4) + children
    return struct.pack("<H", len(block)) + block[2:]


def _padded(data, multiple):
    return bytes(data) + bytes(-len(data) % multiple)
