"""A look-up in a table that is quantized in blocks."""

import ml_dtypes
import numpy as np

from gpuonnx.graph.attributes.matmul_nbits import checked_table
from gpuonnx.graph.attributes.shapes import CONTRIB
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Tensor, kernel


@kernel(CONTRIB, "GatherBlockQuantized")
def gather_block_quantized(
    ctx: Context,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    bits: int = 4,
    block_size: int = 128,
) -> Tensor:
    """An index out of range gives zeros."""
    table = checked_table(data, scales, zeros, gather_axis, quantize_axis, bits, block_size)
    prim.require_floats(scales)
    prim.require_dtype("indices", indices, np.int32, np.int64)
    before, (size, *after) = table.shape[: table.gather_axis], table.shape[table.gather_axis :]
    y, info = ctx.empty((*before, *indices.shape, *after), scales.dtype), ml_dtypes.iinfo(data.dtype)
    reads = {"table": prim.as_bits(ctx, data), "scales": scales} | (
        {"zeros": prim.as_bits(ctx, zeros)} if zeros else {}
    )
    params = {"shape": (*before, indices.size, *after), "size": size, "block": table.block, "zero": table.zero}
    params |= {"least": info.min, "mask": 2 ** min(info.bits, table.bits) - 1}
    prim.launch(
        ctx,
        "gather_blocks.wgsl",
        y.size,
        reads | {"indices": indices},
        {"y": y},
        params | {f"{name}_stride": prim.dense_strides(tensor.shape) for name, tensor in reads.items()},
        I=prim.wgsl_type(indices.dtype),
        rank=data.ndim,
        gather_axis=table.gather_axis,
        quantize_axis=table.quantize_axis,
        bits=table.bits,
        has_zeros=bool(zeros),
    )
    return y
