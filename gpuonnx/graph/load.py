"""Reads a model from a path, bytes or a ModelProto."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from gpuonnx.errors import ModelError
from gpuonnx.graph.build import build_graph, standard_domain
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import Imports

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto


def load_graph(source: ModelSource) -> Graph:
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)  # weights are read lazily, and the caller may go on editing theirs
        return _graph_of(proto, "The model", None)
    if isinstance(source, bytes | bytearray | memoryview):
        return _graph_of(_parse(bytes(source), "The model"), "The model", None)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"A model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}.")
    path = Path(source)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read the model {path}: {error.strerror}.") from error
    return _graph_of(_parse(content, str(path)), str(path), path.absolute().parent)


def _parse(content: bytes, label: str) -> onnx.ModelProto:
    if not content:
        raise ModelError(f"{label} is empty.")
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise ModelError(f"{label} is not an ONNX model, or is cut short.") from error


def _graph_of(proto: onnx.ModelProto, label: str, folder: Path | None) -> Graph:
    if not proto.graph.output:
        raise ModelError(f"{label} holds no graph with an output.")
    if not proto.opset_import:
        raise ModelError(f"{label} imports no opset, so its operators have no definition.")
    # onnx-ir cannot hold the type of a map, such as scikit-learn's ZipMap gives.
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField("map_type"):
            value.ClearField("type")
    try:
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()
        for function in model.functions.values():
            function.sort()
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"{label} is not a well-formed graph: {cause}") from error
    _locate_external_data(model, folder)
    opsets = {standard_domain(domain): version for domain, version in model.opset_imports.items()}
    return replace(build_graph(model.graph, Imports(opsets, dict(model.functions))), model=model)


def _locate_external_data(model: ir.Model, folder: Path | None) -> None:
    if folder is not None:
        ir.external_data.set_base_dir(model.graph, folder)
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            if not isinstance(value.const_value, ir.ExternalTensor):
                continue
            if folder is None:
                raise ModelError(
                    f"The weight {name!r} is stored in the file {str(value.const_value.location)!r}. "
                    "Pass the model's path, so that the file can be found."
                )
            if graph is not model.graph:  # a subgraph travels inside its node, away from the folder
                try:
                    value.const_value = ir.Tensor(value.const_value.numpy(), name=name)
                except (OSError, ValueError) as error:
                    raise ModelError(f"The weight {name!r} cannot be read: {error}") from error
