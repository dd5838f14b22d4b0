"""The run loop. `run`, `trace` and `diff` differ only in what they do between its steps."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuonnx.errors import (
    Cause,
    DeviceLost,
    Failure,
    InvalidNode,
    LateFailure,
    ModelError,
    NodeError,
    OutOfMemory,
    Unsupported,
)
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.limits import output_excess
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import SHAPE_OPS
from gpuonnx.graph.values import Value, describe
from gpuonnx.runtime.control_flow.unroll import unrolled
from gpuonnx.runtime.interrupts import checkpoint
from gpuonnx.runtime.messages import LOSS_CAUSES, failure_of, node_title
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.provider.base import Handle, Provider
from gpuonnx.runtime.provider.kernel_log import KernelLog
from gpuonnx.runtime.record import NodeRecord, Placement, RunRecord

_ABSENT: Any = object()  # None is a value: the empty optional


# Given a node's step and its place in a plan, returns its results if they are known, as from a stretch.
KnownResults = Callable[["Executor", NodeRecord, Sequence[PlannedNode], int], Sequence[Value] | None]


@dataclass
class _Slot:
    """A live value: on the host, with the provider, or both."""

    host: Value = _ABSENT
    handle: Handle = _ABSENT
    constant: bool = False

    @property
    def either(self) -> Any:
        return self.handle if self.host is _ABSENT else self.host


class Executor:
    """Each iteration runs one node. Between iterations, live tensors can be read and replaced.

    A node that fails gets the CPU's result, if there is one. A node with a missing input is not reached.
    """

    def __init__(
        self,
        graph: Graph,
        plan: Sequence[PlannedNode],
        provider: Provider,
        cpu: Provider,
        feeds: Mapping[str, Value],
        record: RunRecord | None = None,
    ) -> None:
        """With a `record`, every tensor is brought to the host and kept there."""
        self.graph = graph
        # Views, so that each feed is a distinct object even if one array is fed twice.
        self.feeds = {name: x.view() if isinstance(x, np.ndarray) else x for name, x in feeds.items()}
        self._plan = plan
        self._provider = provider
        self._cpu = cpu
        self._record = record
        self._slots: dict[str, _Slot] = {}
        self._device_loss_count = provider.device_loss_count
        self._node: Node | None = None  # the current node
        self.last_uses: Sequence[str] = ()  # the tensors to free after the current node
        self.place: tuple[Sequence[PlannedNode], int] | None = None  # the current node's, unless it is implicit
        self.known_results: KnownResults | None = None
        self.holds_all = False  # whether to record, temporarily, the tensors that `capture` leaves out
        self.sanitize = False
        self.kept: set[str] = set()  # tensors to keep alive beyond their last use
        self._unread: list[tuple[str, _Slot]] | None = None  # within `reading_at_end`
        for name, value in self.feeds.items():
            self.replace(name, value)

    def __iter__(self) -> Iterator[NodeRecord]:
        for planned in unrolled(self._plan, self):
            checkpoint()
            self._node, self.last_uses = planned.node, planned.last_uses
            step = self._run(planned)
            if self._record:
                self._record.steps.append(step)
            yield step
            for name in planned.last_uses:
                if name not in self.kept:
                    self._slots.pop(name, None)

    def has_kernel_for_body(self, node: Node) -> bool:
        return self._provider.has_kernel_for_body(node)

    def outline(self, name: str) -> Value:
        """A placeholder with the tensor's shape and dtype, which avoids a download."""
        held = self._slot(name).either
        return np.broadcast_to(np.zeros((), held.dtype), held.shape) if hasattr(held, "shape") else held

    def has(self, name: str) -> bool:
        return not name or name in self._slots or name in self.graph.weights

    def is_constant(self, name: str) -> bool:
        return self._slot(name).constant

    def value(self, name: str) -> Value:
        slot = self._slot(name)
        if slot.host is _ABSENT:
            slot.host = self._provider.download(slot.handle)
        return slot.host

    def held(self, name: str) -> Handle:
        """The provider's handle, if it has one, and otherwise the value."""
        slot = self._slot(name)
        return slot.host if slot.handle is _ABSENT else slot.handle

    def take(self, name: str) -> Value:
        """A copy of the value, which shares no memory with a weight or another result."""
        slot = self._slot(name)
        try:
            return self._provider.download(slot.handle) if slot.host is _ABSENT else copy.deepcopy(slot.host)
        except OutOfMemory as error:
            node = self.graph.producers[name]
            message = f"The result {name!r} of the {node.op_type} node {node.name!r} cannot be read back: {error}"
            raise NodeError(message, node.name, node.op_type) from error

    def close(self) -> None:
        """Free the tensors of a run that failed: a notebook keeps the last traceback, and with it this run."""
        self._slots.clear()

    def replace(self, name: str, value: Value) -> None:
        self._store(name, _Slot(host=value))

    def _store(self, name: str, slot: _Slot) -> None:
        if not name:
            return
        self._slots[name] = slot
        if record := self._record:
            node = self._node
            if record.capture and node and name in node.outputs and not record.capture.wants(node, name):
                if not self.holds_all:
                    record.uncaptured.add(name)
                    return
                record.unwanted.add(name)
            if self._unread is None:
                record.tensors[name] = self.value(name)
            else:
                self._unread.append((name, slot))

    @contextmanager
    def reading_at_end(self) -> Iterator[None]:
        """Within this, the tensors for the record stay with the provider, and are then downloaded all at once."""
        unread = self._unread = []
        try:
            yield
        finally:
            self._unread = None
        self._download([slot for _, slot in unread])
        if self._record:
            self._record.tensors.update({name: slot.host for name, slot in unread})

    def values(self, names: Sequence[str]) -> dict[str, Value]:
        self._download([self._slot(name) for name in names])
        return {name: self.value(name) for name in names}

    def _download(self, slots: Sequence[_Slot]) -> None:
        slots = [slot for slot in slots if slot.host is _ABSENT]
        try:
            values = self._provider.download_all([slot.handle for slot in slots])
        except Exception as error:  # as from `execute`, it may be anything
            raise LateFailure(failure_of(error)) from error
        for slot, value in zip(slots, values, strict=True):
            slot.host = value

    def _slot(self, name: str) -> _Slot:
        if not name:
            return _Slot(None, None)
        if name not in self._slots:
            self._slots[name] = _Slot(host=self.graph.weights[name], constant=True)
        return self._slots[name]

    def _placement(self, planned: PlannedNode) -> tuple[Placement, str]:
        """Where the node is meant to run, and why if that is not the GPU."""
        if planned.node.exit or planned.invalid:
            return "host", "its body was entered, and the nodes there are judged"
        if planned.on_host:
            return "host", "constant or shape arithmetic, on the host by design"
        if planned.on_cpu:
            return "cpu", "kept on the CPU by on_cpu"
        return self._provider.placement, "the provider is the CPU" if self._provider.placement == "cpu" else ""

    def _run(self, planned: PlannedNode) -> NodeRecord:
        node = planned.node
        step = NodeRecord(node, *self._placement(planned), control_deps=planned.control_deps)
        needed = node.inputs[: len(node.outputs)] if node.exit else () if planned.invalid else node.reads
        if missing := [name for name in needed if not self.has(name)]:
            step.reached, step.reason = False, f"never reached: its input {missing[0]!r} was not computed"
        if node.exit:  # forward the results that exist, even if others failed
            for name, result in zip(node.outputs, needed, strict=True):
                if self.has(result):
                    self._store(name, replace(self._slot(result), constant=False))
        elif missing:
            return step
        elif planned.invalid:
            step.cpu_failure = planned.invalid.failure
        elif not (step.placement == "gpu" and self._is_within_limits(node) and self._run_on_gpu(step)):
            self._run_on_cpu(step, planned.constant)
        if step.failed:
            step.inputs = tuple(describe(self._slot(name).either) for name in node.inputs)
        return step

    def _is_within_limits(self, node: Node) -> bool:
        """A node beyond the size limits is left to the CPU, which rejects it with the reason."""
        names = node.inputs
        return not output_excess(node, lambda at: self._slot(names[at]).either, lambda at: self.value(names[at]))

    def _run_on_gpu(self, step: NodeRecord) -> bool:
        results = self.known_results(self, step, *self.place) if self.known_results and self.place else None
        if results is None:
            return self._run_on_provider(step)
        for name, value in zip(step.node.outputs, results, strict=True):
            self.replace(name, value)
        return True

    def _run_on_provider(self, step: NodeRecord, is_repeat: bool = False) -> bool:
        node, kernel_log = step.node, KernelLog(self.sanitize)
        try:
            handles = self._provider.execute(node, [self._handle(name) for name in node.reads], kernel_log)
            for name, handle in zip(node.outputs, handles, strict=True):
                self._store(name, _Slot(handle=handle))
        except Unsupported as reason:
            step.placement, step.declined, step.reason = "cpu", True, str(reason) or "the kernel declined"
            return False
        except ModelError:
            raise
        except Exception as error:  # a kernel is the user's code, and may raise anything
            step.failure = failure_of(error)
            for name in node.outputs:
                self._slots.pop(name, None)
            if self._provider.recover() != self._device_loss_count:
                return self._run_after_loss(step, is_repeat)
        step.kernel_log = kernel_log
        return not step.failure

    def _run_after_loss(self, step: NodeRecord, is_repeat: bool) -> bool:
        """Anything on the machine can cause a device loss, so retry the node and blame it only for a second one."""
        self._device_loss_count = self._provider.device_loss_count
        where = f"The GPU device was lost at the {node_title(step.node)}"
        slots = [*self._slots.values(), *(slot for _, slot in self._unread or ())]
        if not self._record or any(slot.host is _ABSENT for slot in slots):
            raise DeviceLost(f"{where}. {LOSS_CAUSES} The Session has opened it again; `diff` goes on past a loss.")
        self._slots = {name: replace(slot, handle=_ABSENT) for name, slot in self._slots.items()}
        if is_repeat:
            step.failure = Failure(Cause.DEVICE_LOST, f"the device was lost, and so was a new one. {LOSS_CAUSES}")
            return False
        self._record.notes.append(f"{where}, which was run again on a new one.")
        step.failure = None
        return self._run_on_provider(step, is_repeat=True)

    def _handle(self, name: str) -> Handle:
        slot = self._slot(name)
        if slot.handle is _ABSENT:
            slot.handle = self._provider.upload(name, slot.host, slot.constant)
        return slot.handle

    def _run_on_cpu(self, step: NodeRecord, constant: bool) -> None:
        node = step.node
        read = self.outline if node.operator in SHAPE_OPS else self.value
        try:
            results = self._cpu.execute(node, [read(name) for name in node.reads], KernelLog())
        except (InvalidNode, Unsupported, MemoryError) as error:
            step.cpu_failure = failure_of(error)
        except OutOfMemory as error:
            step.failure = step.failure or error.failure
            step.cpu_failure = Failure(error.cause, "there is no room to read its inputs back")
        else:
            for name, value in zip(node.outputs, results, strict=True):
                self._store(name, _Slot(host=value, constant=constant))
