"""Keeps an output from overwriting a model, an input or another output."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gpuonnx.atomic import file_path
from gpuonnx.errors import FileError

MODEL, INPUT, LOADED_RUN = "the model", "an input", "the run that was loaded"
SAVED_RUN, HTML_PAGE, NEW_MODEL, REPRODUCER = "the saved run", "the HTML page", "the new model", "a reproducer"

_TENSOR_SUFFIXES = (".npy", ".pb", ".tensorproto")


class FilesInUse:
    """The files that a Session or a result has read or written, each with a description of its role."""

    def __init__(self, *others: "FilesInUse") -> None:
        self._roles: dict[Path, str] = {}
        for other in others:
            self.include(other)

    def include(self, other: "FilesInUse") -> None:
        self._roles |= other._roles

    def add(self, path: str | os.PathLike[str], role: str) -> None:
        """Record a file, or all tensor files in a folder."""
        found = file_path(path)
        inner = (file for file in found.rglob("*") if file.suffix.lower() in _TENSOR_SUFFIXES)
        self._roles |= dict.fromkeys(map(file_path, inner) if os.path.isdir(found) else [found], role)  # noqa: PTH112

    def claim(self, path: str | os.PathLike[str], role: str) -> None:
        """Call before writing. A file may be written again in the same role, or once it has been deleted."""
        if os.path.exists(file_path(path)):  # noqa: PTH110  (Path.exists raises for a name that is too long)
            self._refuse_other_roles(path, role)
        self._roles[file_path(path)] = role

    def plan(self, outputs: Iterable[tuple[Path | None, str]]) -> None:
        """Check a command's outputs against each other too, before any of them exists."""
        planned = FilesInUse(self)
        for path, role in outputs:
            if path is not None:
                planned._refuse_other_roles(path, role)
                planned._roles[file_path(path)] = role

    def _refuse_other_roles(self, path: str | os.PathLike[str], role: str) -> None:
        target = file_path(path)
        for other, other_role in self._roles.items():
            if other_role != role and _is_same_file(target, other):
                raise FileError(f"Cannot write {role} to {path}: that file is also {other_role}. Choose another path.")


def _is_same_file(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return first.samefile(second)  # hard links too
    return first == second
