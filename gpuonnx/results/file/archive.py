"""The container: an uncompressed ZIP of a header, blobs that are named by their content, and an index."""

import hashlib
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from gpuonnx.atomic import file_path, replacing
from gpuonnx.errors import FileError
from gpuonnx.graph.io.file_formats import HEAD, foreign_kind
from gpuonnx.graph.values import Array
from gpuonnx.runtime.environment.packages import package_version

FORMAT = 2
HEADER, INDEX = "gpuonnx.json", "index.json"

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and of the extra field
_SIGNATURE = b"PK\x03\x04"


class Writer:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._blobs: set[str] = set()

    def blob(self, content: bytes | memoryview) -> str:
        """Returns the member's name. Equal contents are stored once."""
        name = f"blobs/{hashlib.sha256(content).hexdigest()[:32]}"
        if name not in self._blobs:
            self._blobs.add(name)
            self._archive.writestr(zipfile.ZipInfo(name), content)
        return name

    def document(self, name: str, content: Any) -> None:
        self._archive.writestr(zipfile.ZipInfo(name), json.dumps(content, separators=(",", ":"), allow_nan=False))


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Writer]:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        writer = Writer(archive)
        writer.document(HEADER, {"format": FORMAT, "gpuonnx": package_version("gpuonnx")})
        yield writer


class Reader:
    """Opens the file for each read: Windows can neither replace nor delete one that is held open."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._label = file_path(path), str(path)
        if self._path.is_dir():
            raise FileError(f"{path} is a folder, not a saved run. gpuonnx.compare reads a folder of tensors.")
        with self._opened() as file:
            start = file.read(HEAD)
            self._members = _members(file)
        if HEADER not in self._members:
            raise self._refusal(start)
        header = self.document(HEADER)
        version = header.get("format") if isinstance(header, dict) else None
        if type(version) is not int or version < 1:
            raise self.damaged("its header names no format")
        if version > FORMAT:
            raise FileError(
                f"{path} has format {version}, from gpuonnx {header.get('gpuonnx')!r}, and this release reads up to "
                f"format {FORMAT}. Upgrade gpuonnx to open it."
            )
        self.format = version

    def damaged(self, cause: str) -> FileError:
        return FileError(f"{self._label} is damaged: {cause}.")

    def has(self, name: str) -> bool:
        return name in self._members

    def size(self, name: str) -> int:
        if name not in self._members:
            raise self.damaged(f"it lacks its part {name!r}")
        if self._members[name].compress_type != zipfile.ZIP_STORED:
            raise self.damaged(f"its part {name!r} was compressed after it was saved")
        return self._members[name].file_size

    def document(self, name: str) -> Any:
        try:
            return json.loads(self.read(name).tobytes())
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"its part {name!r} is not JSON") from error

    def read(self, name: str) -> Array:
        """A member's bytes, which have passed their checksum."""
        self.size(name)
        with self._opened() as file:
            if (content := _content(file, self._members[name])) is not None:
                return content
            # It may have been saved again. A blob of the same name is then still the same.
            members = _members(file)
            if name not in members:
                raise FileError(f"{self._label} has been overwritten since it was loaded. Load it again.")
            if (content := _content(file, members[name])) is None:
                raise self.damaged(f"its part {name!r} fails its checksum")
        self._members |= members
        return content

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self._path.open("rb") as file:
                yield file
        except OSError as error:
            raise FileError(f"Cannot read {self._label}: {error.strerror or error}.") from error

    def _refusal(self, start: bytes) -> FileError:
        first_name = start[_LOCAL_HEADER.size :][: len(HEADER)]
        if not start:
            return FileError(f"{self._label} is empty.")
        if _SIGNATURE.startswith(start[:4]) and HEADER.encode().startswith(first_name):
            return FileError(f"{self._label} is cut short, or damaged at its end. Copy or save it again.")
        kind = f" It is {kind}" if (kind := foreign_kind(start)) else ""
        return FileError(f"{self._label} is not a run that gpuonnx saved.{kind}")


def is_saved_run(path: str | os.PathLike[str]) -> bool:
    """Whether the file starts like a saved run. It may still be damaged."""
    try:
        with file_path(path).open("rb") as file:
            return file.read(_LOCAL_HEADER.size + len(HEADER)).endswith(HEADER.encode())
    except OSError:
        return False


def _members(file: BinaryIO) -> dict[str, zipfile.ZipInfo]:
    """Empty if it is not a ZIP file."""
    try:
        return {member.filename: member for member in zipfile.ZipFile(file).infolist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError, struct.error):
        return {}


def _content(file: Any, member: zipfile.ZipInfo) -> Array | None:
    """None unless the member is intact. Nothing larger than the file is allocated."""
    end = member.header_offset + _LOCAL_HEADER.size + member.file_size
    if member.header_offset < 0 or end > os.fstat(file.fileno()).st_size:
        return None
    file.seek(member.header_offset)
    _, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if file.read(name_length) != member.filename.encode():
        return None
    file.seek(extra_length, os.SEEK_CUR)
    content = np.empty(member.file_size, np.uint8)
    return content if file.readinto(content.data) == content.size and zlib.crc32(content.data) == member.CRC else None
