"""Models in the text formats that `onnx.load` knows by their suffix."""

import warnings
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format

from gpuonnx.errors import ModelError
from gpuonnx.graph.io.file_magic import IR_VERSION


def is_text_model(path: Path) -> bool:
    if _format(path) == "protobuf":
        return False
    with path.open("rb") as file:
        return not file.peek().startswith(IR_VERSION)


def read_text_model(path: Path) -> onnx.ModelProto:
    """Without its external data."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The onnxtxt format is experimental")
            return onnx.load_model_from_string(path.read_text(encoding="utf-8-sig"), _format(path))
    except (UnicodeError, json_format.ParseError, text_format.ParseError, onnx.parser.ParseError) as error:
        raise ModelError(f"{path} is not a model in ONNX's {_format(path)} format: {str(error)[:300]}") from error


def _format(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"
