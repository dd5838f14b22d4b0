"""Recognises files that are mistaken for an ONNX model or its data, and reads ONNX's text formats."""

import re
import warnings
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format

from gpuonnx.errors import ModelError

HEAD = 512  # bytes needed to recognise a format
IR_VERSION = b"\x08"  # field 1, with which a binary model starts

_EXPORT = "Export the model to ONNX first."
PLACEHOLDERS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file that it stands for. Fetch that with `git lfs pull`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": (
        "an HTML or XML page, as a failed download leaves. Download it again, from a link to the raw file."
    ),
}
SAFETENSORS = f"a safetensors file, which holds weights and no graph. {_EXPORT}"
_KINDS = PLACEHOLDERS | {
    rb"PK\x03\x04.*(data\.pkl|/\.format_version|/data/)|\x80[\x02-\x05]\x8a\x0al\xfc\x9cF": (
        "a PyTorch checkpoint, which is never opened: it is a pickle. Use torch.onnx.export for a model, and "
        "numpy.savez for tensors."
    ),
    rb"\x80[\x02-\x05][\x95c}\](]": "a Python pickle, which is never opened.",
    rb"....ORTM": "in ONNX Runtime's .ort format, which holds no ONNX graph. Use the .onnx file that it was made from.",
    rb"....TFL3": f"a TensorFlow Lite model. {_EXPORT}",
    rb"GGUF": f"a GGUF model. {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, as Keras saves. {_EXPORT}",
    rb'....\0\0\0\0\{"': SAFETENSORS,
    rb"PK\x03\x04.*\.npy|\x93NUMPY": "a NumPy file.",
    rb"PK\x03\x04|\x1f\x8b\x08|.{257}ustar": "an archive. Unpack it first.",
}


def foreign_kind(head: bytes) -> str:
    """Completes the sentence "The file is ..."; empty if the kind is unknown."""
    return next((kind for pattern, kind in _KINDS.items() if re.match(pattern, head[:HEAD], re.DOTALL)), "")


def is_text_model(path: Path) -> bool:
    if _format(path) == "protobuf":
        return False
    with path.open("rb") as file:
        return not file.peek().startswith(IR_VERSION)


def read_text_model(path: Path) -> onnx.ModelProto:
    """Parse a model in a text format, without its external data."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The onnxtxt format is experimental")
            return onnx.load_model_from_string(path.read_text(encoding="utf-8-sig"), _format(path))
    except (UnicodeError, json_format.ParseError, text_format.ParseError, onnx.parser.ParseError) as error:
        raise ModelError(f"{path} is not a model in ONNX's {_format(path)} format: {str(error)[:300]}") from error


def _format(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"
