"""The matrix product that MatMul and the convolutions share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuonnx.errors import Unsupported
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.dtypes import wgsl_type, working_dtype
from gpuonnx.providers.wgpu.primitives.gemm_tiling import schedule
from gpuonnx.providers.wgpu.primitives.launcher import launch
from gpuonnx.providers.wgpu.primitives.reduce_scan import fold


class Layout(NamedTuple):
    """The result is [samples, batches, rows, width], and each element a sum of `depth` products."""

    batches: int
    rows: int
    width: int
    depth: int
    along_depth: tuple[bool, bool]  # for each factor, whether a sum's terms are neighbours in memory
    samples: int = 1  # they share the left factor, and so count as more columns


def product(
    ctx: Context,
    template: str,
    layout: Layout,
    reads: Mapping[str, Tensor],
    params: Mapping[str, Any],
    **constants: Any,
) -> Tensor:
    """The result, flat and in the working dtype. A tensor named "bias" is added, with a value for each row.

    The template extends gemm.wgsl, and says where the factors lie.
    """
    dtype = working_dtype(next(iter(reads.values())).dtype)
    if dtype.itemsize != 4:
        raise Unsupported(f"no GPU matrix product in {dtype.name}")
    batches, rows, width, depth, along_depth, samples = layout
    columns = samples * width
    tile, parts, run = schedule(ctx, batches, rows, columns, depth)
    result = ctx.empty((parts, batches * rows * columns), dtype)
    row_tiles, column_tiles = tile.counts(rows, columns)
    sizes = {"batches": batches, "rows": rows, "columns": columns, "width": width, "depth": depth}
    sizes |= {"row_tiles": row_tiles, "column_tiles": column_tiles, "run": run}
    for start in range(0, max(depth, 1), parts * run):
        launch(
            ctx,
            template,
            parts * batches * row_tiles * column_tiles,
            reads,
            {"result": result},
            {**sizes, "start": start, **params},
            tile.lanes,
            T=wgsl_type(dtype),
            tile=tile,
            along_depth=along_depth if tile.lanes else (),
            has_bias="bias" in reads,
            **constants,
        )
    return result if parts == 1 else fold(ctx, result, [0], "add")
