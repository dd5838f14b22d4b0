"""Moves values between torch and numpy, and runs torch code in float64."""

import dataclasses
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpuonnx.graph.values import Array

torch: Any = importlib.import_module("torch")  # untyped, since its types take mypy minutes
WeakTensorKeys: Any = importlib.import_module("torch.utils.weak").WeakIdKeyDictionary


def tensors_in(value: Any) -> Iterator[Any]:
    """The tensors in nested tuples, lists, mappings and dataclasses, in the order in which exporters flatten them."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def is_dense(tensor: Any) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def to_numpy(tensor: Any) -> Array:
    """A copy, since later code may write to the tensor."""
    if tensor.dtype == torch.bfloat16:
        return np.array(tensor.float().numpy(force=True), order="C").astype("bfloat16")
    return np.array(tensor.numpy(force=True), order="C")


def to_torch(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


class InFloat64(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Widens the float32 arguments and results of every torch function. The model itself is not changed."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.float:
            function = torch.Tensor.double
        return _widened(function(*_widened(args), **_widened(kwargs or {})))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype == torch.float32 else value
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if type(value) is dict:
        return {key: _widened(item) for key, item in value.items()}
    return torch.float64 if value is torch.float32 else value
