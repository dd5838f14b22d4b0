"""The sizes to which allocators round a request."""

from bisect import bisect_left

_KIB, _MIB = 1 << 10, 1 << 20
_SMALLEST_BUCKET = 256
_LARGEST_ELEMENT = 16  # a vec4

# ONNX Runtime's WebGPU provider: how many idle buffers of each size it keeps.
WEBGPU_BUCKETS = {
    **{64: 250, 128: 200, 256: 200, 512: 200, 2 * _KIB: 230, 4 * _KIB: 200},
    **{8 * _KIB << doublings: 50 for doublings in range(8)},
    **{2 * _MIB: 30, 4 * _MIB: 20, 8 * _MIB: 10, 12 * _MIB: 10, 16 * _MIB: 10, 25 * _MIB: 15, 32 * _MIB: 22},
    **{44_236_800: 2, 58_982_400: 6, 64 * _MIB: 6, 128 * _MIB: 6, 160 * _MIB: 6},
}
_WEBGPU_SIZES = sorted(WEBGPU_BUCKETS)


def aligned(size: int, step: int) -> int:
    return -(-size // step) * step


def whole_words(size: int) -> int:
    """A binding is a multiple of four bytes, and must hold one element: an empty one aborts the process."""
    return aligned(size, 4) or _LARGEST_ELEMENT


def bucket_size(size: int) -> int:
    """Four buckets to each doubling, so that rounding wastes less than a fifth of a buffer."""
    step = max(_SMALLEST_BUCKET, 1 << max(0, (size - 1).bit_length() - 3))
    return aligned(size, step) or step


def dml_bucket(size: int) -> int:
    return 1 << max(16, (size - 1).bit_length())


def webgpu_bucket(size: int) -> int:
    at = bisect_left(_WEBGPU_SIZES, size)
    return _WEBGPU_SIZES[at] if at < len(_WEBGPU_SIZES) else aligned(size, 16)
