"""Copies a model for editing, and turns the copy into a Graph or a file."""

import copy
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from gpuonnx.errors import FileError, InputError
from gpuonnx.files_in_use import NEW_MODEL, FilesInUse
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.from_ir import build_graph
from gpuonnx.graph.node import Imports

_MAX_INLINE_BYTES = 1 << 30  # protobuf's limit is twice that


def editable(graph: Graph) -> ir.Model:
    """A copy that shares the weights' memory."""
    if graph.model is None:
        raise InputError("This needs the model itself, which the result does not hold.")
    return graph.model.clone()


def graph_of(model: ir.Model) -> Graph:
    imports = Imports(dict(model.opset_imports), dict(model.functions))
    return replace(build_graph(model.graph, imports, model.producer_name), model=model)


def serialize(model: ir.Model) -> onnx.ModelProto:
    """Below IR version 10, onnx-ir logs a warning for each omitted output in a function, although that is valid."""
    newer = copy.copy(model)
    newer.ir_version = max(model.ir_version, 10)
    proto = ir.serde.serialize_model(newer)
    proto.ir_version = model.ir_version
    return proto


def write_model(model: ir.Model, path: Path) -> Path:
    """Weights too large for one file go into a second, whose name has ".data" added."""
    tensors = [value.const_value for value in model.graph.initializers.values() if value.const_value is not None]
    if sum(tensor.nbytes for tensor in tensors) > _MAX_INLINE_BYTES:
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
    else:
        onnx.save(serialize(model), path, format="protobuf")
    return path


def publish_model(model: ir.Model, path: str | os.PathLike[str], files: FilesInUse) -> Path:
    """Write the model atomically, and never over a file of the model that it was made from."""
    files.claim(path, NEW_MODEL)
    target = Path(path).expanduser()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".gpuonnx-", dir=target.parent) as folder:
            write_model(model, Path(folder, target.name))
            moves = {file: target.with_name(file.name) for file in sorted(Path(folder).iterdir(), reverse=True)}
            for place in moves.values():
                files.claim(place, NEW_MODEL)
            for file, place in moves.items():
                file.replace(place)
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error
    return target
