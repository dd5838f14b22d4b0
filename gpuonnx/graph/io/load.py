"""Reads a model from a path, bytes or a ModelProto."""

import graphlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError

from gpuonnx.errors import Error, ModelError
from gpuonnx.files_in_use import MODEL
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.external_data import attach_external_data
from gpuonnx.graph.io.file_magic import HEAD, IR_VERSION, foreign_kind
from gpuonnx.graph.io.from_ir import build_graph
from gpuonnx.graph.io.normalize import stored_array, text_of, tidy
from gpuonnx.graph.io.text_formats import is_text_model, read_text_model
from gpuonnx.graph.io.zero_copy import Irregular, read_zero_copy
from gpuonnx.graph.limits import check_call_limits
from gpuonnx.graph.node import Imports
from gpuonnx.graph.schema import require_attribute_types
from gpuonnx.graph.values import Array
from gpuonnx.text import listing

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_LARGEST_PROTO = 2**31 - 1


def load_graph(source: ModelSource) -> Graph:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    label = str(path or "The model")
    with _refusals(label):
        model = _model_of(*_without_weights(*_proto_of(path or source, label)), label)
        data_files = attach_external_data(model, path and path.absolute())
        check_call_limits(model)
        graph = build_graph(model.graph, Imports(dict(model.opset_imports), dict(model.functions)))
        for node in graph.all_nodes():
            require_attribute_types(node)
    _check_opset(graph, label)
    if path:
        graph.files.add(path, MODEL)
    for file in data_files:
        graph.files.add(file.path, "the model's external data")
    return replace(graph, model=model, data_files=data_files)


@contextmanager
def _refusals(label: str) -> Iterator[None]:
    """onnx-ir and protobuf meet a fault with any exception they like."""
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise ModelError(f"{label} does not fit in this machine's memory.") from error
    except Exception as error:
        if _is_too_deep(error):
            raise ModelError(f"{label} nests subgraphs more deeply than protobuf reads, which is about 30.") from error
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"{label} is not a well-formed graph: {str(cause)[:500]}") from error


def _is_too_deep(error: Exception) -> bool:
    return isinstance(error, RecursionError) or (isinstance(error, DecodeError | EncodeError) and "Depth" in str(error))


def _proto_of(source: object, label: str) -> tuple[onnx.ModelProto, dict[int, Array]]:
    """With the `raw_data` that was read apart from it, by the initializer's position."""
    apart: dict[int, Array] = {}
    if isinstance(source, onnx.ModelProto):
        return source, apart
    if isinstance(source, Path):
        path, (source, apart) = source, _read(source)
        if source and is_text_model(path):
            _require_not_foreign(source, label)
            return read_text_model(path), apart
    if not isinstance(source, bytes | bytearray | memoryview):
        hint = " Export it with torch.onnx.export." if hasattr(source, "state_dict") else ""
        raise ModelError(f"A model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}.{hint}")
    if not (content := bytes(source)):
        raise ModelError(f"{label} is empty.")
    _require_not_foreign(content, label)
    try:
        return onnx.load_model_from_string(content), apart
    except DecodeError as error:
        if _is_too_deep(error):
            raise
        if content[:HEAD].decode(errors="ignore").replace("\r", "").replace("\n", "").isprintable():
            raise ModelError(
                f"{label} is text, and not an ONNX model. It begins {content[:60]!r}. "
                "A model in a text format needs that format's suffix: .onnxtxt, .textproto or .json."
            ) from error
        raise ModelError(f"{label} is not an ONNX model, or is cut short.") from error


