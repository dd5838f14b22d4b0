"""The weights of com.microsoft::MatMulNBits: packed integers, with a scale and a zero point for each block."""

from collections.abc import Callable, Sequence

import numpy as np

from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value

MATMUL_NBITS = "com.microsoft::MatMulNBits"
BIAS = 5  # its position among the inputs

_CHUNK = 1 << 18  # weights that are dequantized at a time


def has_plain_layout(node: Node) -> bool:
    """Whether the weights are packed as the specification says, and not in a provider's own way."""
    return node.attributes.get("bits", 4) in (2, 4, 8) and not node.attributes.get("weight_prepacked")


def multiply(node: Node, inputs: Sequence[Value], x: Array, change: Callable[[Array], Array] | None = None) -> Array:
    """`x` times the dequantized weights, in x's dtype and without the bias. `change` is applied to the weights."""
    given: list[Value] = [*inputs[1:BIAS], None, None]
    packed, scales, zeros, groups = given[:4]
    depth, columns, block = (node.attributes[name] for name in ("K", "N", "block_size"))
    bits, blocks = node.attributes.get("bits", 4), -(-depth // block)
    rows, y = x.reshape(-1, depth), np.zeros((*x.shape[:-1], columns), x.dtype)
    if not packed.size:  # an omitted projection
        return y
    packed, scales = packed.reshape(columns, -1), scales.reshape(columns, blocks).astype(x.dtype)
    if zeros is None:
        zeros = np.full((columns, 1), 1 << (bits - 1), x.dtype)
    elif zeros.dtype == np.uint8:
        zeros = _unpacked(zeros.reshape(columns, -1), bits, x)
    zeros = np.broadcast_to(zeros.reshape(columns, -1)[:, :blocks].astype(x.dtype), scales.shape)
    step = max(_CHUNK // depth, 1)
    for part in (slice(start, start + step) for start in range(0, columns, step)):
        weights = _unpacked(packed[part], bits, x)
        if groups is None:
            by_block = weights.reshape(-1, blocks, block)
            by_block -= zeros[part, :, None]
            by_block *= scales[part, :, None]
        else:
            weights = (weights[:, :depth] - zeros[part][:, groups[:depth]]) * scales[part][:, groups[:depth]]
        weights = weights[:, :depth]
        y.reshape(-1, columns)[:, part] = rows @ (change(weights) if change else weights).T
    return y


def _unpacked(packed: Array, bits: int, like: Array) -> Array:
    """A row of numbers for each row of bytes. The low bits of a byte come first."""
    table = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) & ((1 << bits) - 1)
    return np.asarray(table.astype(like.dtype).take(packed, axis=0).reshape(len(packed), -1))
