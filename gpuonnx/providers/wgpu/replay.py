"""Repeats a `wgpu` run at the same input shapes from a tape of its commands, which spares the host most of its work.

A rerun sends the very commands of the node-by-node run, so its results are those that `diff` checks. A run
that may do anything else for other input values is never taped, and one that goes wrong is left to the run loop.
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
from gpuonnx.providers.wgpu.device.recording import Recording
from gpuonnx.providers.wgpu.device.recording_stream import RecordingStream
from gpuonnx.providers.wgpu.device.stream import Stream
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.interrupts import checkpoint
from gpuonnx.runtime.record import NodeRecord, RunRecord

_MAX_SHAPES = 16


class StreamOwner(Protocol):
    stream: Stream
    device_loss_count: int

    def has_kernel_for_body(self, node: Node) -> bool: ...


@dataclass
class _Rerun:
    tape: Recording
    steps: list[NodeRecord] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # of its results
    operators: dict[tuple[str, str, int], Node] = field(default_factory=dict)  # a node of each


class Reruns:
    def __init__(self, provider: StreamOwner) -> None:
        self._provider = provider
        self._by_shapes: OrderedDict[Hashable, _Rerun] = OrderedDict()
        self._device_loss_count = 0  # of the device, each of which ends all tapes

    def outputs(self, names: Sequence[str], feeds: Mapping[str, Value]) -> list[Value] | None:
        """None if there is no tape for them."""
        rerun = self._find(feeds)
        if rerun and rerun.names.issuperset(names) and len(set(names)) == len(names):
            with suppress(InvalidNode, KernelError, ReferenceError):
                results = dict(rerun.tape.play(self._provider.stream, feeds, set(names), False, checkpoint))
                return [results[name] for name in names]
        return None

    def fill(self, record: RunRecord, feeds: Mapping[str, Value]) -> bool:
        """Capture every tensor, if there is a tape and they all fit in memory."""
        if not (record.capture is None and (rerun := self._find(feeds))):
            return False
        if record.budget.held + rerun.tape.staging_bytes(rerun.names) > record.budget.limit:
            return False
        try:
            for name, value in rerun.tape.play(self._provider.stream, feeds, rerun.names, True, checkpoint):
                record.tensors[name] = value
        except (InvalidNode, KernelError, ReferenceError):
            for name in rerun.names.intersection(record.tensors):
                del record.tensors[name]
            return False
        record.steps += rerun.steps
        return True

    def _find(self, feeds: Mapping[str, Value]) -> _Rerun | None:
        if self._provider.device_loss_count != self._device_loss_count:
            self._device_loss_count, self._by_shapes = self._provider.device_loss_count, OrderedDict()
        rerun = self._by_shapes.get(key := _shapes(feeds))
        if not (rerun and rerun.tape.is_playable(self._provider.stream)):
            return None
        self._by_shapes.move_to_end(key)
        return None if any(map(self._provider.has_kernel_for_body, rerun.operators.values())) else rerun

    def taping(self, run: Executor, outputs: Collection[str] = ()) -> Iterator[NodeRecord]:
        """The run's steps. If they all succeed, it is kept to be repeated, most likely for these outputs."""
        provider, key = self._provider, _shapes(run.feeds)
        if key is None:
            yield from run
            return
        plain, varying = provider.stream, set(run.feeds)
        stream = RecordingStream(plain, run.feeds)
        rerun, steps = _Rerun(stream.tape), iter(run)
        while stream.tape.is_whole:
            provider.stream = stream
            try:
                step = next(steps, None)
            finally:
                if provider.stream is stream:  # a lost device has been given a new one
                    provider.stream = plain
            if step is None:
                self._keep(provider, key, rerun, outputs)
                return
            if not _is_repeatable(step, run, varying) or provider.has_kernel_for_body(step.node):
                stream.give_up()
            else:
                _note(step, run, stream, rerun)
            yield step
        yield from steps

    def _keep(self, provider: StreamOwner, key: Hashable, rerun: _Rerun, outputs: Collection[str]) -> None:
        stream = provider.stream
        with suppress(KernelError):  # no memory to spare
            rerun.tape.seal(stream)
            stream.readback(rerun.tape.staging_bytes(outputs), "results")  # so that a rerun creates no buffer
            self._by_shapes[key] = rerun
            self._by_shapes.move_to_end(key)
        while len(self._by_shapes) > _MAX_SHAPES:
            self._by_shapes.popitem(last=False)[1].tape.erase()
        constants = sum(lease.buffer.size for kept in self._by_shapes.values() for lease in kept.tape.constants)
        stream.pool.trim(max(stream.pool.idle_limit - constants, 0))


def _shapes(feeds: Mapping[str, Value]) -> Hashable:
    if not all(isinstance(value, np.ndarray) for value in feeds.values()):
        return None
    return frozenset((name, value.dtype, value.shape) for name, value in feeds.items())


def _is_repeatable(step: NodeRecord, run: Executor, varying: set[str]) -> bool:
    """Adds the step's outputs to `varying` if they depend on the values of the feeds."""
    node = step.node
    if step.failed or not step.reached or step.placement == "cpu":
        return False
    if node.exit:  # its inputs are its results, and then the tensors that steered it
        passed = [name for name, result in zip(node.outputs, node.inputs, strict=False) if name and result in varying]
        varying.update(passed)
        is_steady = varying.isdisjoint(node.inputs[len(node.outputs) :])
        return is_steady and all(isinstance(run.held(name), Tensor) for name in passed)
    if varying.isdisjoint(node.reads) or (node.operator in SHAPE_OPS and step.placement == "host"):
        return True
    varying.update(filter(None, node.outputs))
    return step.placement == "gpu"


def _note(step: NodeRecord, run: Executor, stream: RecordingStream, rerun: _Rerun) -> None:
    node = step.node
    rerun.steps.append(step)
    rerun.operators[node.domain, node.op_type, node.opset] = node
    for name in filter(None, node.outputs):
        stream.result(name, run.held(name))
        rerun.names.add(name)
