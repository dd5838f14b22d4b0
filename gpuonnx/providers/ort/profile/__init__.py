"""Measures the whole model on an ONNX Runtime provider, from its optimized model, its profile and its log."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuonnx.errors import InputError, ProviderError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.values import Value, describe
from gpuonnx.providers.ort.client import OrtRuntime
from gpuonnx.providers.ort.profile.compiled_run import CompiledRun
from gpuonnx.providers.ort.profile.events import fallback_reasons, model_runs
from gpuonnx.providers.ort.profile.gpu_work import GpuWork, timed_transfers
from gpuonnx.providers.ort.profile.names import with_unique_names
from gpuonnx.providers.ort.profile.optimized_run import fill_measurement
from gpuonnx.providers.ort.profile.unrolled_run import UnrolledRun
from gpuonnx.providers.ort.settings import OrtSettings
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.profiling.data import Measurement
from gpuonnx.runtime.provider.abilities import RunsWholeModels

_NO_GPU_TIME = (
    "onnxruntime gives no true GPU time: its profile charges the GPU's work to whichever copy waits for it. "
    "Only nodes on the CPU are timed."
)
_NO_CUPTI = "Only nodes on the CPU are timed. GPU time needs NVIDIA's CUPTI library, but {}."
_NOTHING_RECORDED = "Only nodes on the CPU are timed: CUPTI recorded no work. It must match your version of CUDA."
_CUPTI = "GPU times are those of each node's CUDA kernels, from CUPTI. The gaps between kernels count for no node."
_NO_MEMORY = "onnxruntime does not report this provider's GPU memory, so every figure of memory is simulated."
_LIFETIMES = "Lifetimes follow from the nodes that ran, without their kernels' scratch or reuse of a tensor in place."
_BODIES = (
    "onnxruntime does not record the copies into and out of a branch or loop body: they follow from where each tensor "
    "is made and read. Weights that only a branch not taken reads are not counted."
)
_COMPILED = (
    "onnxruntime tells nothing of the time, memory or copies within a compiled partition. It times only the whole "
    "call, on the host, which leaves out any work that the provider does not wait for."
)
_UNBOUND = "This run is without IO binding and graph capture."
_DIRECTML = (
    "This run is without DirectML's graph fusion, which onnxruntime turns off while it saves the optimized model. "
    "By default, your own session fuses GPU nodes into larger graphs, so its memory and speed differ."
)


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
    settings = [*runtime.settings.session_config.values(), *runtime.settings.provider_options.values()]
    named, by_name = with_unique_names(source, graph, settings)
    model, assignment, events, log, recorded = runtime.profile(
        named, folder, provider.optimization, [series[0], *series]
    )
    if recorded == []:  # even a copy would have been recorded
        work, on_time = None, _NOTHING_RECORDED
    elif isinstance(recorded, str):
        work, on_time = None, _NO_CUPTI.format(recorded) if recorded else _NO_GPU_TIME
    else:
        work, on_time = [GpuWork(*fields) for fields in recorded], _CUPTI
    runs, is_cpu_only = model_runs(events, work or [])[1:], provider.placement == "cpu"
    if len(runs) != len(series):
        raise ProviderError("onnxruntime's profile is incomplete: it holds at most a million events.")
    reasons = {"": "the provider is the CPU"} if is_cpu_only else fallback_reasons(log)
    results = []
    for feeds, run in zip(series, runs, strict=True):
        inputs = {name: describe(value) for name, value in feeds.items()}
        result = Measurement(provider.name, provider.device, inputs, tuple(graph.outputs))
        result.allocator, result.is_optimized, result.is_cpu_only = provider.name, True, is_cpu_only
        if model is None:
            compiled = CompiledRun(graph, by_name, assignment, run, reasons)
            compiled.fill(result)
            notes, closed = [_COMPILED], compiled.closed
        else:
            fed = {name: getattr(value, "nbytes", 0) for name, value in feeds.items()}
            unrolled = UnrolledRun(graph, model.graph, run, fed, reasons)
            result.has_gpu_time = work is not None
            fill_measurement(result, unrolled.taken, unrolled.executed, unrolled.given)
            if result.has_gpu_time:
                result.transfers = timed_transfers(result.transfers, run.copies, run.origin)
            result.arena, result.allocator_switches = run.arena, _arena_switches(runtime.settings)
            notes, closed = [on_time, *[_NO_MEMORY] * (not run.arena), _LIFETIMES], unrolled.closed
            notes += [_BODIES] * (unrolled.has_entered and run.uses_gpu)
        if not is_cpu_only:
            result.notes += notes + [_DIRECTML] * (provider.name == "ort:dml")
        result.notes += [_UNBOUND] * bool(runtime.settings.binding)
        result.notes += map(_closed_note, sorted(closed))
        results.append(result)
    return results


def _arena_switches(settings: OrtSettings) -> dict[str, bool]:
    is_off = {
        "round_activations": settings.provider_options.get("arena_extend_strategy") == "kSameAsRequested",
        "round_weights": settings.session_config.get("session.use_device_allocator_for_initializers") == "1",
    }
    return {switch: False for switch, off in is_off.items() if off}


def _closed_note(op_type: str) -> str:
    return f"The body of a node of type {op_type} could not be followed, so that node is shown as one."
