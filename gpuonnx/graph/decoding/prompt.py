"""Turns a prompt into token ids, and tokens into text."""

import importlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gpuonnx.errors import InputError
from gpuonnx.files_in_use import INPUT, FilesInUse
from gpuonnx.graph.inputs.validate import as_array
from gpuonnx.graph.values import Array

_FILE = "tokenizer.json"
_CONTEXT = 4  # tokens; some tokenizers drop the space at the start of a text


class Tokenizer:
    """Wraps one of the `tokenizers` package, or of transformers."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner.compile() if hasattr(inner, "compile") else inner  # as tokenizers 1.0 needs

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
            encoded = self._inner.encode(text, add_special_tokens=add_special_tokens)
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid text: character {error.start + 1} is not UTF-8.") from None
        except Exception as error:  # tokenizers raises the bare class
            raise InputError(f"The tokenizer cannot encode the prompt: {error}") from error
        return list(getattr(encoded, "ids", encoded))

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that the tokens add to those before them."""
        context = list(after[-_CONTEXT:])
        before, whole = (
            str(self._inner.decode(ids, skip_special_tokens=False)) for ids in (context, [*context, *tokens])
        )
        # The last character before may have been incomplete.
        return whole.removeprefix(before if whole.startswith(before) else before.rstrip("\ufffd"))


def find_tokenizer(given: Any, model_path: str, files: FilesInUse) -> Tokenizer | None:
    """By default the one beside the model, or one folder up from a hub's `onnx/`, if it can be read."""
    if isinstance(given, str | os.PathLike):
        return _read(Path(given, _FILE) if Path(given).is_dir() else Path(given), files)
    if given is not None:
        if not (hasattr(given, "compile") or (hasattr(given, "encode") and hasattr(given, "decode"))):
            raise InputError(f"tokenizer must be the path of a {_FILE}, or a tokenizer, not {type(given).__name__}.")
        return Tokenizer(given)
    folder = Path(model_path).absolute().parent
    for path in [folder / _FILE, *[folder.parent / _FILE] * (folder.name == "onnx")] if model_path else ():
        with suppress(InputError):
            return _read(path, files)
    return None


def _read(path: Path, files: FilesInUse) -> Tokenizer:
    try:
        found = Tokenizer(importlib.import_module("tokenizers").Tokenizer.from_str(path.read_text(encoding="utf-8")))
    except ImportError:
        raise InputError(f"Reading {path} needs a package: pip install tokenizers") from None
    except Exception as error:  # tokenizers raises the bare class
        raise InputError(f"Cannot read the tokenizer {path}: {error}") from error
    files.add(path, INPUT)
    return found


def prompt_rows(prompt: Any, tokenizer: Tokenizer | None, has_encoder: bool) -> list[Array]:
    """The ids of each row of the batch. Their lengths may differ."""
    is_listed = isinstance(prompt, list | tuple) and all(isinstance(row, str) or np.iterable(row) for row in prompt)
    if isinstance(prompt, str):
        prompt = [prompt]
    elif not is_listed:
        prompt = np.atleast_2d(as_array("input_ids", prompt))
    rows = []
    for row in prompt:
        if isinstance(row, str):
            if tokenizer is None:
                raise InputError(
                    f"A prompt of text needs a tokenizer. Give tokenizer=, or put a {_FILE} beside the model and "
                    "pip install tokenizers. Or give token ids."
                )
            row = tokenizer.encode(row, add_special_tokens=not has_encoder)  # they would end a decoder's prefix
        rows.append(as_array("input_ids", row))
    if not rows or not all(row.size for row in rows):
        raise InputError("The prompt is empty. It needs at least one token, such as the model's start token.")
    if not all(row.ndim == 1 and row.dtype.kind in "iu" and row.min() >= 0 for row in rows):
        raise InputError("input_ids must be text or token ids, whole numbers from 0: one row, or a batch of rows.")
    return [row.astype(np.int64) for row in rows]
