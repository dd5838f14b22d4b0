"""Checks of a node's inputs that a kernel and a reference share. They take host arrays and device tensors."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from gpuonnx.errors import InvalidNode
from gpuonnx.graph.values import FLOATS, DType
from gpuonnx.text import shape_text

CONTRIB = "com.microsoft"


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def size(self) -> int: ...


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidNode(message)


def sizes(name: str, tensor: Shaped | None, rank: int) -> tuple[int, ...]:
    """The shape of an input that must be given, and have this rank."""
    if tensor is None:
        raise InvalidNode(f"{name} is omitted, but must be given")
    require(len(tensor.shape) == rank, f"{name} has rank {len(tensor.shape)}, but must have rank {rank}")
    return tensor.shape


def require_one_of(name: str, tensor: Shaped | None, *shapes: Sequence[int]) -> None:
    """An omitted input passes."""
    allowed = dict.fromkeys(map(tuple, shapes))
    if tensor is not None and tensor.shape not in allowed:
        listed = " or ".join(map(shape_text, allowed))
        raise InvalidNode(f"{name} has shape {shape_text(tensor.shape)}, but must have {listed}")


def require_dtype(name: str, tensor: Shaped | None, *dtypes: DTypeLike) -> None:
    """An omitted input passes."""
    if tensor is not None and tensor.dtype not in dtypes:
        allowed = " or ".join(np.dtype(dtype).name for dtype in dtypes)
        raise InvalidNode(f"{name} is {tensor.dtype.name}, but must be {allowed}")


def require_one_float_type(first: Shaped, *others: Shaped | None) -> None:
    if first.dtype not in FLOATS:
        raise InvalidNode(f"an input is {first.dtype.name}, but must be of a float type")
    for dtype in (other.dtype for other in others if other is not None and other.dtype != first.dtype):
        raise InvalidNode(f"it has inputs of {first.dtype.name} and {dtype.name}, which must have one type")


def share(name: str, total: int, attribute: str, parts: int) -> int:
    """The size of each of `parts` equal parts, such as heads."""
    require(parts > 0 and total % parts == 0, f"{attribute} is {parts}, but must divide the {total} values of {name}")
    return total // parts
