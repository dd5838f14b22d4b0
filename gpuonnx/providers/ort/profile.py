"""Measures the whole model on an ONNX Runtime provider, from its optimized model, its profile and its log."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.values import Value, describe
from gpuonnx.providers.ort.client import OrtRuntime
from gpuonnx.providers.ort.device_selection import CPU
from gpuonnx.providers.ort.node_mapping import Executed
from gpuonnx.providers.ort.optimized_run import BY_DESIGN, fill_measurement
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.profiling.data import Measurement
from gpuonnx.runtime.provider.abilities import RunsWholeModels
from gpuonnx.text import shape_text

Event = dict[str, Any]

_NO_KERNEL = re.compile(r"(.*kernel not found.*Op type: (\S+)),? node name: ?(.*)", re.IGNORECASE)
_PREFERRED = re.compile(r"Force fallback to CPU execution for node: (.*?) because")
_WITH_BODIES = ("If", "Loop", "Scan", "SequenceMap")
_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_NOTES = [
    "onnxruntime gives no true GPU time: its profile charges the GPU's work to whichever copy waits for it. "
    "Only nodes on the CPU are timed.",
    "onnxruntime does not report GPU memory. Lifetimes follow from the nodes that it ran, without its kernels' "
    "scratch or its reuse of a tensor in place, and every figure of memory is simulated.",
]


def measure(
    provider: RunsWholeModels,
    runtime: OrtRuntime,
    source: bytes | str,
    graph: Graph,
    plan: Sequence[PlannedNode],
    series: Sequence[Mapping[str, Value]],
) -> list[Measurement]:
    if any(planned.pinned for planned in plan):
        raise InputError("A profile shows onnxruntime's own placement of the whole model, which on_cpu cannot change.")
    folder = str(Path(source).absolute().parent) if isinstance(source, str) else ""
    named = _with_names(source, graph)
    model, events, log = runtime.profile(named, folder, provider.optimization, [series[0], *series])
    reasons = _fallback_reasons(log)
    if provider.placement == "cpu":
        reasons = {node.op_type: "the provider is the CPU" for node in model.graph.node}
    weights = {
        weight.name: math.ceil(math.prod(weight.dims) * _itemsize(ir.DataType(weight.data_type)))
        for weight in model.graph.initializer
    }
    on_host = {planned.node.name for planned in plan if planned.on_host}
    runs = sorted((event for event in events if event["name"] == "model_run"), key=lambda event: event["ts"])
    results = []
    for feeds, run in zip(series, runs[1:], strict=True):
        inputs = {name: describe(value) for name, value in feeds.items()}
        result = Measurement(provider.name, provider.device, inputs, tuple(graph.outputs))
        result.allocator, result.is_optimized, result.is_cpu_only = provider.name, True, provider.placement == "cpu"
        given = weights | {name: getattr(value, "nbytes", 0) for name, value in feeds.items()}
        fill_measurement(result, graph, on_host, _executed(model.graph, events, run), given, reasons)
        result.notes += _NOTES if provider.placement == "gpu" else []
        if provider.name == "ort:dml":
            result.notes.append("DirectML's fusion of whole partitions is off while its placement is recorded.")
        if any(node.op_type in _WITH_BODIES for node in model.graph.node):
            result.notes.append("A node with a body is shown as one, without the copies and tensors within it.")
        results.append(result)
    return results


def _fallback_reasons(log: Sequence[str]) -> dict[str, str]:
    """Why onnxruntime placed nodes on the CPU, by node name and by op type."""
    reasons = {found[1]: BY_DESIGN for found in map(_PREFERRED.search, log) if found and found[1]}
    for found in filter(None, map(_NO_KERNEL.search, log)):
        for key in filter(None, (found[3], found[2])):
            reasons.setdefault(key, f"onnxruntime: {found[1]}")
    return reasons


def _with_names(source: bytes | str, graph: Graph) -> bytes | str:
    """Name the unnamed nodes: once onnxruntime has renamed a node's tensors, only its name identifies it."""
    model = onnx.load_from_string(Path(source).read_bytes() if isinstance(source, str) else source)
    unnamed = [node for node in model.graph.node if not node.name]
    for node in unnamed:
        node.name = next((graph.producers[name].name for name in node.output if name in graph.producers), "")
    return model.SerializeToString() if unnamed else source


def _executed(graph: onnx.GraphProto, events: Sequence[Event], run: Event) -> list[Executed]:
    """Events name their node, but not its tensors. Unnamed nodes are matched by their order."""
    waiting: dict[tuple[str, str], deque[onnx.NodeProto]] = defaultdict(deque)
    for node in graph.node:
        waiting[node.name, node.op_type].append(node)
    during = [e for e in events if e["name"].endswith("_kernel_time") and 0 <= e["ts"] - run["ts"] <= run["dur"]]
    found, busy_until = [], 0
    for event in sorted(during, key=lambda event: (event["ts"], -event["dur"] * _has_body(event))):
        op_type = event["args"]["op_name"]
        named = waiting[event["name"].removesuffix("_kernel_time"), op_type] or waiting["", op_type]
        if event["ts"] < busy_until or not named:  # it lies within a body
            continue
        busy_until = event["ts"] + event["dur"] * _has_body(event)
        found.append(_from_event(named.popleft(), event, run["ts"]))
    return found


def _from_event(node: onnx.NodeProto, event: Event, origin: int) -> Executed:
    facts = event["args"]
    typed = [pair for output in facts.get("output_type_shape", []) for pair in output.items()]
    sizes = [math.ceil(math.prod(shape) * _itemsize(_dtype(name))) for name, shape in typed]
    return Executed(
        name=node.name,
        op_type=node.op_type,
        on_gpu=facts["provider"] != CPU,
        inputs=tuple(node.input),
        outputs=tuple(node.output),
        sizes=tuple(sizes) if len(sizes) > 1 else (int(facts.get("output_size", 0)),),
        result="".join(f"{_NUMPY_NAMES.get(name, name)}{shape_text(shape)}" for name, shape in typed[:1]),
        dtypes=tuple(_NUMPY_NAMES.get(name, name) for read in facts.get("input_type_shape", []) for name in read),
        start=(event["ts"] - origin) * 1e-6,
        seconds=event["dur"] * 1e-6,
    )


def _has_body(event: Event) -> bool:
    return event["args"]["op_name"] in _WITH_BODIES


def _dtype(name: str) -> ir.DataType:
    return ir.DataType.__members__.get(name.upper().removeprefix("ML"), ir.DataType.UNDEFINED)


def _itemsize(dtype: ir.DataType) -> float:
    return 0 if dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED) else dtype.itemsize
