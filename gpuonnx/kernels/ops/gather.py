"""Operators that read where a tensor of indices says."""

from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import kernel
from gpuonnx.kernels.toolkit.checks import checked_axis, require_indices
from gpuonnx.kernels.toolkit.elements import wgsl_type
from gpuonnx.kernels.toolkit.launch import launch
from gpuonnx.kernels.toolkit.strided import around, as_bits


@kernel("", "Gather")
def gather(ctx: Context, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    _, size, inner = around(x.shape, axis)
    require_indices(ctx, indices, size, axis)
    y = ctx.empty((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    reads = {"x": as_bits(ctx, x), "indices": indices}
    params = {"size": size, "count": indices.size, "inner": inner}
    launch(ctx, "ops/gather.wgsl", y.size, reads, {"y": as_bits(ctx, y)}, params, I=wgsl_type(indices.dtype))
    return y
