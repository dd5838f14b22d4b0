"""A small attention model, and a Softmax kernel with a mistake that real kernels have made."""

import math
from pathlib import Path

from gpuonnx.errors import Unsupported
from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import kernel

__all__ = ["MODEL", "flawed_softmax"]

_HERE = Path(__file__).parent
# A wheel carries the model beside this file; a checkout keeps it in assets/.
MODEL = next((path for path in _HERE.glob("attention.onnx")), _HERE.parent.parent / "assets" / "attention.onnx")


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
