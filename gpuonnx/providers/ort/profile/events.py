"""Reads ONNX Runtime's profile into a tree of the nodes that ran, and its log into the reasons for fallbacks."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import onnx_ir as ir

from gpuonnx.providers.ort.device_selection import CPU
from gpuonnx.providers.ort.profile.gpu_work import GpuWork, Launches
from gpuonnx.runtime.profiling.data import ArenaPeak
from gpuonnx.text import shape_text

BY_DESIGN = "constant or shape arithmetic, on the host by design"
ENTERED = "its body was entered, and the nodes there have rows of their own"
_NO_KERNEL = re.compile(r"(.*kernel not found.*Op type: (\S+)),? node name: ?(.*)", re.IGNORECASE)
_PREFERRED = re.compile(r"Force fallback to CPU execution for node: (.*?) because")
_REFUSED = re.compile(r"Operator type: \S+ Node name: (.+) Node index: \d+\s+REASON : (.+?)(?:\.?\w+ node `.*)?$", re.M)
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class SeenTensor(NamedTuple):
    dtype: str
    shape: Sequence[int]
    nbytes: int


@dataclass(frozen=True)
class KernelEvent:
    """One execution of a node of the optimized model. It does not name its tensors."""

    name: str
    op_type: str
    provider: str
    inputs: Sequence[SeenTensor]
    outputs: Sequence[SeenTensor]
    output_bytes: int
    start: float  # in seconds, since the profile began
    seconds: float
    bodies: Sequence["GraphEvent"]  # each execution of one of its subgraphs
    arena: ArenaPeak  # of its provider, once it has run; zeros if that has none
    work: Sequence[GpuWork]  # what it launched, without its bodies

    @property
    def on_gpu(self) -> bool:
        return self.provider != CPU

    @property
    def all_work(self) -> list[GpuWork]:
        return sorted([*self.work, *(each for body in self.bodies for node in body.nodes for each in node.all_work)])

    @property
    def result(self) -> str:
        return "".join(f"{tensor.dtype}{shape_text(tensor.shape)}" for tensor in self.outputs[:1])

    @property
    def own_seconds(self) -> float:
        """Without its bodies. Unknown if they use the GPU, since it then waits for their work."""
        if any(body.uses_gpu for body in self.bodies):
            return math.nan
        return max(0.0, self.seconds - sum(body.seconds for body in self.bodies))


@dataclass(frozen=True)
class GraphEvent:
    """One execution of the main graph or of a subgraph."""

    start: float
    seconds: float
    nodes: Sequence[KernelEvent]
    copies: Sequence[GpuWork] = ()  # of a whole run: all between host and GPU

    @property
    def origin(self) -> float:
        """Where the timeline starts. Feeds are uploaded before the graph runs."""
        return min([self.start, *(copy.launched for copy in self.copies)])

    @property
    def uses_gpu(self) -> bool:
        return any(node.on_gpu or any(body.uses_gpu for body in node.bodies) for node in self.nodes)

    @property
    def arena(self) -> ArenaPeak | None:
        """The GPU's, if onnxruntime counts it."""
        peaks = [node.arena for node in self.nodes if node.on_gpu and node.arena.reserved]
        peaks += filter(None, (body.arena for node in self.nodes for body in node.bodies))
        return max(peaks, key=lambda peak: (peak.reserved, peak.in_use), default=None)


def model_runs(events: Sequence[Mapping[str, Any]], gpu_work: Sequence[GpuWork]) -> list[GraphEvent]:
    """An event is written when it ends, so it follows all those that lie within it."""
    finished: list[Any] = []
    kernels = Launches(work for work in gpu_work if not work.is_transfer)
    copies = Launches(work for work in gpu_work if work.is_transfer)

    def within(start: float, kind: type) -> list[Any]:
        first = len(finished)
        while first and isinstance(finished[first - 1], kind) and finished[first - 1].start >= start:
            first -= 1
        found, finished[first:] = finished[first:], []
        return found

    runs = []
    for event in events:
        name, start, seconds = event["name"], event["ts"] * 1e-6, event["dur"] * 1e-6
        if name == "model_run":
            runs += [replace(run, copies=copies.take(start, seconds)) for run in within(start, GraphEvent)[-1:]]
        elif name == "SequentialExecutor::Execute":
            finished.append(GraphEvent(start, seconds, within(start, KernelEvent)))
        elif name.endswith("_kernel_time"):
            facts, name = event["args"], name.removesuffix("_kernel_time")
            inputs, outputs = (_tensors(facts.get(f"{side}_type_shape", [])) for side in ("input", "output"))
            size, bodies = int(facts.get("output_size", 0)), within(start, GraphEvent)
            arena = ArenaPeak(int(facts.get("mem_in_use_peak", 0)), int(facts.get("mem_arena_held", 0)))
            node, work = (name, facts["op_name"], facts["provider"]), kernels.take(start, seconds)
            finished.append(KernelEvent(*node, inputs, outputs, size, start, seconds, bodies, arena, work))
    return runs


def fallback_reasons(log: Sequence[str]) -> dict[str, str]:
    """Why onnxruntime placed nodes on the CPU, by node name and by op type."""
    reasons = {found[1]: BY_DESIGN for found in map(_PREFERRED.search, log) if found and found[1]}
    for found in filter(None, map(_NO_KERNEL.search, log)):
        for key in filter(None, (found[3], found[2])):
            reasons.setdefault(key, f"onnxruntime: {found[1]}")
    return {name: f"the provider says: {why.strip()}" for name, why in _REFUSED.findall("\n".join(log))} | reasons


def reason_for(name: str, op_type: str, reasons: Mapping[str, str]) -> str:
    """The reason under the node's name, its op type or "", which stands for all nodes."""
    return reasons.get(name) or reasons.get(op_type) or reasons.get("", "its log gives no reason")


def with_facts(reason: str, dtypes: Sequence[str], opsets: Sequence[int]) -> str:
    """A fallback's reason, with what a missing kernel may depend on."""
    facts = [*dict.fromkeys(dtypes), *(f"opset {opset}" for opset in opsets)]
    return f"{reason} ({', '.join(facts)})" if facts else reason


def tensor_bytes(dtype: ir.DataType, shape: Sequence[int]) -> int:
    is_sized = dtype not in (ir.DataType.STRING, ir.DataType.UNDEFINED)
    return math.ceil(math.prod(shape) * dtype.itemsize) if is_sized else 0


def _tensors(listed: Sequence[Mapping[str, Sequence[int]]]) -> list[SeenTensor]:
    found = []
    for name, shape in (pair for entry in listed for pair in entry.items()):
        dtype = ir.DataType.__members__.get(name.upper().removeprefix("ML"), ir.DataType.UNDEFINED)
        found.append(SeenTensor(_NUMPY_NAMES.get(name, name), shape, tensor_bytes(dtype, shape)))
    return found
