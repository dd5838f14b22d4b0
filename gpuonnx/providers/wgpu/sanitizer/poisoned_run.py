"""One of the sanitizer's extra runs of a node, in which new memory is poisoned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from gpuonnx.errors import KernelError, Unsupported
from gpuonnx.providers.wgpu.device.params import Params
from gpuonnx.providers.wgpu.device.shaders import Pipeline
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.sanitizer.shader_variants import (
    mirrored,
    staggered,
    with_cleared_workgroups,
    with_own_lengths,
)
from gpuonnx.providers.wgpu.workspace import Workspace
from gpuonnx.runtime.profiling.buckets import whole_words
from gpuonnx.runtime.provider.kernel_log import KernelLog

Variant: TypeAlias = Literal["plain", "guarded", "mirrored"]

_WORD = np.dtype(np.uint32)
_MIN_GUARD, _MAX_GUARD = 16 << 10, 1 << 20


@dataclass(frozen=True)
class Overrun:
    at: int  # which pass
    binding: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    first: int  # the first and last of the stray words, in bytes from the tensor's start
    last: int


class PoisonedRun(Workspace):
    def __init__(self, normal: Workspace, poison: int, variant: Variant = "plain") -> None:
        super().__init__(normal.stream, normal.node, normal.inputs, KernelLog())
        self.poison = poison
        self.custom_tensors: list[Tensor] = []
        self.overruns: dict[tuple[str, str], Overrun] = {}  # the first for each shader and binding
        self.blind_spots: dict[str, str] = {}  # by shader
        self._variant = variant

    def _initialize(self, tensor: Tensor, is_custom: bool) -> None:
        self.stream.fill(tensor, self.poison)
        if is_custom:
            self.custom_tensors.append(tensor)

    def _launch(
        self, wgsl: str, pipeline: Pipeline, tensors: Sequence[Tensor], grid: Sequence[int], params: Params
    ) -> None:
        try:
            if self._variant != "guarded":
                source = with_cleared_workgroups(wgsl)
                if source and self._variant == "mirrored":
                    source = mirrored(source)
                if source and not self.stream.device.adapter.software:
                    source = staggered(source)
                if not source:
                    raise Unsupported("the parameters of its `main` are not all plain built-in ids")
                pipeline = self.stream.device.pipeline(source, params.declaration)
            elif 0 not in grid:
                self._run_guarded(wgsl, pipeline, tensors, grid, params)
        except (KernelError, Unsupported) as error:  # the shader itself has run, so the fault is the variant's
            self._add_blind_spot(wgsl, str(error).splitlines()[0])
        super()._launch(wgsl, pipeline, tensors, grid, params)

    def _add_blind_spot(self, wgsl: str, reason: str) -> None:
        sought = "writes past a tensor's end" if self._variant == "guarded" else "races"
        sentence = f"Pass {len(self.logger) + 1} was not checked for {sought}: {reason}."
        self.blind_spots.setdefault(wgsl, sentence)

    def _run_guarded(
        self, wgsl: str, pipeline: Pipeline, tensors: Sequence[Tensor], grid: Sequence[int], params: Params
    ) -> None:
        """Run the pass on copies that end in a guard zone: at a tensor's own size, WebGPU hides a stray write."""
        if (variant := with_own_lengths(wgsl, pipeline.bindings)) is None:
            raise Unsupported("it gives arrayLength a pointer that cannot be traced to its binding")
        source, shadows = variant
        written = {at: tensors[at] for at, binding in enumerate(pipeline.bindings) if binding.writable}
        # A tensor that is bound twice has one copy.
        copies = {(tensor.storage, tensor.offset): self._with_guard(tensor) for tensor in written.values()}
        guarded = {at: copies[tensor.storage, tensor.offset] for at, tensor in written.items()}
        bound = [guarded[at][0] if at in guarded else tensor for at, tensor in enumerate(tensors)]
        rewritten = self.stream.device.pipeline(source, params.declaration)
        self.stream.dispatch(rewritten, params, bound + [tensors[at] for at in shadows], grid)
        for at, (_, guard) in guarded.items():
            name, tensor = pipeline.bindings[at].name, tensors[at]
            if not guard.size:
                self._add_blind_spot(wgsl, f"`{name}` leaves no room for a guard zone within the device's limits")
            elif (stray := guard.offset + 4 * np.flatnonzero(self.stream.download(guard) != self.poison)).size:
                overrun = Overrun(len(self.logger), name, tensor.shape, tensor.dtype, int(stray[0]), int(stray[-1]))
                self.overruns.setdefault((wgsl, name), overrun)

    def _with_guard(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """A longer copy, and its guard zone. That starts after the padding, which a shader may write."""
        own, limits = whole_words(tensor.nbytes), self.stream.device.limits
        room = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31 - 4) - own
        words = max(0, min(max(own, _MIN_GUARD), _MAX_GUARD, room)) // 4
        copy = self.stream.empty((own // 4 + words,), _WORD, self.purpose())
        guard = replace(copy, shape=(words,), offset=own)
        if words:
            self.stream.fill(guard, self.poison)
        self.stream.copy(tensor, copy)
        return copy, guard
