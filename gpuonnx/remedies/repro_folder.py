"""Puts a reproducer into a folder without overwriting anything of the user's."""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuonnx.errors import FileError

_OURS = ("model.onnx", "repro.py", "report.md", "test_data_set_0/*", "earlier_run_*/*", "bounds/*")
_CHECKSUMS = "checksums.json"


def checked_folder(folder: object) -> Path:
    """It may hold other files, and an earlier reproducer that nobody has edited."""
    if not isinstance(folder, str | os.PathLike):
        raise FileError(f"A folder is named by a path, not by {type(folder).__name__}.")
    path = Path(folder).expanduser()
    with writing(path):
        if blocking := next((part for part in (path, *path.parents) if part.exists() and not part.is_dir()), None):
            raise FileError(f"Cannot write a reproducer to {path}: {blocking} is a file, not a folder.")
        known, present = None, _checksums(path)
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


def move_into(draft: Path, folder: Path) -> None:
    with writing(checked_folder(folder)):
        folder.mkdir(parents=True, exist_ok=True)
        for name in _checksums(folder):
            (folder / name).unlink()
        # First, so that a folder whose writing was cut short is still known as ours.
        (folder / _CHECKSUMS).write_text(json.dumps(_checksums(draft), indent=1), encoding="utf-8")
        for name in _checksums(draft):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.move(draft / name, folder / name)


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
