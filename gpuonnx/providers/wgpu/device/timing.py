"""A stream that times its passes, transfers and compilations, on the same device and pool as another."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal

import numpy as np
import wgpu
from numpy.typing import NDArray

from gpuonnx.providers.wgpu.device.params import Params
from gpuonnx.providers.wgpu.device.pool import Lease
from gpuonnx.providers.wgpu.device.shaders import Pipeline
from gpuonnx.providers.wgpu.device.stream import Stream
from gpuonnx.providers.wgpu.device.tensor import Tensor

_MAX_QUERIES = 512
_USAGE = wgpu.BufferUsage


@dataclass
class Span:
    """Times are those of `perf_counter`. "wait" is the host's wait for the GPU, and "pass" the GPU's own time."""

    what: Literal["pass", "wait", "compile", "upload", "download"]
    start: float
    seconds: float = 0.0
    tensor: str = ""
    nbytes: int = 0


class MeteredStream(Stream):
    def __init__(self, plain: Stream) -> None:
        super().__init__(copy.copy(plain.device))
        self.pool = plain.pool
        self.spans: list[Span] = []
        self.reading = ""  # the name of what is being downloaded: a view's buffer has its source's name
        self._is_timing = False
        self._encoded: list[Span] = []
        self._submitted: list[Span] = []
        self._is_busy = False
        spans = self.spans  # with `self` in the closure, its buffers would wait for the garbage collector

        def pipeline(source: str, declaration: str) -> Pipeline:
            misses, start = plain.device.pipeline.cache_info().misses, perf_counter()
            compiled = plain.device.pipeline(source, declaration)
            if plain.device.pipeline.cache_info().misses > misses:
                spans.append(Span("compile", start, perf_counter() - start))
            return compiled

        self.device.pipeline = pipeline  # type: ignore[assignment]
        native = self.device.native
        self.period = _seconds_per_tick(native)
        self._queries = native.create_query_set(type="timestamp", count=_MAX_QUERIES) if self.period else None
        self._ticks, self._readable = (
            native.create_buffer(label="timestamps", size=8 * _MAX_QUERIES, usage=usage)
            for usage in (_USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC, _USAGE.MAP_READ | _USAGE.COPY_DST)
        )

    @contextmanager
    def _timed(self, span: Span) -> Iterator[None]:
        """What happens within another span belongs to that one."""
        was_timing, self._is_timing = self._is_timing, True
        try:
            yield
        finally:
            self._is_timing = was_timing
        if not was_timing:
            span.seconds = perf_counter() - span.start
            self.spans.append(span)

    def resident(self, tensor: Tensor) -> Lease:
        storage = tensor.storage
        if storage.lease is not None or storage.host is None or not storage.host.nbytes:
            return super().resident(tensor)
        self.settle()
        with self._timed(Span("upload", perf_counter(), 0, storage.purpose.tensor, storage.host.nbytes)):
            lease = super().resident(tensor)
            self._is_busy = True  # a write only joins the queue
            self.settle()
        return lease

    def download(self, tensor: Tensor) -> NDArray[Any]:
        if not tensor.nbytes:
            return super().download(tensor)
        self.settle()  # or the copy would be charged with the work that it waits for
        name = self.reading or tensor.storage.purpose.tensor
        with self._timed(Span("download", perf_counter(), 0, name, tensor.nbytes)):
            return super().download(tensor)

    def dispatch(self, pipeline: Pipeline, params: Params, tensors: Sequence[Tensor], grid: Sequence[int]) -> None:
        if 2 * (len(self._submitted) + len(self._encoded)) == _MAX_QUERIES:
            self.settle()
        self.encoder()  # timestamps go with a compute pass, so each dispatch gets its own
        super().dispatch(pipeline, params, tensors, grid)
        span = Span("pass", perf_counter(), 0.0 if self.period else np.nan)
        self.spans.append(span)
        if self.period and 0 not in grid:
            self._encoded.append(span)

    def _begin_pass(self) -> Any:
        if self._queries is None:
            return super()._begin_pass()
        first = 2 * (len(self._submitted) + len(self._encoded))
        writes = {"query_set": self._queries, "beginning_of_pass_write_index": first}
        return self.encoder().begin_compute_pass(timestamp_writes=writes | {"end_of_pass_write_index": first + 1})

    def submit_encoder(self, encoder: Any) -> None:
        with self._timed(Span("wait", perf_counter())):  # some drivers do the work within this call
            super().submit_encoder(encoder)
        self._is_busy = True
        self._submitted += self._encoded
        self._encoded = []

    def discard(self) -> None:
        super().discard()
        self._encoded = []  # reading a query that was never written may wait for ever

    def settle(self) -> None:
        """Wait until the GPU is idle, and give the finished passes their times."""
        self.submit()
        if not self._is_busy:
            return
        passes, self._submitted = self._submitted, []
        size = 16 * len(passes) or 8
        with self._timed(Span("wait", perf_counter())):
            if passes:
                self.encoder().resolve_query_set(self._queries, 0, 2 * len(passes), self._ticks, 0)
            self.encoder().copy_buffer_to_buffer(self._ticks, 0, self._readable, 0, size)
            self.submit()
            self._readable.map_sync("READ", 0, size)
            now = perf_counter()
            ticks = np.frombuffer(self._readable.read_mapped(0, size), np.uint64).tolist()
            self._readable.unmap()
        self._is_busy = False
        # The two clocks share no origin: the last pass is taken to end when the host saw it done.
        for span, begin, end in zip(passes, ticks[::2], ticks[1::2], strict=False):
            if 0 < begin <= end:
                span.start = max(span.start, now - (ticks[-1] - begin) * self.period)
            span.seconds = (end - begin) * self.period if 0 < begin <= end else np.nan


def _seconds_per_tick(device: Any) -> float:
    """0 if the device has no timestamps. wgpu-py does not wrap the call that gives their unit."""
    if "timestamp-query" not in device.features:
        return 0.0
    try:
        from wgpu.backends.wgpu_native._ffi import lib

        return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal)) * 1e-9
    except (ImportError, AttributeError):
        return 0.0
