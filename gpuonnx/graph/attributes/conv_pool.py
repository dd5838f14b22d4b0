"""Where the sliding windows of convolution and pooling fall, axis by axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpuonnx.errors import InvalidNode

_AUTO_PADS = ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")


@dataclass(frozen=True)
class Windows:
    """Along one axis, tap `t` of window `w` reads position `w * stride - before + t * dilation`."""

    size: int  # positions that the windows slide over
    count: int
    taps: int
    stride: int
    dilation: int
    before: int  # padding
    after: int


def sliding_windows(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    may_exceed: bool = False,
    **geometry: Any,
) -> list[Windows]:
    """The windows along each spatial axis. `geometry` may hold strides, dilations and pads."""
    found, axes = [], _per_axis(sizes, kernel_shape, auto_pad, **geometry)
    for axis, (size, taps, stride, dilation, before, after) in enumerate(axes):
        reach = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = -(-size // stride)
            before, after = _split(max(0, (count - 1) * stride + reach - size), auto_pad)
        else:
            room = size + before + after - reach
            count = (-(-room // stride) if ceil_mode or (may_exceed and room < 0) else room // stride) + 1
            if ceil_mode and (count - 1) * stride >= size + before:
                count -= 1  # a window may not start in the padding at the end
            if count < (0 if may_exceed else 1) and size:
                raise InvalidNode(
                    f"the window spans {reach} on axis {axis + 2}, but must fit the padded input, "
                    f"which has {size + before + after}"
                )
        found.append(Windows(size, max(count, 0), taps, stride, dilation, before, after))
    return found


def pooling_windows(sizes: Sequence[int], kernel_shape: Sequence[int], **geometry: Any) -> list[Windows]:
    """A pool's window may exceed its input: ONNX's shape inference rounds the count towards zero."""
    return sliding_windows(sizes, kernel_shape, may_exceed=True, **geometry)


def transposed_windows(
    counts: Sequence[int],
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> list[Windows]:
    """The windows of ConvTranspose: one for each input position, sliding over the output."""
    extra = _values("output_padding", output_padding, len(counts), default=0)
    if output_shape:
        output_shape = _values("output_shape", output_shape[-len(counts) :], len(counts), default=1)
    found, axes = [], _per_axis(counts, kernel_shape, auto_pad, **geometry)
    for axis, (count, taps, stride, dilation, before, after) in enumerate(axes):
        full = (count - 1) * stride + (taps - 1) * dilation + 1 + extra[axis]
        size = full - before - after
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis] if output_shape else count * stride
            before, after = _split(max(0, full - size), auto_pad)
        if size < 0:
            raise InvalidNode(f"pads take {before + after} from axis {axis + 2}, which has only {full}")
        found.append(Windows(size, count, taps, stride, dilation, before, after))
    return found


def _per_axis(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    auto_pad: str,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> list[tuple[int, ...]]:
    if auto_pad not in (*_AUTO_PADS, ""):
        raise InvalidNode(f"auto_pad is {auto_pad!r}, but must be one of {', '.join(_AUTO_PADS)}")
    rank = len(sizes)
    padding = _values("pads", None if auto_pad == "VALID" else pads, 2 * rank, default=0)
    steps = [
        _values(name, values, rank, default=1)
        for name, values in [("kernel_shape", kernel_shape), ("strides", strides), ("dilations", dilations)]
    ]
    return list(zip(sizes, *steps, padding[:rank], padding[rank:], strict=True))


def _values(name: str, values: Sequence[int] | None, length: int, default: int) -> Sequence[int]:
    """Each attribute's default is also its smallest legal value."""
    if not values:
        return [default] * length
    if len(values) != length or min(values) < default:
        raise InvalidNode(f"{name} is {list(values)}, but must hold {length} values of at least {default}")
    return values


def _split(padding: int, auto_pad: str) -> tuple[int, int]:
    before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
    return before, padding - before
