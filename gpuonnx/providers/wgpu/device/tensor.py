"""A dense, row-major array on the GPU."""

import math
from dataclasses import dataclass, field
from typing import Any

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
