"""Reads feeds from a file. Nothing is ever unpickled."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from gpuonnx.errors import InputError


def read_feeds(path: Path) -> Any:
    """Arrays by name from .npz or .json; a bare array, for a model with one input, from .npy."""
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".npy", ".json"):
        raise InputError(f"Cannot read inputs from {path}: the file must be .npz, .npy or .json.")
    try:
        if suffix == ".json":
            return json.loads(path.read_bytes())
        with path.open("rb") as file:
            if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
                raise ValueError("it was not written by numpy.save or numpy.savez")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"Cannot read inputs from {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read inputs from {path}: {error}.") from error
