"""Formulas that mix the elements of a row with totals over it, as a softmax or a normalization does."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.launcher import launch
from gpuonnx.providers.wgpu.primitives.reduce_scan import fold, identity_of
from gpuonnx.providers.wgpu.primitives.strided import broadcast_strides, convert, elementwise, merged_axes

_LANES = 64
# A shorter row would leave most lanes idle, and a longer one most of the GPU.
_SHARED_LENGTHS = range(24, 16_385)
_NAME = re.compile(r"(?<![.\w])[a-z_]\w*\b(?!\()")


class Stage(NamedTuple):
    """A named float32: a WGSL formula of `x`, of the other operands and of earlier stages."""

    name: str
    formula: str
    total: str = ""  # "add" or "max", for one value a row. The formula then reads one name that varies along it.

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(_NAME.findall(self.formula)))


def along_rows(
    ctx: Context,
    x: Tensor,
    axes: Sequence[int],
    stages: Sequence[Stage],
    results: Mapping[str, DTypeLike],
    params: Mapping[str, Any] | None = None,
    **operands: Tensor,
) -> list[Tensor]:
    """The stages named in `results`, where a row is what lies along `axes`. The operands broadcast to `x`.

    A stage with one value a row keeps those axes, with size 1.
    """
    row_shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    length = math.prod(x.shape[axis] for axis in axes)
    is_contiguous = math.prod(row_shape[min(axes, default=0) :]) == 1
    if not is_contiguous or length not in _SHARED_LENGTHS:
        return _stage_by_stage(ctx, axes, stages, results, params, {"x": x, **operands})

    varying = ["x", *operands]
    for stage in stages:
        if not stage.total and any(name in varying for name in stage.reads):
            varying.append(stage.name)
    outputs = {name: ctx.empty(x.shape if name in varying else row_shape, dtype) for name, dtype in results.items()}
    sizes, *strides = merged_axes(x.shape, [broadcast_strides(other.shape, x.shape) for other in operands.values()])
    layout = {f"{name}_stride": steps for name, steps in zip(operands, strides, strict=True)}
    launch(
        ctx,
        "rowwise.wgsl",
        math.prod(row_shape),
        {"x": x, **operands},
        outputs,
        {"length": length, "size": sizes, "zero": np.uint32(0), **layout, **(params or {})},
        _LANES,
        stages=tuple((stage, stage.total and identity_of(stage.total, x)) for stage in stages),
        varying=tuple(varying),
        operands=tuple(operands),
        results=tuple(results),
        rank=len(sizes),
    )
    return list(outputs.values())


def _stage_by_stage(
    ctx: Context,
    axes: Sequence[int],
    stages: Sequence[Stage],
    results: Mapping[str, DTypeLike],
    params: Mapping[str, Any] | None,
    values: dict[str, Tensor],
) -> list[Tensor]:
    whole = values["x"].shape
    for at, stage in enumerate(stages):
        read = {name: values[name] for name in stage.reads if name in values}
        later = {name for other in stages[at + 1 :] for name in other.reads}
        if stage.total:
            varying = next(name for name in read if read[name].shape == whole)
            term = re.sub(rf"\b{varying}\b", "x", stage.formula)
            values[stage.name] = fold(ctx, read.pop(varying), axes, stage.total, term, **read)
        else:
            dtype = np.float32 if stage.name in later else results.get(stage.name, np.float32)
            values[stage.name] = elementwise(ctx, stage.formula, dtype, params, **read)
        values = {name: value for name, value in values.items() if name in later or name in results}
    return [convert(ctx, values[name], dtype) for name, dtype in results.items()]
