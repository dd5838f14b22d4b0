"""Weights as MatMulNBits and QMoE hold them: packed integers, with a scale and a zero point for each block."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.attributes.shapes import Shaped, require, require_dtype, require_one_of
from gpuonnx.graph.io.read_only import release_pages
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import FLOATS, Array, DType, Value, dtype_name
from gpuonnx.text import shape_text

MATMUL_NBITS = "com.microsoft::MatMulNBits"
_GROUPS, BIAS = 4, 5  # their positions among the inputs

_CHUNK = 1 << 20  # bytes that are dequantized at a time; with fewer, threads wait for the GIL


class Packing(NamedTuple):
    """Each of a matrix's columns is a line of bytes, whose low bits come first."""

    depth: int
    columns: int
    bits: int
    block: int

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block)

    def bytes_for(self, values: int) -> int:
        return -(-values * self.bits // 8)

    @property
    def line_bytes(self) -> int:
        return self.bytes_for(self.blocks * self.block)


def has_plain_layout(node: Node) -> bool:
    """Whether the weights are packed as the specification says, and not in a provider's own way."""
    return _is_plain(node.attributes)


def _is_plain(attributes: Mapping[str, Any]) -> bool:
    return attributes.get("bits", 4) in (2, 4, 8) and not attributes.get("weight_prepacked")


def checked_packing(attributes: Mapping[str, Any], inputs: Sequence[Shaped | None]) -> Packing:
    """That of a MatMulNBits. Older exporters flatten the scales and zero points, so only sizes are checked."""
    if not _is_plain(attributes):
        raise Unsupported("the weights are not of 2, 4 or 8 bits in their plain layout")
    depth, columns, block = (attributes.get(name, 0) for name in ("K", "N", "block_size"))
    require(min(depth, columns) > 0, f"K and N are {depth} and {columns}, but must be positive")
    require(block >= 16 and block.bit_count() == 1, f"block_size is {block}, but must be a power of 2 from 16 on")
    packing = Packing(depth, columns, attributes.get("bits", 4), block)
    a, b, scales, zeros, groups, bias = (*inputs, None, None, None, None, None)[:6]
    assert a is not None and b is not None
    require(a.shape[-1:] == (depth,), f"A has shape {shape_text(a.shape)}, but must end in K, {depth}")
    require(b.dtype == np.uint8, f"B is {dtype_name(b.dtype)}, but must be uint8")
    require(scales is not None and scales.dtype in FLOATS, "scales must be given, and be of a float type")
    require(a.dtype in FLOATS, f"A is {dtype_name(a.dtype)}, but must be of a float type")
    is_packed = zeros is not None and zeros.dtype == np.uint8
    needed = [
        ("B", b, columns * packing.line_bytes),
        ("scales", scales, columns * packing.blocks),
        ("zero_points", zeros, columns * (packing.bytes_for(packing.blocks) if is_packed else packing.blocks)),
    ]
    for name, given, size in [*(needed if b.size else []), ("bias", bias, columns)]:
        if given is not None and given.size != size:
            raise InvalidNode(f"{name} has shape {shape_text(given.shape)}, but must hold {size:,} values")
    require(groups is None or not b.size or groups.size >= depth, f"g_idx must hold at least K values, {depth}")
    return packing


def multiply(node: Node, inputs: Sequence[Value], x: Array, change: Callable[[Array], Array] | None = None) -> Array:
    """`x` times a MatMulNBits's weights, in x's dtype and without the bias. `change` is applied to the weights."""
    given: list[Value] = [*inputs[1:BIAS], None, None]
    packed, scales, zeros, groups = given[:4]
    depth, columns, block = (node.attributes[name] for name in ("K", "N", "block_size"))
    if not packed.size:  # an omitted projection
        return np.zeros((*x.shape[:-1], columns), x.dtype)
    return times_packed(
        x, Packing(depth, columns, node.attributes.get("bits", 4), block), packed, scales, zeros, groups, change
    )


def with_columns(node: Node, inputs: Sequence[Value], columns: Array) -> tuple[Node, list[Value]]:
    """The MatMulNBits that gives only these columns of the result, and its inputs."""
    total, kept = node.attributes["N"], list(inputs)
    for at, value in enumerate(inputs):
        if value is not None and at not in (0, _GROUPS):
            kept[at] = value.reshape(-1)[columns] if at == BIAS else value.reshape(total, -1)[columns]
    release_pages(inputs[1])  # a few scattered columns page in nearly all of it
    return node.with_attributes(N=len(columns)), kept


def times_packed(
    x: Array,
    packing: Packing,
    packed: Array,
    scales: Array,
    zeros: Array | None,
    groups: Array | None = None,
    change: Callable[[Array], Array] | None = None,
) -> Array:
    """A few columns are dequantized at a time, so the matrix never exists in floats. Only uint8 `zeros` are packed.

    The numbers at each place in a byte form a matrix of their own, since interleaving them takes as long as the rest.
    """
    (depth, columns, bits, block), blocks, places = packing, packing.blocks, 8 // packing.bits
    rows = np.zeros((x.size // depth, blocks * block), x.dtype)
    rows[:, :depth] = x.reshape(-1, depth)
    by_place = np.ascontiguousarray(rows.reshape(len(rows), packing.line_bytes, places).transpose(2, 0, 1))
    packed, scales = packed.reshape(columns, -1), scales.reshape(columns, blocks)
    y, step = np.zeros((len(rows), columns), x.dtype), max(_CHUNK // packing.line_bytes, 1)

    def spread(by_block: Array) -> list[Array]:
        wide = by_block.astype(x.dtype, copy=False)
        if groups is None:
            return [wide.repeat(block // places, 1)] * places
        return [wide[:, np.resize(groups, blocks * block)[place::places]] for place in range(places)]

    for part in (slice(start, start + step) for start in range(0, columns, step)):
        factors, offsets = spread(scales[part]), None
        if zeros is not None:
            zero = zeros.reshape(columns, -1)[part]
            offsets = spread(unpacked(zero, bits, x.dtype)[:, :blocks] if zero.dtype == np.uint8 else zero)
        for place in range(places):
            numbers = _numbers_at(place, packed[part], bits)
            weights = numbers - offsets[place] if offsets else (numbers - (1 << bits - 1)).view(np.int8).astype(x.dtype)
            weights *= factors[place]
            weights[:, len(range(place, depth, places)) :] = 0  # padding, whose scale may be infinite
            y[:, part] += by_place[place] @ (change(weights) if change else weights).T
    return y.reshape(*x.shape[:-1], columns)


def unpacked(packed: Array, bits: int, dtype: DType) -> Array:
    """The numbers in the bytes along the last axis."""
    numbers = np.stack([_numbers_at(place, packed, bits) for place in range(8 // bits)], -1, dtype=dtype)
    return numbers.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _numbers_at(place: int, packed: Array, bits: int) -> Array:
    shifted = packed >> place * bits if place else packed
    return np.asarray(shifted & (1 << bits) - 1 if (place + 1) * bits < 8 else shifted)


class TableBlocks(NamedTuple):
    """The table of a GatherBlockQuantized."""

    shape: tuple[int, ...]  # in values, several of which may share a byte
    gather_axis: int
    quantize_axis: int
    bits: int  # of each value in a byte; 8 if the type itself is narrow
    block: int
    zero: int  # where no zero points are given


def checked_table(
    data: Shaped, scales: Shaped, zeros: Shaped | None, gather_axis: int, quantize_axis: int, bits: int, block: int
) -> TableBlocks:
    rank, is_bytes = len(data.shape), data.dtype == np.uint8
    if not is_bytes and data.dtype.name not in ("int4", "uint4"):
        raise Unsupported(f"its table is {data.dtype.name}, and not of integers")
    for name, axis in [("gather_axis", gather_axis), ("quantize_axis", quantize_axis)]:
        require(-rank <= axis < rank, f"{name} is {axis}, but must be in [{-rank}, {rank - 1}] for rank {rank}")
    require(block >= 16 and block.bit_count() == 1, f"block_size is {block}, but must be a power of 2 from 16 on")
    require(bits in (2, 4, 8), f"bits is {bits}, but must be 2, 4 or 8")
    gather_axis, quantize_axis, bits = gather_axis % rank, quantize_axis % rank, bits if is_bytes else 8
    if bits < 8 and not gather_axis < quantize_axis == rank - 1:
        raise Unsupported("its packed table is not quantized along the last axis and gathered along another")
    shape = (*data.shape[:-1], data.shape[-1] * 8 // bits)
    blocks = [-(-size // block) if axis == quantize_axis else size for axis, size in enumerate(shape)]
    require_dtype("zero_points", zeros, data.dtype)
    require_one_of("scales", scales, blocks)
    require_one_of("zero_points", zeros, (*blocks[:-1], -(-blocks[-1] * bits // 8)))
    return TableBlocks(shape, gather_axis, quantize_axis, bits, block, 1 << bits - 1 if is_bytes else 0)
