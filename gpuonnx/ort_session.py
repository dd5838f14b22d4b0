"""What a Session does beyond the run loop when its provider is ONNX Runtime's."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from gpuonnx.activity import Activity
from gpuonnx.analysis.compare import Tolerance
from gpuonnx.analysis.group_findings import LEVELS
from gpuonnx.analysis.judge import CULPRITS, Judge, Judgement
from gpuonnx.analysis.measures import relative_error
from gpuonnx.analysis.operator_classes import SUMS
from gpuonnx.analysis.reference import Reference
from gpuonnx.analysis.replay import Compute
from gpuonnx.analysis.second_opinion import add_second_opinions
from gpuonnx.analysis.untouched import UntouchedCheck
from gpuonnx.errors import Error, InputError, ModelError
from gpuonnx.gpu.adapters import choose_adapter
from gpuonnx.graph.load import ModelSource
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value
from gpuonnx.kernels.registry import Registry
from gpuonnx.providers.ort.provider import OrtProvider
from gpuonnx.providers.ort.runtime import OrtRuntime
from gpuonnx.providers.protocol import Provider
from gpuonnx.providers.wgpu import WgpuProvider
from gpuonnx.runtime.record import Record


def library_paths(libraries: Iterable[str | os.PathLike[str]]) -> list[str]:
    paths = [Path(library) for library in ([libraries] if isinstance(libraries, str | os.PathLike) else libraries)]
    for path in paths:
        if not path.is_file():
            raise InputError(f"The custom-op library {path} does not exist.")
    return [str(path.absolute()) for path in paths]


def open_provider(
    model: ModelSource,
    name: str,
    adapter: object,
    options: Mapping[str, Any],
    optimization: str,
    libraries: Sequence[str],
    timeout: float | None,
) -> OrtProvider:
    if optimization not in LEVELS:
        raise InputError(f"optimization is {optimization!r}, but must be one of {', '.join(map(repr, LEVELS))}.")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise InputError(f"timeout is {timeout!r}, but must be a number of seconds above 0, or None.")
    if not isinstance(options, Mapping):
        raise InputError(f"provider_options must map option names to values, and not be {type(options).__name__}.")
    if isinstance(model, str | os.PathLike):
        untouched: bytes | str = str(Path(model).absolute())
    else:
        try:
            untouched = model.SerializeToString() if isinstance(model, onnx.ModelProto) else bytes(model)
        except (EncodeError, ValueError) as error:
            raise ModelError(
                "onnxruntime cannot take a ModelProto of over 2 GB. Save it with external data, and pass its path."
            ) from error
    return OrtProvider(OrtRuntime(name, adapter, options, libraries, timeout), untouched, optimization)


def review(
    provider: OrtProvider,
    record: Record,
    judge: Judge,
    reference: Reference,
    tolerance: Tolerance,
    altered: Collection[str],
) -> None:
    """Complete a finished node-by-node run: repeats, the untouched model, and second opinions."""
    with np.errstate(all="ignore"):
        for judgement in judge.judgements:
            if judgement.mismatches and not any(name in altered for name in judgement.step.node.outputs):
                _repeat(provider, judgement, record)
        if any(step.is_beyond_limit for step in record.steps):
            record.notes.append("The untouched model was not run, since a node of it is beyond a limit.")
        else:
            UntouchedCheck(record, judge, reference, tolerance, provider, altered).run()
    # A patched node's own result was never at fault.
    own = [done for done in judge.judgements if not any(name in altered for name in done.step.node.outputs)]
    if any(judgement.verdict in CULPRITS for judgement in own):
        add_second_opinions(own, record, reference, tolerance, lambda: _other_provider(provider))
    if _may_be_tf32(provider, own):
        record.notes.append('CUDA rounds float32 products to TF32 unless given provider_options={"use_tf32": 0}.')
    incidents, provider.runtime.incidents = provider.runtime.incidents, []
    record.notes += [f"onnxruntime failed once, but not again in a new process: {cause}" for cause in incidents]


def _may_be_tf32(provider: OrtProvider, judgements: Sequence[Judgement]) -> bool:
    name, options = provider.runtime.choice.providers[0]
    is_on = name == "CUDAExecutionProvider" and options.get("use_tf32", "1") not in ("0", "False")
    return is_on and any(done.mismatches and done.step.node.operator in SUMS for done in judgements)


def _repeat(provider: OrtProvider, judgement: Judgement, record: Record) -> None:
    node = judgement.step.node
    try:
        again = _compute(provider, record, node, [record.value(name) for name in node.reads])
    except Error as error:
        judgement.message += f"\nA repeat on the same inputs fails: {error}"
        return
    if gap := max(relative_error(value, record.value(name)) for name, value in zip(node.outputs, again, strict=True)):
        judgement.message += f"\nA repeat on the same inputs disagrees with this result, by up to {gap:.2g}."


def _other_provider(provider: OrtProvider) -> tuple[Compute, str]:
    twin = provider.runtime.choice.twin
    adapter = twin or choose_adapter()
    other = WgpuProvider(adapter, Registry())
    where = f"the same device, {adapter}," if twin else f"{adapter}, which may be another device,"
    return lambda node, inputs: _compute(other, None, node, inputs), where


def _compute(provider: Provider, record: Record | None, node: Node, inputs: Sequence[Value]) -> list[Value]:
    """With a record, its weights are passed as constants, as they were in the run."""
    handles = [
        provider.adopt(name, value, record is not None and record.is_constant(name)) if name else None
        for name, value in zip(node.reads, inputs, strict=True)
    ]
    results = provider.execute(node, handles, Activity())
    return [provider.fetch(handle) if name else None for name, handle in zip(node.outputs, results, strict=True)]
