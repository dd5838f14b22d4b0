"""What a Session does beyond the run loop when its provider is ONNX Runtime's."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from gpuonnx.analysis.diff.cross_check import add_second_opinions
from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.fusion.findings import LEVELS
from gpuonnx.analysis.fusion.whole_model import WholeModelCheck
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.local_check import check_node
from gpuonnx.analysis.numerics.metrics import relative_error
from gpuonnx.analysis.numerics.precision.allowed import allowed
from gpuonnx.analysis.numerics.replay import Compute
from gpuonnx.errors import Cause, Error, InputError, ModelError
from gpuonnx.graph.io.load import ModelSource
from gpuonnx.graph.io.text_formats import is_text_model, read_text_model
from gpuonnx.graph.values import Value
from gpuonnx.providers.ort.client import OrtRuntime
from gpuonnx.providers.ort.provider import OrtProvider
from gpuonnx.providers.wgpu.builtin_kernels import KernelRegistry
from gpuonnx.providers.wgpu.device.adapters import choose_adapter
from gpuonnx.providers.wgpu.provider import WgpuProvider
from gpuonnx.runtime.provider.base import compute_on
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord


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
    if isinstance(model, str | os.PathLike) and is_text_model(path := Path(model)):  # onnxruntime reads only binary
        model = read_text_model(path)
        onnx.load_external_data_for_model(model, str(path.parent))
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
    record: RunRecord,
    judge: Judge,
    reference: Reference,
    tolerance: Tolerance,
    is_altered: bool,
    probe: Callable[[], None],
) -> Mapping[str, Value]:
    """Complete a finished node-by-node run: repeats, the untouched model, and second opinions.

    Returns the untouched model's outputs, if they stand for the run's.
    """
    # A patched node's own result was never at fault.
    own = [done for done in judge.judgements if not done.step.patched]
    inherited = [done for done in own if done.group]  # from the run without replacements, complete as they are
    shipped: Mapping[str, Value] = {}
    with np.errstate(all="ignore"):
        for judgement in (done for done in own if done.mismatches):
            _repeat(
                provider, judgement, record, reference, tolerance, provider.first_users.get(judgement.step.node.name)
            )
        if any(step.cause == Cause.LIMIT for step in record.steps):
            record.notes.append("The untouched model was not run, since a node of it is beyond a limit.")
        elif any(done.cause == Cause.HOST_MEMORY for done in judge.judgements):
            record.notes.append("The untouched model was not run, since this machine is out of memory.")
        else:
            shipped = WholeModelCheck(record, judge, reference, tolerance, provider, is_altered, probe).run()
    if due := [done for done in own if done.verdict in CULPRITS and not any(done is other for other in inherited)]:
        add_second_opinions(due, record, reference, tolerance, lambda: _other_provider(provider))
    incidents, provider.runtime.incidents = provider.runtime.incidents, []
    explained = {done.failure for done in own}
    record.notes += [
        f"onnxruntime failed once, but not again in a new process: {cause}"
        for cause in incidents
        if cause not in explained
    ]
    return shipped


def _repeat(
    provider: OrtProvider,
    judgement: NodeVerdict,
    record: RunRecord,
    reference: Reference,
    tolerance: Tolerance,
    first_user: tuple[str, str] | None,
) -> None:
    """Run a wrong node again, in a new session. `first_user` is the run and the node that had its session before."""
    node, record = judgement.step.node, record.with_values(judgement.evidence)
    inputs = [record.value(name) for name in node.reads]
    try:
        with provider.in_new_sessions():
            again = compute_on(provider, record.is_constant, node, inputs)
    except Error as error:
        judgement.message += f"\nA repeat on the same inputs fails: {error}"
        return
    gap = max(relative_error(value, record.value(name)) for name, value in zip(node.outputs, again, strict=True))
    if not gap:
        return
    check = check_node(node, inputs, again, reference, tolerance, False, allowed(node, inputs, record.probed))
    if first_user and check.comparison and not check.comparison.mismatches:
        label, other = first_user
        judgement.cause = Cause.EARLIER_RUN
        judgement.earlier_feeds = [past.feeds for past in provider.history.runs if past.label == label]
        judgement.message += (
            "\nA new session gets it right, so an earlier run left this fault in the session that was kept. "
            f"That was first used by {other!r} in {label}."
        )
    else:
        judgement.message += f"\nA repeat on the same inputs disagrees with this result, by up to {gap:.2g}."


def _other_provider(provider: OrtProvider) -> tuple[Compute, str]:
    wgpu_adapter = provider.runtime.choice.wgpu_adapter
    adapter = wgpu_adapter or choose_adapter()
    other = WgpuProvider(adapter, KernelRegistry())
    where = f"the same device, {adapter}," if wgpu_adapter else f"{adapter}, which may be another device,"
    return partial(compute_on, other, lambda name: False), where
