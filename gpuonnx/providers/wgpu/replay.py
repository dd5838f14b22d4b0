"""Replays a recorded `wgpu` run at the same input shapes, which skips most of the host's work.

A replay sends exactly the commands of the node-by-node run, so its results are those that `diff` checks. A run whose
commands may depend on input values is never recorded, and a replay that fails is left to the executor.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from gpuonnx.errors import InvalidNode, KernelError
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import SHAPE_OPS
from gpuonnx.graph.values import Value
from gpuonnx.providers.wgpu.device.recording import Recording, RecordingStream
from gpuonnx.providers.wgpu.device.stream import Stream
from gpuonnx.providers.wgpu.device.tensor import Tensor, TensorSequence
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.interrupts import checkpoint
from gpuonnx.runtime.record import NodeRecord, RunRecord

_MAX_SHAPES = 16


class StreamOwner(Protocol):
    stream: Stream
    device_loss_count: int

    def has_kernel_for_body(self, node: Node) -> bool: ...


@dataclass
class _CachedRun:
    recording: Recording
    steps: list[NodeRecord] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # of its results
    operators: dict[tuple[str, str, int], Node] = field(default_factory=dict)  # a node of each


class ReplayCache:
    """The recorded runs of one provider, by the shapes of their feeds."""

    def __init__(self, provider: StreamOwner) -> None:
        self._provider = provider
        self._by_shapes: OrderedDict[Hashable, _CachedRun] = OrderedDict()
        self._device_loss_count = 0  # each loss invalidates all recordings

    def outputs(self, names: Sequence[str], feeds: Mapping[str, Value]) -> list[Value] | None:
        """Replay for these outputs. None if there is no recording of them."""
        cached = self._find(feeds)
        if cached and cached.names.issuperset(names) and len(set(names)) == len(names):
            with suppress(InvalidNode, KernelError, ReferenceError):
                results = dict(cached.recording.replay(self._provider.stream, feeds, set(names), False, checkpoint))
                return [results[name] for name in names]
        return None

    def fill(self, record: RunRecord, feeds: Mapping[str, Value]) -> bool:
        """Replay and capture every tensor, if there is a recording and they all fit in memory."""
        if not (record.capture is None and (cached := self._find(feeds))):
            return False
        if record.budget.held + cached.recording.staging_bytes(cached.names) > record.budget.limit:
            return False
        try:
            for name, value in cached.recording.replay(self._provider.stream, feeds, cached.names, True, checkpoint):
                record.tensors[name] = value
        except (InvalidNode, KernelError, ReferenceError):
            for name in cached.names.intersection(record.tensors):
                del record.tensors[name]
            return False
        record.steps += cached.steps
        return True

    def _find(self, feeds: Mapping[str, Value]) -> _CachedRun | None:
        if self._provider.device_loss_count != self._device_loss_count:
            self._device_loss_count, self._by_shapes = self._provider.device_loss_count, OrderedDict()
        cached = self._by_shapes.get(key := _shapes(feeds))
        if not (cached and cached.recording.can_replay(self._provider.stream)):
            return None
        self._by_shapes.move_to_end(key)
        return None if any(map(self._provider.has_kernel_for_body, cached.operators.values())) else cached

    def record(self, executor: Executor, outputs: Collection[str] = ()) -> Iterator[NodeRecord]:
        """Yield the executor's steps, and keep the recording if all succeed. `outputs` are those likely to be asked."""
        provider, key = self._provider, _shapes(executor.feeds)
        if key is None:
            yield from executor
            return
        plain, varying = provider.stream, set(executor.feeds)
        stream = RecordingStream(plain, executor.feeds)
        cached, steps = _CachedRun(stream.recording), iter(executor)
        while stream.recording.is_valid:
            provider.stream = stream
            try:
                step = next(steps, None)
            finally:
                if provider.stream is stream:  # a lost device has been given a new one
                    provider.stream = plain
            if step is None:
                self._keep(key, cached, outputs)
                return
            if not _is_replayable(step, executor, varying) or provider.has_kernel_for_body(step.node):
                stream.recording.erase()
            else:
                _add_step(step, executor, stream, cached)
            yield step
        yield from steps

    def _keep(self, key: Hashable, cached: _CachedRun, outputs: Collection[str]) -> None:
        stream = self._provider.stream
        with suppress(KernelError):  # no memory to spare
            cached.recording.seal(stream)
            stream.readback(cached.recording.staging_bytes(outputs), "results")  # so that a replay creates no buffer
            self._by_shapes[key] = cached
            self._by_shapes.move_to_end(key)
        while len(self._by_shapes) > _MAX_SHAPES:
            self._by_shapes.popitem(last=False)[1].recording.erase()
        constants = sum(lease.buffer.size for kept in self._by_shapes.values() for lease in kept.recording.constants)
        stream.pool.trim(max(stream.pool.idle_limit - constants, 0))


def _shapes(feeds: Mapping[str, Value]) -> Hashable:
    if not all(isinstance(value, np.ndarray) for value in feeds.values()):
        return None
    return frozenset((name, value.dtype, value.shape) for name, value in feeds.items())


def _is_replayable(step: NodeRecord, executor: Executor, varying: set[str]) -> bool:
    """Whether the step sends the same commands for any feed values. Adds outputs that depend on them to `varying`."""
    node = step.node
    if step.failed or not step.reached or step.placement == "cpu":
        return False
    if any(isinstance(executor.held(name), TensorSequence) for name in node.outputs):
        return False
    if node.exit:  # its inputs are its results, and then its control dependencies
        passed = [name for name, result in zip(node.outputs, node.inputs, strict=False) if name and result in varying]
        varying.update(passed)
        has_fixed_path = varying.isdisjoint(node.inputs[len(node.outputs) :])
        return has_fixed_path and all(isinstance(executor.held(name), Tensor) for name in passed)
    if varying.isdisjoint(node.reads) or (node.operator in SHAPE_OPS and step.placement == "host"):
        return True
    varying.update(filter(None, node.outputs))
    return step.placement == "gpu"


def _add_step(step: NodeRecord, executor: Executor, stream: RecordingStream, cached: _CachedRun) -> None:
    node = step.node
    cached.steps.append(step)
    cached.operators[node.domain, node.op_type, node.opset] = node
    for name in filter(None, node.outputs):
        stream.result(name, executor.held(name))
        cached.names.add(name)
