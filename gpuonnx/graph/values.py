"""Host values, their ONNX types, and a model's weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper

from gpuonnx.errors import ModelError
from gpuonnx.text import shape_text

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
# An array; a list for a sequence; a dict for a map; None for an empty optional.
Value: TypeAlias = Any

HALF_FLOATS = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
# The types that arithmetic is done in. float8 and smaller only store results.
FLOATS = (*HALF_FLOATS, np.dtype(np.float32), np.dtype(np.float64))

_FLOAT16_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_MIN_LOOKUPS, _MAX_LOOKUPS = 1 << 13, 1 << 16  # in one call; numpy first widens the indices to 64 bits


@dataclass(frozen=True)
class Declared:
    """An input or output, as the graph declares it."""

    name: str
    dtype: DType | None  # None where it is not a plain tensor
    shape: tuple[int | str | None, ...] | None  # a dimension is a size, a name or unknown

    def allows(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(want == got for want, got in pairs if isinstance(want, int))

    def fits(self, value: Value) -> bool:
        return isinstance(value, np.ndarray) and value.dtype == self.dtype and self.allows(value.shape)


class Weights(Mapping[str, Array]):
    """The initializers, each read when it is first used."""

    def __init__(self, tensors: Mapping[str, ir.TensorProtocol]) -> None:
        self._tensors = tensors
        self._arrays: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        tensor = self._tensors[name]
        # A memory-mapped weight is read again each time, to check that its file is unchanged.
        if name not in self._arrays or isinstance(tensor, ir.LazyTensor):
            try:
                self._arrays[name] = array_of(tensor)
            except (OSError, ValueError, TypeError) as error:
                raise ModelError(f"The weight {name!r} cannot be read: {error}") from error
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape.numpy())


def array_of(tensor: ir.TensorProtocol) -> Array:
    if tensor.dtype == ir.DataType.STRING:
        return onnx.numpy_helper.to_array(ir.serde.serialize_tensor(tensor))
    array: Array = tensor.numpy()
    return array


def is_float(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in FLOATS


def is_half(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in HALF_FLOATS


def is_beyond_numpy(dtype: Any) -> bool:
    """Whether it is an ml_dtypes extension type, such as bfloat16. onnxruntime's Python API cannot pass those."""
    return isinstance(dtype, np.dtype) and dtype.isbuiltin == 2


@cache
def dtype_name(dtype: DType) -> str:
    """`dtype.name`, which numpy works out anew at each use, in Python."""
    return dtype.name


@cache
def limits(dtype: DType) -> tuple[float, float, float]:
    """A float type's epsilon, smallest normal value and largest value."""
    info = ml_dtypes.finfo(dtype)
    return float(info.eps), float(info.tiny), float(info.max)


def as_float32(values: Array) -> Array:
    """A float32 tensor is not copied. float16 is looked up in a table, in half the time of numpy's cast."""
    if values.dtype != np.float16 or values.size < _MIN_LOOKUPS:
        return np.asarray(values, np.float32)
    bits, result = values.reshape(-1).view(np.uint16), np.empty(values.size, np.float32)
    for start in range(0, values.size, _MAX_LOOKUPS):
        part = slice(start, start + _MAX_LOOKUPS)
        _FLOAT16_VALUES.take(bits[part], out=result[part], mode="wrap")
    return result.reshape(values.shape)


def saturated(values: Array, dtype: DType) -> Array:
    """Cast, clamping overflow as model converters do: a mask of -3.4e38 times zero must still be zero."""
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    if (lost := np.isinf(converted) & np.isfinite(values)).any():
        return np.where(lost, np.copysign(limits(dtype)[2], values), converted).astype(dtype)
    return converted


def dtype_of(element_type: int) -> DType:
    """The numpy dtype of an ONNX element type such as `TensorProto.FLOAT`."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def type_key(value: Value) -> Any:
    """What decides a value's ONNX type, in hashable form. Takes device tensors too."""
    if isinstance(value, list):
        return (type_key(value[0]) if value else np.dtype(np.float32),)
    return getattr(value, "dtype", None)


def type_proto(key: Any, shape: Sequence[int | str | None] | None = None) -> onnx.TypeProto:
    """The ONNX type for a `type_key`."""
    if key is None:
        return onnx.TypeProto()
    if isinstance(key, tuple):
        return helper.make_sequence_type_proto(type_proto(key[0]))
    element = onnx.TensorProto.STRING if key.kind in "OSU" else helper.np_dtype_to_tensor_dtype(key)
    return helper.make_tensor_type_proto(element, shape)


def describe(value: Value) -> str:
    """As in "float32[2, 3]". Takes device tensors too."""
    if hasattr(value, "shape"):
        return f"{'string' if value.dtype.kind in 'OSU' else dtype_name(value.dtype)}{shape_text(value.shape)}"
    if isinstance(value, list):
        return f"sequence of {len(value)}"
    return "empty optional" if value is None else type(value).__name__


def same(a: Value, b: Value) -> bool:
    """Whether two values are equal in type, shape and content, NaN being equal to NaN."""
    if a is b:
        return True
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        if a.dtype != b.dtype or a.shape != b.shape:
            return False
        # Compare a sample first, which is enough to reject most large arrays.
        return (a.size < 1 << 14 or _equal(a.flat[:: a.size // 251], b.flat[:: a.size // 251])) and _equal(a, b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    return type(a) is type(b) and bool(a == b)


def _equal(a: Array, b: Array) -> bool:
    if a.dtype in HALF_FLOATS:  # bits compare ten times as fast, and mostly one differing element decides
        differs = a.view(np.uint16) != b.view(np.uint16)
        if not differs.any():
            return True
        first = differs.argmax()
        if abs(float(a.flat[first]) - float(b.flat[first])) > 0:
            return False
    equal = a == b
    return bool(equal.all() or (equal | ((a != a) & (b != b))).all())
