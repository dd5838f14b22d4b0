"""Reads a model from a path, bytes or a ModelProto."""

import graphlib
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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
from gpuonnx.graph.io.file_formats import HEAD, IR_VERSION, foreign_kind, is_text_model, read_text_model
from gpuonnx.graph.io.normalize import normalize, stored_array, text_of
from gpuonnx.graph.io.save import graph_of
from gpuonnx.graph.io.zero_copy import UnusualLayout, read_zero_copy
from gpuonnx.graph.limits import check_call_limits
from gpuonnx.graph.schema import require_attribute_types
from gpuonnx.graph.values import Array
from gpuonnx.text import listing

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_MAX_PROTO_BYTES = 2**31 - 1
_MIN_BACKGROUND_BYTES = 16 << 20  # bytes


def load_graph(source: ModelSource) -> Graph:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    label = str(path or "The model")
    with _as_model_error(label):
        model = _model_of(*_without_weights(*_proto_of(path or source, label)), label)
        data_files = attach_external_data(model, path and path.absolute())
        check_call_limits(model)
        graph = graph_of(model)
        for node in graph.all_nodes():
            require_attribute_types(node)
    _check_opset(graph, label)
    if path:
        graph.files.add(path, MODEL)
    for file in data_files:
        graph.files.add(file.path, "the model's external data")
    return replace(graph, data_files=data_files)


@contextmanager
def _as_model_error(label: str) -> Iterator[None]:
    """Turn the many exception types of onnx-ir and protobuf into ModelError."""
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
    """The proto, and any `raw_data` that was read separately, by the initializer's position."""
    raw_data: dict[int, Array] = {}
    if isinstance(source, onnx.ModelProto):
        return source, raw_data
    if isinstance(source, Path):
        path, (source, raw_data) = source, _read(source)
        if source and is_text_model(path):
            _require_not_foreign(source, label)
            return read_text_model(path), raw_data
    if not isinstance(source, bytes | bytearray | memoryview):
        hint = " Export it with torch.onnx.export." if hasattr(source, "state_dict") else ""
        raise ModelError(f"A model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}.{hint}")
    if not (content := bytes(source)):
        raise ModelError(f"{label} is empty.")
    _require_not_foreign(content, label)
    try:
        return onnx.load_model_from_string(content), raw_data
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
            if (size := os.fstat(file.fileno()).st_size) <= _MAX_PROTO_BYTES:
                if size and file.seekable() and file.peek().startswith(IR_VERSION):
                    with suppress(UnusualLayout):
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


def _without_weights(proto: onnx.ModelProto, raw_data: dict[int, Array]) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A copy to work on, and its weights as arrays. The proto can then be freed, so weights exist only once."""

    def fields(message: Any, but: str) -> dict[str, Any]:
        named = ((field.name, value) for field, value in message.ListFields() if field.name != but)
        return {name: text_of(value) if isinstance(value, bytes) else value for name, value in named}

    copy = onnx.ModelProto(**fields(proto, but="graph"), graph=fields(proto.graph, but="initializer"))
    weights = {}
    for position, tensor in enumerate(proto.graph.initializer):
        is_inline = tensor.data_location != onnx.TensorProto.EXTERNAL and tensor.name
        viewed = _viewed(tensor, raw_data[position]) if is_inline and position in raw_data else None
        if position in raw_data and viewed is None:
            tensor.raw_data = raw_data[position].tobytes()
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
    normalize(proto)
    # onnx-ir would log a warning for each undefined tensor before we raise our error, so hide them from it as inputs.
    undefined = _undefined_tensors(proto.graph)
    proto.graph.input.extend(onnx.ValueInfoProto(name=name) for name in undefined)
    model = ir.serde.deserialize_model(proto)
    for _ in undefined:
        model.graph.inputs.pop()
    for name, array in weights.items():
        value = model.graph.initializers[name]
        value.const_value = ir.Tensor(array, name=name)
        if not value.is_graph_input():
            value.shape = ir.Shape(array.shape)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        _sort(graph)
    return model


def _undefined_tensors(graph: onnx.GraphProto) -> set[str]:
    used = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    given = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return used - given - {"", *(name for node in graph.node for name in node.output)}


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


@contextmanager
def loading(source: ModelSource) -> Iterator[Callable[[], Graph]]:
    """Yield a function that returns the graph. An error in the model takes precedence over any other.

    A large file is read in a thread while the caller opens the device, since each takes about a second.
    """
    if not _is_large_file(source):
        graph = load_graph(source)
        yield lambda: graph
        return
    with ThreadPoolExecutor(1, "gpuonnx-load") as pool:
        future = pool.submit(load_graph, source)
        try:
            yield future.result
        except Exception:
            future.result()
            raise


def _is_large_file(source: ModelSource) -> bool:
    with suppress(OSError, ValueError):
        return isinstance(source, str | os.PathLike) and Path(source).stat().st_size >= _MIN_BACKGROUND_BYTES
    return False
