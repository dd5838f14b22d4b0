"""The fast Fourier transform, of any length. Complex rows are float32 tensors [rows, length, 2]."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gpuonnx.graph.values import Array
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.launcher import launch

# A pass costs as much as its radix, so lengths with a larger prime factor become a convolution.
_RADICES = (4, *range(2, 128))


def frames(
    ctx: Context,
    x: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    available: int,
    weights: Tensor | None = None,
    mirrored: bool = False,
) -> Tensor:
    """Complex rows from the samples of `x`, whose last axis holds one part or two.

    `shape` is [outer, inner, length], and `strides` counts samples. A row is cut, or padded with zeros, after
    `available` samples. `weights`, [length, parts], multiply it. `mirrored` completes a one-sided spectrum.
    """
    outer, inner, length = shape
    rows = ctx.empty((outer * inner, length, 2), np.float32)
    params = {"inner": inner, "length": length, "stride": strides, "available": available, "mirrored": mirrored}
    reads = {"x": x} if weights is None else {"x": x, "weights": weights}
    parts = tuple((name, tensor.shape[-1]) for name, tensor in reads.items())
    launch(ctx, "fft_frames.wgsl", math.prod(shape), reads, {"rows": rows}, params, parts=parts)
    return rows


def transform(ctx: Context, rows: Tensor, inverse: bool = False) -> Tensor:
    """The inverse is not divided by the length."""
    length, sign = rows.shape[1], 1 if inverse else -1
    radices = _factors(length)
    if math.prod(radices) != length:
        return _as_convolution(ctx, rows, sign)
    twiddles, done = ctx.tensor(_twiddles(length, sign)), 1
    for radix in radices:
        result = ctx.empty(rows.shape, np.float32)
        reads, params = {"x": rows, "twiddles": twiddles}, {"length": length, "radix": radix, "done": done}
        launch(ctx, "fft_pass.wgsl", rows.size // 2, reads, {"result": result}, params)
        rows, done = result, done * radix
    return rows


def _factors(length: int) -> list[int]:
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found


def _as_convolution(ctx: Context, rows: Tensor, sign: int) -> Tensor:
    """Bluestein's algorithm: kn = (k² + n² - (k - n)²) / 2, so the sum is a convolution with a chirp."""
    count, length, _ = rows.shape
    padded = 1 << (2 * length - 2).bit_length()
    chirp = np.exp(sign * 1j * np.pi * (np.arange(length) ** 2 % (2 * length)) / length)
    response = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()

    def weighted(z: Tensor, weights: Array, size: int) -> Tensor:
        return frames(ctx, z, (count, 1, size), (z.shape[1], 0, 1), len(weights), ctx.tensor(_pairs(weights)))

    spectrum = weighted(transform(ctx, weighted(rows, chirp, padded)), np.fft.fft(response) / padded, padded)
    return weighted(transform(ctx, spectrum, inverse=True), chirp, length)


@lru_cache(maxsize=8)
def _twiddles(length: int, sign: int) -> Array:
    """The roots of unity come from the host, because a GPU's sine is far less accurate than float32."""
    # Rounding makes the zeros among them exact.
    return _pairs(np.exp(sign * 2j * np.pi * np.arange(length) / length).round(14))


def _pairs(values: Array) -> Array:
    return np.stack([values.real, values.imag], -1).astype(np.float32)
