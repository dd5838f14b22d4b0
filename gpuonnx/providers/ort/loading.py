"""Loads a model in the worker, and finds out why the provider declines a node."""

import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace

from gpuonnx.errors import ProviderError, Unsupported
from gpuonnx.graph.values import Value
from gpuonnx.providers.ort.process import Worker
from gpuonnx.providers.ort.settings import OrtSettings

_ON_CPU = "fallback to CPU EP has been explicitly disabled"
_NO_KERNEL = re.compile("Could not find an implementation|Provider type for .* is not set")
_REASON = re.compile(r"(?=.*\bnode\b).*(not found|not supported|unsupported|fall.?back to)", re.IGNORECASE)


class NoKernel(Unsupported):
    """The provider has no kernel for this operator and these types, whatever the shapes and weights."""


def load_model(
    worker: Worker,
    key: Hashable,
    model: bytes | str,
    weights: Mapping[str, Value],
    level: str,
    gpu_only: bool,
    settings: OrtSettings,
) -> list[str]:
    """Returns the nodes on the CPU. With `gpu_only`, raises Unsupported if there would be any."""
    arguments = key, model, dict(weights), level, gpu_only, settings.for_worker()
    try:
        return list(worker.call("load", *arguments))
    except ProviderError as error:
        if gpu_only and _NO_KERNEL.search(str(error)):
            raise Unsupported(f"onnxruntime has no kernel for it on any provider: {error}") from None
        if not gpu_only or _ON_CPU not in str(error):
            raise ProviderError(replace(error.failure, while_loading=True)) from None
    with suppress(ProviderError):  # only the verbose log says why
        worker.call("load", *arguments, True)
    lines = [line for line in worker.log() if _REASON.match(line) and _ON_CPU not in line] if worker.alive else []
    reason = re.sub(r",? ?node name:.*", "", lines[0]) if lines else "its log gives no reason"
    kind = NoKernel if "kernel not found" in reason else Unsupported
    raise kind(f"onnxruntime places it on the CPU: {reason[:200]}")
