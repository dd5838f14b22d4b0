"""Checks on the shape of an operator's secondary inputs."""

from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.checks import broadcast_shape, require
from gpuonnx.text import shape_text


def require_broadcasts_to(name: str, tensor: Tensor, x: Tensor) -> None:
    message = f"{name} has shape {shape_text(tensor.shape)}, but must broadcast to X's, {shape_text(x.shape)}"
    require(broadcast_shape(x.shape, tensor.shape, what=f"X and {name},") == x.shape, message)


def as_scalar(ctx: Context, name: str, tensor: Tensor) -> Tensor:
    """Exporters often give a scalar the shape [1]."""
    require(tensor.size == 1, f"{name} has shape {shape_text(tensor.shape)}, but must be a scalar")
    return ctx.view(tensor, ())
