"""Which models a worker keeps loaded, and the device memory of those that it has let go of."""

import math
from collections.abc import Hashable

import onnx

from gpuonnx.providers.ort.process import Worker

# Layers repeat, but each has weights of its own, which the worker holds twice: as given, and on the device.
_MOST_MODELS, _MOST_WEIGHT_BYTES = 32, 32 << 20
# While any session is open, WebGPU frees the weights of closed ones only when it packs another's, as for a Conv.
_SWEEPER = """<ir_version: 8, opset_import: ["": 13]>
sweeper (float[1, 2, 2, 2] x) => (y) <float[2, 2, 1, 2] w = {1, 1, 1, 1, 1, 1, 1, 1}> { y = Conv(x, w) }"""


class Loaded:
    def __init__(self, worker: Worker, needs_sweeping: bool) -> None:
        self._worker = worker
        self._needs_sweeping = needs_sweeping
        self._weight_bytes: dict[Hashable, int] = {}  # the last used last
        self._unswept = 0.0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._weight_bytes

    def keep(self, key: Hashable, weight_bytes: int) -> list[Hashable]:
        """Returns the models that must be unloaded to make room, which may be this one."""
        sizes, unloaded = self._weight_bytes, []
        sizes.pop(key, None)
        sizes[key] = weight_bytes
        while (are_many := len(sizes) > _MOST_MODELS) or sum(sizes.values()) > _MOST_WEIGHT_BYTES:
            unloaded.append(next(other for other, size in sizes.items() if size or are_many))
            self._unswept += sizes.pop(unloaded[-1])
        return unloaded

    def sweep(self, before_passing_model: bool) -> None:
        """Free what has piled up. A passing model, which is not kept, may leave any amount for the next sweep."""
        if self._needs_sweeping and self._unswept > _MOST_WEIGHT_BYTES:
            self._worker.call(
                "load", "sweeper", onnx.parser.parse_model(_SWEEPER).SerializeToString(), {}, "all", False
            )
            self._unswept = 0
        if before_passing_model:
            self._unswept = math.inf
