"""A dense, row-major array on the GPU."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuonnx.providers.wgpu.device.pool import Lease, Purpose


@dataclass(eq=False)
class BufferStorage:
    """The bytes behind a tensor and its views. Host data is uploaded when a shader first needs it."""

    purpose: Purpose
    lease: Lease | None = None
    host: NDArray[Any] | None = None


@dataclass(frozen=True, eq=False)
class Tensor:
    """A kernel's input, output or scratch. Elements lie in row-major order at their numpy size."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    storage: BufferStorage = field(repr=False)
    offset: int = field(default=0, repr=False)  # in bytes, for one piece of a tensor too large to bind whole

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes."""
        return self.size * self.dtype.itemsize


class TensorSequence(list[Tensor]):
    """An ONNX sequence. Only the built-in kernels of the sequence operators take or give one."""


Held: TypeAlias = Tensor | TensorSequence | None


def named_tensors(names: Sequence[str], values: Sequence[Held]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor among a node's inputs or outputs. One in a sequence is named as in "history[2]"."""
    for name, value in zip(names, values, strict=False):
        if isinstance(value, TensorSequence):
            yield from ((f"{name}[{at}]", tensor) for at, tensor in enumerate(value))
        elif value:
            yield name, value
