"""Fourier transforms."""

from numpy.typing import DTypeLike

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, kernel, require


@kernel("", "DFT", since=17)
def dft(
    ctx: Context,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Tensor:
    _require_signal("input", x)
    asked = axis if isinstance(axis, int) else _scalar(ctx, "axis", axis, -2)
    axis = prim.checked_axis(asked, x.ndim)
    require(axis < x.ndim - 1, f"axis is {asked}, but must not be the last, which holds the parts of a number")
    outer, given, inner = prim.around(x.shape[:-1], axis)
    to_real = bool(onesided and inverse)
    require(not to_real or x.shape[-1] == 2, "input is real, but a one-sided inverse must be given a complex one")
    length = _scalar(ctx, "dft_length", dft_length, 2 * (given - 1) if to_real else given)
    require(length > 0, f"the transform's length is {length}, but must be at least 1")
    rows = prim.frames(ctx, x, (outer, inner, length), (given * inner, 1, inner), given, mirrored=to_real)
    bins, parts = length // 2 + 1 if onesided and not inverse else length, 1 if to_real else 2
    spectra = Strided(prim.transform(ctx, rows, bool(inverse)), (inner * length * 2, 2, length * 2, 1))
    y = _scaled(ctx, spectra, (outer, bins, inner, parts), x.dtype, 1 / length if inverse else 1.0)
    return ctx.view(y, (*x.shape[:axis], bins, *x.shape[axis + 1 : -1], parts))


@kernel("", "STFT", since=17)
def stft(
    ctx: Context,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    if signal.ndim == 2:  # exporters leave out the last axis of a real signal, and onnxruntime lets them
        signal = ctx.view(signal, (*signal.shape, 1))
    require(signal.ndim == 3, f"signal has rank {signal.ndim}, but must have rank 3")
    _require_signal("signal", signal)
    batch, samples, _ = signal.shape
    step = _scalar(ctx, "frame_step", frame_step, 0)
    length = _scalar(ctx, "frame_length", frame_length, samples if window is None else window.size)
    require(step > 0, f"frame_step is {step}, but must be at least 1")
    require(0 < length <= samples, f"a frame has {length} samples, but must have 1 to the signal's {samples}")
    if window is not None:
        require(window.shape in [(length,), (length, 1)], f"window must have a frame's {length} samples, on one axis")
        window = ctx.view(window, (length, 1))
    count = (samples - length) // step + 1
    rows = prim.frames(ctx, signal, (batch, count, length), (samples, min(step, samples), 1), length, window)
    spectra = Strided(prim.transform(ctx, rows), prim.dense_strides((batch, count, length, 2)))
    return _scaled(ctx, spectra, (batch, count, length // 2 + 1 if onesided else length, 2), signal.dtype, 1.0)


def _require_signal(name: str, x: Tensor) -> None:
    prim.require_rank(name, x, 2)
    parts = x.shape[-1]
    require(parts in (1, 2), f"{name}'s last axis has size {parts}, but must have 1 (real) or 2 (complex)")


def _scalar(ctx: Context, name: str, tensor: Tensor | None, default: int) -> int:
    values = [default] if tensor is None else prim.integers(ctx, tensor) or []
    require(len(values) == 1, f"{name} is {values}, but must be one number")
    return values[0]


def _scaled(ctx: Context, spectra: Strided, shape: tuple[int, ...], dtype: DTypeLike, scale: float) -> Tensor:
    return prim.evaluate(ctx, "z * params.scale", dtype, shape, {"z": spectra}, {"scale": scale})
