"""Atomic file writes: a failed write leaves the old file untouched."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gpuonnx.errors import FileError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary file, which replaces `path` if the block raises no exception."""
    target = file_path(path)
    partial = target.parent / f".gpuonnx-{secrets.token_hex(6)}.part"
    existed = False
    try:
        if existed := target.exists():
            # Renaming would succeed, and destroy a device or a protected file.
            if not target.is_file():
                raise FileError(f"Cannot write {path}: it is {'a folder' if target.is_dir() else 'not a plain file'}.")
            if not os.access(target, os.W_OK):
                raise FileError(f"Cannot write {path}: it is read-only.")
        elif not target.parent.is_dir():
            raise FileError(f"Cannot write {path}: the folder {target.parent} does not exist.")
        with partial.open("xb") as file:
            if existed:
                with suppress(OSError):  # not every file system has permissions
                    shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        kept = " The earlier file is as it was." if existed else ""
        raise FileError(f"Cannot write {path}: {error.strerror or error}.{kept}") from error
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)


def file_path(path: object) -> Path:
    """The absolute path, with symbolic links resolved."""
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"A file is named by a path, not by {type(path).__name__}.")
    try:
        return Path(os.path.realpath(Path(path).expanduser()))
    except (ValueError, RuntimeError) as error:
        raise FileError(f"{path!r} cannot be a file's name: {error}.") from error
