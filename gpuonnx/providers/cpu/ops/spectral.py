"""Fourier transforms, in float64. A sample that is not finite makes its whole transform NaN.

onnxruntime errs by 5e-4 of a typical bin at length 1,000, and onnx.reference's STFT loops over the frames.
"""

import numpy as np

from gpuonnx.errors import InvalidNode
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array


def _dft(
    node: Node,
    x: Array,
    dft_length: Array | None = None,
    axis: Array | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Array:
    along = range(x.ndim)[-2 if axis is None else np.asarray(axis).item()]
    samples = np.moveaxis(_samples(x), along, -1)
    default = 2 * (samples.shape[-1] - 1) if inverse and onesided else samples.shape[-1]
    length = default if dft_length is None else dft_length.item()
    return np.moveaxis(_transform(samples, length, inverse, onesided), -2, along).astype(x.dtype, order="C")


def _stft(
    node: Node,
    signal: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int,
) -> Array:
    default = signal.shape[1] if window is None else len(window)
    length = default if frame_length is None else frame_length.item()
    signal = np.atleast_3d(signal) if signal.ndim == 2 else signal
    if signal.ndim != 3 or frame_step.item() < 1 or (window is not None and window.size != length):
        raise InvalidNode("signal must have rank 3, frame_step must be positive, and window as long as a frame")
    frames = np.lib.stride_tricks.sliding_window_view(_samples(signal), length, 1)[:, :: frame_step.item()]
    weighted = frames if window is None else frames * window.reshape(length).astype(np.float64)
    return _transform(weighted, length, 0, onesided).astype(signal.dtype)


def _samples(x: Array) -> Array:
    if x.shape[-1] not in (1, 2):
        raise InvalidNode(f"the last axis has size {x.shape[-1]}, but must have 1 (real) or 2 (complex)")
    wide = x.astype(np.float64, order="C")
    return (wide.view(np.complex128) if x.shape[-1] == 2 else wide)[..., 0]


def _transform(samples: Array, length: int, inverse: int, onesided: int) -> Array:
    if onesided and inverse and not np.iscomplexobj(samples):
        raise InvalidNode("a one-sided inverse must be given a complex spectrum")
    if inverse:
        result: Array = np.fft.irfft(samples, length) if onesided else np.fft.ifft(samples, length)
    else:
        result = np.fft.fft(samples, length)[..., : length // 2 + 1 if onesided else length]
    parts = np.stack([result.real, result.imag] if np.iscomplexobj(result) else [result], -1)
    used = samples[..., : length // 2 + 1 if inverse and onesided else length]
    parts[~np.isfinite(used).all(-1)] = np.nan
    return parts


OVERRIDES = {"DFT": _dft, "STFT": _stft}
