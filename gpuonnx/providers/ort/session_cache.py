"""Decides which models a worker keeps loaded, and frees the device memory of unloaded ones."""

import math
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

import onnx

from gpuonnx.providers.ort.process import Worker

# Layers repeat, but each has weights of its own, which the worker holds twice: as given, and on the device.
_MAX_MODELS, _MAX_WEIGHT_BYTES = 32, 32 << 20
# Stretches stay for the next diff. Their results count too, since a CUDA session keeps that memory.
_MAX_STRETCHES, _MAX_STRETCH_BYTES = 64, 2 << 30
# While any session is open, WebGPU frees the weights of closed ones only when it packs another's, as for a Conv.
_SWEEPER = """<ir_version: 8, opset_import: ["": 13]>
sweeper (float[1, 2, 2, 2] x) => (y) <float[2, 2, 1, 2] w = {1, 1, 1, 1, 1, 1, 1, 1}> { y = Conv(x, w) }"""

WHOLE_MODEL = "whole model"  # this key is never evicted, so that state left by one run reaches the next


class _CachedModel(NamedTuple):
    weight_bytes: int
    charged: int  # what counts toward the limit


class SessionCache:
    def __init__(self, worker: Worker, needs_sweeping: bool) -> None:
        self.worker = worker
        self._needs_sweeping = needs_sweeping
        self._models: dict[Hashable, _CachedModel] = {}  # least recently used first
        self._just_unloaded: deque[Hashable] = deque(maxlen=_MAX_MODELS)
        self._unswept = 0.0
        self.stretches: dict[Hashable, int] = {}  # the bytes of each
        self._used: set[Hashable] = set()  # the stretches of the current run
        self._evicted: list[Hashable] = []

    def __contains__(self, key: Hashable) -> bool:
        return key in self._models or key in self.stretches

    def keep(self, key: Hashable, weight_bytes: int) -> None:
        """Evicts models to make room, which may be this one. The key None is never kept."""
        if key is None:
            return self._evicted.append(key)
        models = self._models
        # One that comes back soon is in a loop, and would be loaded again on every turn.
        models[key] = models.pop(key, _CachedModel(weight_bytes, 0 if key in self._just_unloaded else weight_bytes))
        while (are_many := len(models) > _MAX_MODELS) or sum(m.charged for m in models.values()) > _MAX_WEIGHT_BYTES:
            oldest = next(
                other for other, model in models.items() if (model.charged or are_many) and other != WHOLE_MODEL
            )
            self._evict(oldest, models.pop(oldest).weight_bytes)
            self._just_unloaded.append(oldest)

    def keep_stretch(self, key: Hashable, nbytes: int, may_stay: bool) -> None:
        """Here the first to come stay: a run uses them in turn, so evicting the oldest would lose them all."""
        self.stretches[key] = nbytes
        self._used.add(key)
        if not may_stay or len(self.stretches) > _MAX_STRETCHES or sum(self.stretches.values()) > _MAX_STRETCH_BYTES:
            self._evict(key, self.stretches.pop(key))

    def begin_run(self) -> None:
        """Evict the stretches that the last diff did not use."""
        for key in set(self.stretches) - self._used if self._used else ():
            self._evict(key, self.stretches.pop(key))
        self._used = set()

    def _evict(self, key: Hashable, nbytes: int) -> None:
        self._evicted.append(key)
        self._unswept += nbytes

    def take_evicted(self) -> list[Hashable]:
        """The models for the worker to unload after its next run."""
        evicted, self._evicted = self._evicted, []
        return [key for key in dict.fromkeys(evicted) if key not in self]

    def sweep(self, before_uncached_model: bool) -> None:
        """Free the weights of unloaded models. A model that is not cached may leave any amount for the next sweep."""
        if self._needs_sweeping and self._unswept > _MAX_WEIGHT_BYTES:
            self.worker.call("load", "sweeper", onnx.parser.parse_model(_SWEEPER).SerializeToString(), {}, "all", False)
            self._unswept = 0
        if before_uncached_model:
            self._unswept = math.inf
