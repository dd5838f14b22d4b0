"""Which input positions Resize and Upsample read, and with what weights, axis by axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from gpuonnx.errors import InvalidNode
from gpuonnx.graph.values import Array, DType

Scale = float | Fraction  # a fraction is exact; a float was rounded to float32

_CHOICES = {
    "mode": "nearest linear cubic",
    "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "keep_aspect_ratio_policy": "stretch not_larger not_smaller",
    "coordinate_transformation_mode": "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric "
    "tf_half_pixel_for_nn tf_crop_and_resize",
}


@dataclass(frozen=True)
class ResizedAxis:
    axis: int
    size: int
    count: int  # output positions
    scale: Scale
    roi: tuple[float, float]


@dataclass(frozen=True)
class Method:
    """Resize's attributes, with its defaults."""

    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"  # empty before opset 11: up when shrinking, else down
    coordinate_transformation_mode: str = "half_pixel"
    keep_aspect_ratio_policy: str = "stretch"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    antialias: int = 0

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def extrapolation(self, dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            return np.array(self.extrapolation_value).astype(dtype)

    def width(self, along: ResizedAxis) -> int:
        """The taps of each output position."""
        return (
            1
            if self.mode == "nearest"
            else 2 * math.ceil((2 if self.mode == "cubic" else 1) / self._filter_scale(along))
        )

    def _filter_scale(self, along: ResizedAxis) -> float:
        return min(float(along.scale), 1) if self.antialias and along.count else 1

    def taps(self, along: ResizedAxis) -> tuple[Array, Array, Array]:
        """The sources and weights, each [count, width], and which positions get the extrapolation value."""
        at, last = self._coordinates(along)[:, None], along.size - 1
        outside = ((at < 0) | (at > last))[:, 0] & self.crops
        at = at.clip(-1, along.size)
        if self.mode == "nearest":
            rule = self.nearest_mode or ("ceil" if along.scale < 1 else "floor")
            rounded = {"floor": np.floor(at), "ceil": np.ceil(at), "round_prefer_floor": np.ceil(at - 0.5)}
            return rounded.get(rule, np.floor(at + 0.5)).clip(0, last).astype(np.int64), np.ones(at.shape), outside
        width = self.width(along)
        sources = np.floor(at).astype(np.int64) + np.arange(width) - (width // 2 - 1)
        gaps = np.abs(sources - at) * self._filter_scale(along)
        weights = cubic_weights(gaps, self.cubic_coeff_a) if self.mode == "cubic" else np.maximum(1 - gaps, 0)
        if self.exclude_outside:
            weights[(sources < 0) | (sources > last)] = 0
        totals = weights.sum(axis=1, keepdims=True)
        return sources.clip(0, last), weights / np.where(totals, totals, 1), outside

    def _coordinates(self, along: ResizedAxis) -> Array:
        mode, out, scale = self.coordinate_transformation_mode, np.arange(along.count), float(along.scale)
        if not along.count:
            return np.zeros(0)
        if mode == "asymmetric":
            at = out / scale
        elif mode == "align_corners":
            at = out * (along.size - 1) / max(along.count - 1, 1)
        elif self.crops:
            share = out / (along.count - 1) if along.count > 1 else np.array([0.5])
            at = (along.roi[0] + share * (along.roi[1] - along.roi[0])) * (along.size - 1)
        elif mode == "pytorch_half_pixel" and along.count == 1:
            at = np.zeros(1)
        else:
            at = (out + 0.5) / scale - (0 if mode == "tf_half_pixel_for_nn" else 0.5)
            at += (along.size - along.count / scale) / 2 if mode == "half_pixel_symmetric" else 0
        # Snap to halves, so that the scale's rounding cannot break a tie: 7 / 0.7 must be exactly 10.
        is_exact = mode == "align_corners" or (isinstance(along.scale, Fraction) and not self.crops)
        slack = np.minimum((np.abs(at) + 1) * 2.0 ** (-48 if is_exact else -24), 2.0**-10)
        halves = np.round(at * 2) / 2
        return np.where(np.abs(at - halves) <= slack, halves, at)


def cubic_weights(gaps: Array, a: float) -> Array:
    """Keys' cubic, factored so that it is exactly 0 at whole distances."""
    near, far = (gaps - 1) * ((a + 2) * gaps**2 - gaps - 1), a * (gaps - 1) * (gaps - 2) ** 2
    return np.where(gaps <= 1, near, np.where(gaps < 2, far, 0))


def resampling(
    shape: Sequence[int], opset: int, parameters: Sequence[Array | None], attributes: Mapping[str, Any]
) -> tuple[Method, list[ResizedAxis]]:
    """`parameters` are the inputs after the data. The axes that change come with the most shrunk first."""
    options = dict(attributes)
    given = [[] if values is None else values.ravel().tolist() for values in parameters]
    for name, choices in _CHOICES.items():
        is_unused = name == "nearest_mode" and (options.get("mode", "nearest") != "nearest" or not options.get(name))
        if name in options and options[name] not in choices.split() and not is_unused:
            raise InvalidNode(f"{name} is {options[name]!r}, but must be one of {choices.replace(' ', ', ')}")
    if opset < 11:
        given = [[], *(given or [options.pop("scales")])]
        options |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": ""}
    roi, scales, sizes = [*given, [], [], []][:3]
    axes = _checked_axes(options.pop("axes", None), len(shape))
    method, lengths = Method(**options), [shape[axis] for axis in axes]
    if scales and sizes:
        raise InvalidNode("scales and sizes are both given, but only one may be")
    counts, factors = _from_sizes(lengths, sizes, method) if sizes else _from_scales(lengths, scales)
    if not method.crops or not roi:
        roi = [0.0] * len(axes) + [1.0] * len(axes)
    if len(roi) != 2 * len(axes) or not np.isfinite(roi).all():
        raise InvalidNode(f"roi is {roi}, but must hold {2 * len(axes)} finite values")
    found = map(ResizedAxis, axes, lengths, counts, factors, zip(roi, roi[len(axes) :], strict=False))
    changed = [along for along in found if (along.count, along.scale, along.roi) != (along.size, 1, (0, 1))]
    return method, sorted(changed, key=lambda along: along.scale)


def _checked_axes(axes: Sequence[int] | None, rank: int) -> list[int]:
    checked = [axis % rank for axis in axes or range(rank) if -rank <= axis < rank]
    if axes and len(set(checked)) != len(axes):
        raise InvalidNode(f"axes is {list(axes)}, but must hold different axes in [{-rank}, {rank - 1}]")
    return checked


def _from_scales(lengths: Sequence[int], scales: Sequence[float]) -> tuple[list[int], Sequence[Scale]]:
    if len(scales) != len(lengths) or not all(0 < scale < 2**31 for scale in scales):
        raise InvalidNode(f"scales is {scales}, but must hold {len(lengths)} positive values, or sizes must be given")
    # The product is rounded to the scale's own type, in which 10 * 0.7 is 7 and not 6.9999999.
    counts = [
        int(np.float32(n * scale)) if scale % 1 else n * int(scale) for n, scale in zip(lengths, scales, strict=True)
    ]
    return counts, scales


def _from_sizes(lengths: Sequence[int], sizes: Sequence[int], method: Method) -> tuple[list[int], Sequence[Scale]]:
    if len(sizes) != len(lengths) or any(size < 0 or (size and not n) for n, size in zip(lengths, sizes, strict=True)):
        raise InvalidNode(
            f"sizes is {sizes}, but must hold {len(lengths)} sizes of at least 0, and 0 for an empty axis"
        )
    factors = [Fraction(size, n) if n else Fraction(1) for n, size in zip(lengths, sizes, strict=True)]
    if method.keep_aspect_ratio_policy != "stretch":
        factors = [(min if method.keep_aspect_ratio_policy == "not_larger" else max)(factors)] * len(factors)
    return [int(n * factor + Fraction(1, 2)) for n, factor in zip(lengths, factors, strict=True)], factors
