"""Products with packed weights, which each shader unpacks as it reads them. No dequantized copy is made."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuonnx.graph.attributes.matmul_nbits import Packing, checked_packing
from gpuonnx.graph.attributes.shapes import CONTRIB
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Tensor, elementwise, gemm_tiling, kernel

_LANES = 64
_MAX_PARTS = 32
_FEW_ROWS = 16  # from here on, hardware gains more from tiles that a workgroup shares


@dataclass(frozen=True)
class PackedMatrices:
    """One matrix, or several along the first axis of each tensor."""

    packing: Packing
    weights: Tensor
    scales: Tensor
    zeros: Tensor | None = None  # uint8 ones are packed
    zero_lines: int = 1  # the columns whose zero points are packed together
    groups: Tensor | None = None  # the block of each term, if they are not in order


def times_packed(ctx: Context, x: Tensor, b: PackedMatrices, choices: Tensor | None = None) -> Tensor:
    """[rows, columns] in float32. `choices` names the matrix of each row, and several rows may share one of x."""
    packing, given_rows = b.packing, math.prod(x.shape[:-1])
    rows = choices.size if choices else given_rows
    optional = {"zeros": b.zeros, "matrices": choices, "groups": b.groups}
    reads = {"x": x, "weights": b.weights, "scales": b.scales} | {name: t for name, t in optional.items() if t}
    params = {"blocks": packing.blocks, "sharing": rows // given_rows if given_rows else 1}
    params |= {"zero_lines": b.zero_lines, "zero_bytes": packing.bytes_for(b.zero_lines * packing.blocks)}
    zeros = "" if not b.zeros else "packed" if b.zeros.dtype == np.uint8 else "floats"
    constants: dict[str, Any] = {"bits": packing.bits, "zeros": zeros, "chooses": bool(choices)}
    step = math.gcd(packing.block, packing.depth, 32)
    is_regular = step >= 16 and not b.groups and packing.depth <= step * prim.LOOP_BUDGET
    if is_regular and (choices or rows < _FEW_ROWS or not gemm_tiling.is_parallel(ctx)):
        return _by_words(ctx, packing, rows, step, reads, params, constants)
    batches, height = (rows, 1) if choices else (1, rows)
    layout = prim.Layout(batches, height, packing.columns, packing.depth, along_depth=(True, True))
    params |= {"block": packing.block, "line_bytes": packing.line_bytes}
    y = prim.product(ctx, "packed_matmul.wgsl", layout, reads, params, has_groups=bool(b.groups), **constants)
    return ctx.view(y, (rows, packing.columns))


def _by_words(
    ctx: Context,
    packing: Packing,
    rows: int,
    step: int,
    reads: dict[str, Tensor],
    params: dict[str, int],
    constants: dict[str, Any],
) -> Tensor:
    """For decoding, where the time goes into reading the weights."""
    steps, columns, weights = packing.depth // step, packing.columns, reads["weights"]
    parts = min(1 << (steps.bit_length() - 1), _MAX_PARTS) if gemm_tiling.is_parallel(ctx) else 1
    height = 1 if rows == 1 or constants["chooses"] else 4
    column_tiles, sums = -(-columns // (_LANES // parts)), ctx.empty((rows, columns, parts), np.float32)
    words = ctx.view(weights, [weights.size // 4], np.uint32)
    # Widening is worth a pass of its own only where the product takes longer than a dispatch.
    x = prim.convert(ctx, reads["x"], np.float32) if rows > 1 else reads["x"]
    sizes = {"rows": rows, "columns": columns, "column_tiles": column_tiles, "steps": steps}
    sizes |= {"block_steps": packing.block // step, "line_words": packing.line_bytes // 4}
    prim.launch(
        ctx,
        "packed_rows.wgsl",
        -(-rows // height) * column_tiles,
        reads | {"x": x, "weights": words},
        {"sums": sums},
        params | sizes,
        _LANES,
        rows=height,
        parts=parts,
        step=step,
        **constants,
    )
    return ctx.view(sums if parts == 1 else prim.fold(ctx, sums, [2], "add"), (rows, columns))


@kernel(CONTRIB, "MatMulNBits")
def matmul_nbits(
    ctx: Context,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    """Always in float32: accuracy_level only permits less."""
    packing = checked_packing(attributes, [a, b, scales, zeros, groups, bias])
    prim.require_floats(a, scales, bias, None if zeros and zeros.dtype == np.uint8 else zeros)
    shape = (*a.shape[:-1], packing.columns)
    if b.size and groups:
        prim.require_dtype("g_idx", groups, np.int32)
        prim.require_within(ctx, "g_idx", groups, 0, packing.blocks - 1)
    if b.size:
        y = ctx.view(times_packed(ctx, a, PackedMatrices(packing, b, scales, zeros, groups=groups)), shape)
    else:  # an omitted projection
        y = ctx.zeros(shape, np.float32)
    if bias:
        return elementwise(ctx, "y + bias", a.dtype, y=y, bias=ctx.view(bias, [packing.columns]))
    return prim.convert(ctx, y, a.dtype)
