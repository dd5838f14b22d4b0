"""A small attention model, and a Softmax kernel with a mistake that real kernels have made."""

import math
from pathlib import Path

from gpuonnx.errors import Unsupported
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.runtime.provider.kernel import kernel

__all__ = ["MODEL", "flawed_softmax"]

_HERE = Path(__file__).parent


def _shipped(folder: str, name: str) -> Path:
    """A wheel has the file next to this one; a checkout keeps it in a top-level folder."""
    return _HERE / name if (_HERE / name).exists() else _HERE.parent.parent / folder / name


MODEL = _shipped("assets", "attention.onnx")
NOTEBOOK = _shipped("notebooks", "demo.ipynb")


@kernel("", "Softmax", since=13)
def flawed_softmax(ctx: Context, x: Tensor, axis: int) -> Tensor:
    """Sums four elements at a time, and forgets those left over when the row is no multiple of four."""
    if x.dtype != "float32" or axis not in (-1, x.ndim - 1):
        raise Unsupported("the demo's Softmax takes float32 along the last axis")
    y = ctx.empty(x.shape, x.dtype)
    rows = math.prod(x.shape[:-1])
    wgsl = (_HERE / "flawed_softmax.wgsl").read_text(encoding="utf-8")
    ctx.dispatch(wgsl, [x, y], workgroups=((rows + 63) // 64,), params={"rows": rows, "width": x.shape[-1]})
    return y
