"""The register-blocked matrix product that MatMul and Conv share."""

import math
from collections.abc import Mapping
from typing import Any

from gpuonnx.errors import Unsupported
from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.toolkit.elements import wgsl_type, working_dtype
from gpuonnx.kernels.toolkit.launch import LOOP_BUDGET, launch

_TILE_COLUMNS = 4


def product(
    ctx: Context,
    template: str,
    shape: tuple[int, int, int],
    depth: int,
    reads: Mapping[str, Tensor],
    params: Mapping[str, Any],
    **constants: Any,
) -> Tensor:
    """[batches, rows, columns] sums of `depth` products, in the working dtype.

    The template extends product.wgsl, and says where the factors lie.
    """
    dtype = working_dtype(next(iter(reads.values())).dtype)
    if dtype.itemsize != 4:
        raise Unsupported(f"no GPU matrix product in {dtype.name}")
    batches, rows, columns = shape
    result = ctx.empty(shape, dtype)
    tile_rows = 1 if rows < 3 else 4 if rows < 16 else 8
    tiles = -(-rows // tile_rows), -(-columns // _TILE_COLUMNS)
    sizes = {"rows": rows, "columns": columns, "row_tiles": tiles[0], "column_tiles": tiles[1]}
    for start in range(0, max(depth, 1), LOOP_BUDGET):
        launch(
            ctx,
            template,
            batches * math.prod(tiles),
            reads,
            {"result": result},
            {**sizes, "start": start, "end": min(depth, start + LOOP_BUDGET), **params},
            T=wgsl_type(dtype),
            tile_rows=tile_rows,
            **constants,
        )
    return result
