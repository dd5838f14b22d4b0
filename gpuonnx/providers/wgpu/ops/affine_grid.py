"""AffineGrid, whose function body fails on a batch of one and divides by zero on an axis of one."""

import numpy as np

from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.checks import integers, require, require_shape
from gpuonnx.providers.wgpu.primitives.strided import Strided, dense_strides, evaluate
from gpuonnx.runtime.provider.kernel import kernel


@kernel("", "AffineGrid", since=20)
def affine_grid(ctx: Context, theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    sizes = integers(ctx, size) or []
    require(len(sizes) in (4, 5) and min(sizes) >= 0, f"size is {sizes}, but must be [N, C, H, W] or [N, C, D, H, W]")
    batch, _, *spatial = sizes
    rank = len(spatial)
    require_shape("theta", theta, (batch, rank, rank + 1))
    grid = ctx.empty((batch, *spatial, rank), theta.dtype)
    along_theta = (rank * (rank + 1), *[0] * rank, rank + 1)
    sources = {f"theta{column}": Strided(theta, along_theta, column) for column in range(rank + 1)}
    for column, length in enumerate(reversed(spatial)):
        edge = 1 if align_corners else 1 - 1 / max(length, 1)
        strides = [int(axis == rank - column) for axis in range(grid.ndim)]
        sources[f"position{column}"] = Strided(ctx.tensor(np.linspace(-edge, edge, length), np.float32), strides)
    formula = "".join(f"theta{column} * position{column} + " for column in range(rank)) + f"theta{rank}"
    evaluate(ctx, formula, grid.shape, sources, Strided(grid, dense_strides(grid.shape)))
    return grid
