"""Replays single nodes, for runs in which most nodes keep their shapes, as in the steps of a decoding.

A replay sends exactly the commands of the node's kernel. Each recording owns its buffers, so the results of one run
must have been read before the next begins.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

from gpuonnx.errors import Failure, InvalidNode, KernelError, LateFailure, OutOfMemory, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array
from gpuonnx.providers.wgpu.device.pool import Lease, Purpose
from gpuonnx.providers.wgpu.device.stream import Bound, Stream
from gpuonnx.providers.wgpu.device.tensor import BufferStorage, Held, Tensor, TensorSequence
from gpuonnx.runtime.provider.kernel_log import KernelLog

RunKernel = Callable[[Node, Sequence[Held], KernelLog], list[Held]]

_MAX_BYTES = 128 << 20  # of the buffers of all recordings; some kernels have scratch as large as their weights


@dataclass
class _NodeRecording:
    shapes: Hashable  # and dtypes, of its inputs
    inputs: list[Any]
    kernel_log: KernelLog
    copied: set[int] = field(default_factory=set)  # the inputs whose values must be copied into its own buffers
    commands: list[Callable[[Stream], None]] = field(default_factory=list)
    leases: set[Lease] = field(default_factory=set)
    outputs: list[Held] = field(default_factory=list)
    is_valid: bool = True  # False once its commands may depend on values

    def fits(self, inputs: Sequence[Any]) -> bool:
        pairs = enumerate(zip(inputs, self.inputs, strict=True))
        return all(given is own or at in self.copied or given.storage is own.storage for at, (given, own) in pairs)


class NodeReplayStream(Stream):
    """Shares the device and pool of `plain`. It never waits for the GPU only to validate a kernel's input."""

    def __init__(self, plain: Stream) -> None:
        super().__init__(plain.device)
        self.pool = plain.pool
        self._nodes: dict[str, _NodeRecording | None] = {}  # None for a node that is not recorded again
        self._steady: WeakSet[BufferStorage] = WeakSet()  # the outputs of recordings
        self._recording: _NodeRecording | None = None
        self._checks: list[tuple[str, Tensor, Callable[[Array], None]]] = []  # each with its node
        self._room = _MAX_BYTES
        self._node = ""
        self._failure: Failure | None = None  # one that the current node is not to blame for

    def execute(self, run: RunKernel, node: Node, inputs: Sequence[Held], kernel_log: KernelLog) -> list[Held]:
        """Replay the node, or else `run` it. One whose shapes have changed once is not recorded again."""
        self._node = node.name
        try:
            return self._execute(run, node, inputs, kernel_log)
        except OutOfMemory as error:  # a plain run holds far less
            self._failure = self._failure or error.failure
            raise

    def _execute(self, run: RunKernel, node: Node, inputs: Sequence[Held], kernel_log: KernelLog) -> list[Held]:
        shapes = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs)
        recording = self._nodes.get(node.name)
        is_steady = recording.shapes == shapes if recording else node.name not in self._nodes
        if recording and is_steady and recording.fits(inputs):
            return self._replay(recording, inputs, kernel_log)
        self.submit()  # a kernel that fails discards what has not been submitted
        self._nodes[node.name] = None
        if not is_steady or any(isinstance(x, TensorSequence) for x in inputs):
            return run(node, inputs, kernel_log)
        return self._record(run, node, shapes, inputs, kernel_log)

    def _record(
        self, run: RunKernel, node: Node, shapes: Hashable, inputs: Sequence[Any], kernel_log: KernelLog
    ) -> list[Held]:
        recording = _NodeRecording(shapes, list(inputs), kernel_log)
        for at, given in enumerate(inputs):
            if given and given.storage.purpose.kind != "weight" and given.storage not in self._steady:
                recording.inputs[at] = self.empty(given.shape, given.dtype, Purpose("input", node.reads[at]))
                recording.copied.add(at)
                self.copy(given, recording.inputs[at])
        self.submit()
        self._recording = recording
        try:
            outputs = run(node, recording.inputs, kernel_log)
        finally:
            self._recording = None
        nbytes = sum(lease.requested for lease in recording.leases if lease.purpose.kind != "weight")
        if recording.is_valid and nbytes <= self._room and not any(isinstance(x, TensorSequence) for x in outputs):
            self._room -= nbytes
            recording.outputs, self._nodes[node.name] = outputs, recording
            self._steady.update(x.storage for x in outputs if isinstance(x, Tensor))
        return outputs

    def _replay(self, recording: _NodeRecording, inputs: Sequence[Any], kernel_log: KernelLog) -> list[Held]:
        for at in recording.copied:
            self.copy(inputs[at], recording.inputs[at])
        for command in recording.commands:
            command(self)
        vars(kernel_log).update(vars(recording.kernel_log))
        return recording.outputs

    def finish_run(self) -> None:
        """Raises LateFailure if a kernel would have refused an input, or the run's results cannot be trusted."""
        checks, self._checks = self._checks, []
        if self._failure:
            raise LateFailure(self._failure)
        try:
            arrays = self.download_all([tensor for _, tensor, _ in checks])
        except KernelError as error:
            raise LateFailure(error.failure) from error
        for (node, _, require), values in zip(checks, arrays, strict=True):
            try:
                require(values)
            except (InvalidNode, Unsupported) as error:
                raise LateFailure(error.failure, node) from error

    def forget(self) -> None:
        """Free the buffers now, since a traceback keeps this stream."""
        self.discard()
        self._nodes, self._checks = {}, []

    def submit_encoder(self, encoder: Any) -> None:
        try:
            super().submit_encoder(encoder)
        except KernelError as error:  # the commands may be those of many nodes
            self._failure = self._failure or error.failure
            raise

    def resident(self, tensor: Tensor) -> Lease:
        storage, recording = tensor.storage, self._recording
        if recording is None:
            return super().resident(tensor)
        # What a kernel uploads, it may go on to overwrite.
        recording.is_valid &= bool(storage.lease) or storage.host is None or storage.purpose.kind == "weight"
        recording.leases.add(lease := super().resident(tensor))
        return lease

    def read(self, tensor: Tensor) -> Array:
        if self._recording and tensor.storage.purpose.kind != "weight":
            self._recording.is_valid = False
        return super().read(tensor)

    def check(self, tensor: Tensor, require: Callable[[Array], None]) -> None:
        if tensor.storage.host is not None:
            return super().check(tensor, require)
        self._checks.append((self._node, tensor, require))
        self._add(partial(NodeReplayStream.check, tensor=tensor, require=require))

    def encode(self, bound: Bound, grid: Sequence[int]) -> None:
        super().encode(bound, grid)
        self._add(partial(Stream.encode, bound=bound, grid=grid))

    def copy(self, source: Tensor, target: Tensor) -> None:
        super().copy(source, target)
        self._add(partial(Stream.copy, source=source, target=target))

    def clear(self, tensor: Tensor) -> None:
        super().clear(tensor)
        self._add(partial(Stream.clear, tensor=tensor))

    def _add(self, command: Callable[[Any], None]) -> None:
        if self._recording:
            self._recording.commands.append(command)
