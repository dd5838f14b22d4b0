"""Reduces axes of any length, as a tree of short loops."""

import math
from collections.abc import Sequence

from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.toolkit.elements import extremes, literal, wgsl_type, working_dtype
from gpuonnx.kernels.toolkit.launch import launch
from gpuonnx.kernels.toolkit.strided import permute

# Short runs also keep the rounding error of a long sum small; compilers undo Kahan summation.
_RUN = 64


def identity_of(operation: str, x: Tensor) -> str:
    least, greatest = extremes(x.dtype)
    return literal({"add": 0, "mul": 1, "max": least, "min": greatest}[operation], x.dtype)


def fold(ctx: Context, x: Tensor, axes: Sequence[int], operation: str, term: str = "x") -> Tensor:
    """Combine `term`, a formula of each element `x`, by "add", "mul", "max" or "min".

    The result keeps the reduced axes, with size 1, and has the working dtype.
    """
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    long_axes = sorted(axis for axis in axes if x.shape[axis] != 1)
    length = math.prod(x.shape[axis] for axis in long_axes)
    inner = math.prod(x.shape[long_axes[-1] + 1 :]) if long_axes else 1
    if long_axes and math.prod(shape[long_axes[0] : long_axes[-1]]) > 1:
        x, inner = permute(ctx, x, [axis for axis in range(x.ndim) if axis not in long_axes] + long_axes), 1

    kind, identity = wgsl_type(x.dtype), identity_of(operation, x)
    while True:
        parts = max(1, -(-length // _RUN))
        partial = ctx.empty((math.prod(shape) * parts,), working_dtype(x.dtype))
        launch(
            ctx,
            "toolkit/fold.wgsl",
            partial.size,
            {"x": x},
            {"partial": partial},
            {"count": length, "parts": parts, "inner": inner},
            combine=f"{operation}_{kind}",
            identity=identity,
            term=term.replace("$T", kind),
        )
        if parts == 1:
            return ctx.view(partial, shape)
        x, length, term = partial, parts, "x"
