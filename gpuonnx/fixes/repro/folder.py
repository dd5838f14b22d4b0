"""Puts a reproducer into a folder without overwriting anything of the user's."""

import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuonnx.atomic import file_path
from gpuonnx.errors import FileError
from gpuonnx.files_in_use import REPRODUCER, FilesInUse

_OURS = ("model.onnx", "repro.py", "report.md", "test_data_set_0/*", "earlier_run_*/*", "bounds/*")
_CHECKSUMS = "checksums.json"


def checked_folder(folder: object, files: FilesInUse) -> Path:
    """Raise FileError unless a reproducer can be written there. Only an unedited one may be replaced."""
    if not isinstance(folder, str | os.PathLike):
        raise FileError(f"A folder is named by a path, not by {type(folder).__name__}.")
    path = Path(folder).expanduser()
    with writing(path):
        if blocking := next((part for part in (path, *path.parents) if part.exists() and not part.is_dir()), None):
            raise FileError(f"Cannot write a reproducer to {path}: {blocking} is a file, not a folder.")
        known, present = None, _checksums(path)
        for name in [*present, _CHECKSUMS]:
            files.claim(path / name, REPRODUCER)
        with suppress(OSError, ValueError):
            known = json.loads((path / _CHECKSUMS).read_bytes())
        if not (isinstance(known, dict) and "repro.py" in known):
            known, present = {}, present | ({_CHECKSUMS: ""} if (path / _CHECKSUMS).exists() else {})
        if foreign := [name for name, checksum in present.items() if known.get(name) != checksum]:
            raise FileError(
                f"A reproducer in {path} would replace {foreign[0]}, which was edited or is not a reproducer's. "
                "Choose another folder."
            )
    return path


def unused_folder(stem: str) -> Path:
    return next(path for number in itertools.count(1) if not (path := Path(f"{stem}-{number}").absolute()).exists())


def culprit_folder(parent: Path, number: int) -> Path:
    return parent / f"culprit-{number}"


def earlier_culprit_folders(parent: Path, files: FilesInUse) -> list[Path]:
    """The reproducers that an earlier command wrote. Raises FileError if one cannot be replaced."""
    found = (path for path in sorted(parent.expanduser().glob("culprit-*")) if _is_culprit_folder(path))
    return [checked_folder(path, files) for path in found if path.is_dir()]


def require_outside(parent: Path, output: Path) -> None:
    """Refuse a file in the place of the folder of reproducers, or within one of them."""
    folder, path = file_path(parent), file_path(output)
    if folder.is_relative_to(path) or any(p.parent == folder and _is_culprit_folder(p) for p in (path, *path.parents)):
        raise FileError(f"Cannot write {output}: the reproducers in {parent} need that place. Choose another path.")


def _is_culprit_folder(path: Path) -> bool:
    return bool(re.fullmatch(r"culprit-[1-9]\d*", path.name))


def remove_reproducer(folder: Path) -> None:
    """Remove the reproducer's files from a folder that `checked_folder` accepted. Other files stay."""
    with writing(folder):
        files = [folder / name for name in [*_checksums(folder), _CHECKSUMS]]
        for file in files:
            file.unlink(missing_ok=True)
    for emptied in sorted({file.parent for file in files}, reverse=True):
        with suppress(OSError):
            emptied.rmdir()


def move_into(draft: Path, folder: Path, files: FilesInUse) -> None:
    with writing(checked_folder(folder, files)):
        folder.mkdir(parents=True, exist_ok=True)
        for name in _checksums(folder):
            (folder / name).unlink()
        # First, so that a folder whose writing was cut short is still known as ours.
        (folder / _CHECKSUMS).write_text(json.dumps(_checksums(draft), indent=1), encoding="utf-8")
        for name in _checksums(draft):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.move(draft / name, folder / name)
            files.add(folder / name, REPRODUCER)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot write a reproducer to {folder}: {error.strerror or error}.") from error


def _checksums(folder: Path) -> dict[str, str]:
    found = {}
    for path in (path for pattern in _OURS for path in sorted(folder.glob(pattern))):
        checksum = "a folder"
        if path.is_file():
            with path.open("rb") as file:
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
        found[path.relative_to(folder).as_posix()] = checksum
    return found