def _read(path: Path) -> tuple[bytes, dict[int, Array]]:
    try:
        if path.is_dir():
            found = sorted(file.name for file in path.iterdir() if file.suffix.lower() == ".onnx")
            raise ModelError(f"{path} is a folder, and not a model. Its .onnx files: {listing(found)}.")
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) <= _LARGEST_PROTO:
                if size and file.seekable() and file.peek().startswith(IR_VERSION):
                    with suppress(Irregular):
                        return read_zero_copy(file, size)
                    file.seek(0)
                return file.read(), {}
            _require_not_foreign(file.read(HEAD), str(path))
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read the model {path}: {getattr(error, 'strerror', error)}.") from error
    raise ModelError(f"{path} is over 2 GB, which no ONNX file can be. If it is external data, pass the .onnx file.")


def _require_not_foreign(content: bytes, label: str) -> None:
    if not content.startswith(IR_VERSION) and (kind := foreign_kind(content)):
        raise ModelError(f"{label} is not an ONNX model: it is {kind}")


def _without_weights(proto: onnx.ModelProto, apart: dict[int, Array]) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A copy to work on, and its weights as arrays. Nothing then holds on to the proto, so they exist only once."""

    def fields(message: Any, but: str) -> dict[str, Any]:
        named = ((field.name, value) for field, value in message.ListFields() if field.name != but)
        return {name: text_of(value) if isinstance(value, bytes) else value for name, value in named}

    copy = onnx.ModelProto(**fields(proto, but="graph"), graph=fields(proto.graph, but="initializer"))
    weights = {}
    for position, tensor in enumerate(proto.graph.initializer):
        is_inline = tensor.data_location != onnx.TensorProto.EXTERNAL and tensor.name
        viewed = _viewed(tensor, apart[position]) if is_inline and position in apart else None
        if position in apart and viewed is None:
            tensor.raw_data = apart[position].tobytes()
        if viewed is not None or (is_inline and tensor.HasField("raw_data")):
            weights[text_of(tensor.name)] = stored_array(tensor) if viewed is None else viewed
            copy.graph.initializer.add(name=text_of(tensor.name), dims=[0], data_type=tensor.data_type)
        else:
            copy.graph.initializer.append(tensor)
    return copy, weights


def _viewed(tensor: onnx.TensorProto, content: Array) -> Array | None:
    """The bytes as the tensor's values, unless they are packed, or do not fit it."""
    with suppress(ValueError, TypeError):
        dtype = ir.DataType(tensor.data_type)
        if dtype.bitwidth >= 8 and min(tensor.dims, default=0) > 0:
            return content.view(dtype.numpy()).reshape(tensor.dims)
    return None


def _model_of(proto: onnx.ModelProto, weights: dict[str, Array], label: str) -> ir.Model:
    if not proto.graph.output:
        raise ModelError(f"{label} is not an ONNX model, or is cut short: it holds no graph with an output.")
    if not proto.opset_import:
        raise ModelError(f"{label} imports no opset, so its operators have no definition. It may be cut short.")
    tidy(proto)
    model = ir.serde.deserialize_model(proto)
    for name, array in weights.items():
        value = model.graph.initializers[name]
        value.const_value = ir.Tensor(array, name=name)
        if not value.is_graph_input():
            value.shape = ir.Shape(array.shape)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        _sort(graph)
    return model


def _sort(graph: ir.Graph) -> None:
    try:
        graph.sort()
    except ValueError:
        try:
            graphlib.TopologicalSorter({node: node.predecessors() for node in graph.all_nodes()}).prepare()
        except graphlib.CycleError as cycle:
            names = [node.name or node.op_type for node in cycle.args[1][1:]]
            raise ValueError(f"a cycle leads through {listing(names)}.") from None
        raise


def _check_opset(graph: Graph, label: str) -> None:
    standard, newest = [node for node in graph.all_nodes() if not node.domain], onnx.defs.onnx_opset_version()
    if any(node.imports.opsets.get("", 0) < 1 for node in standard):
        raise ModelError(f"{label} uses standard operators, but imports no opset for them.")
    if (opset := max((node.opset for node in standard), default=0)) > newest:
        notice = f"The model's opset is {opset}, but onnx {onnx.__version__} knows them up to {newest}"
        warnings.warn(f"{notice}. Its operators are taken as defined there.", stacklevel=3)
