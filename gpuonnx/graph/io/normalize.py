"""Puts a ModelProto into canonical form, and rejects what onnx-ir would silently misread."""

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from gpuonnx.graph.io.from_ir import standard_domain
from gpuonnx.graph.limits import excess
from gpuonnx.graph.values import Array
from gpuonnx.text import shape_text

_DATA_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data", "string_data")


def normalize(proto: onnx.ModelProto) -> None:
    """In place. Raises ValueError."""
    pending: list[Any] = [proto]
    while pending:
        message = pending.pop()
        _normalize_message(message)
        for field, value in message.ListFields():
            is_one = isinstance(value, str | bytes) or hasattr(value, "ListFields")
            if field.type == field.TYPE_MESSAGE:
                pending.extend([value] if is_one else value)
            # protobuf gives bytes for a name that is not UTF-8, as old exporters on Windows wrote them.
            elif field.type == field.TYPE_STRING and isinstance(value, bytes):
                setattr(message, field.name, text_of(value))
            elif field.type == field.TYPE_STRING and not is_one and bytes in map(type, value):
                value[:] = list(map(text_of, value))


def text_of(name: str | bytes) -> str:
    return name.decode(errors="backslashreplace") if isinstance(name, bytes) else name


def stored_array(tensor: onnx.TensorProto) -> Array:
    """The values that the proto itself holds. Raises ValueError."""
    label = f"the tensor {tensor.name!r} of shape {shape_text(tensor.dims)}"
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError(f"{label} keeps its values in another file")
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"{label} has a negative size")
    if math.prod(tensor.dims) and not (tensor.HasField("raw_data") or any(getattr(tensor, f) for f in _DATA_FIELDS)):
        raise ValueError(f"{label} holds no values")
    try:
        is_text = tensor.data_type == onnx.TensorProto.STRING
        return numpy_helper.to_array(tensor) if is_text else ir.serde.deserialize_tensor(tensor).numpy()
    except (ValueError, TypeError, AssertionError) as error:
        raise ValueError(f"{label} cannot be read: {error}") from None


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = stored_array(sparse.values), stored_array(sparse.indices)
    if found := excess(sparse.dims, values.dtype):
        raise ValueError(f"the sparse tensor {sparse.values.name!r} of {found}")
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    np.put(dense, indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
    return numpy_helper.from_array(dense, sparse.values.name)


def _normalize_message(message: Any) -> None:
    if isinstance(message, onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) and message.domain:
        message.domain = standard_domain(text_of(message.domain))
    if isinstance(message, onnx.NodeProto):
        _normalize_attributes(message)
    elif isinstance(message, onnx.GraphProto):
        message.initializer.extend(map(_dense, message.sparse_initializer))
        message.ClearField("sparse_initializer")
    elif isinstance(message, onnx.TensorProto) and message.data_location != onnx.TensorProto.EXTERNAL:
        stored_array(message)  # raises if it is malformed
    elif isinstance(message, onnx.ValueInfoProto):
        # onnx-ir cannot hold the type of a map, such as scikit-learn's ZipMap gives.
        element = message.type.sequence_type.elem_type
        if message.type.HasField("map_type") or element.HasField("map_type"):
            message.ClearField("type")


def _normalize_attributes(node: onnx.NodeProto) -> None:
    for attribute in node.attribute:
        if not (attribute.type or attribute.ref_attr_name):
            raise ValueError(f"the attribute {attribute.name!r} of the node {node.name!r} has no type")
        if attribute.type == attribute.TENSOR and not (attribute.HasField("t") or attribute.ref_attr_name):
            raise ValueError(f"the attribute {attribute.name!r} of the node {node.name!r} holds no tensor")
        if node.op_type == "Constant" and attribute.name == "sparse_value" and not attribute.ref_attr_name:
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
