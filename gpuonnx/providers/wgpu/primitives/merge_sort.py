"""A stable merge sort of any length, on 64-bit keys that encode values of any dtype."""

import numpy as np

from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.launcher import launch
from gpuonnx.providers.wgpu.primitives.strided import elementwise


def sort_keys(ctx: Context, x: Tensor, descending: bool = False) -> Tensor:
    """uint64 keys in the order of the values. Both zeros are equal, and NaN is greater than infinity."""
    return elementwise(ctx, f"{'~' if descending else ''}sort_key_$T(x)", np.uint64, x=x)


def sort(ctx: Context, keys: Tensor) -> tuple[Tensor, Tensor]:
    """The keys in ascending order along the last axis, and where on that axis each came from, as int32."""
    length = keys.shape[-1]
    origins = elementwise(ctx, "i % params.length", np.int32, {"length": length}, keys=keys)
    for doublings in range(max(length - 1, 0).bit_length()):
        merged = {"merged_keys": ctx.empty(keys.shape, np.uint64), "merged_origins": ctx.empty(keys.shape, np.int32)}
        params = {"length": length, "width": 1 << doublings}
        launch(ctx, "merge_sort_pass.wgsl", keys.size, {"keys": keys, "origins": origins}, merged, params)
        keys, origins = merged.values()
    return keys, origins


def search(ctx: Context, ordered: Tensor, keys: Tensor, after_equals: bool = False) -> Tensor:
    """numpy's searchsorted: where each key would go among the ascending keys `ordered`."""
    places = ctx.empty(keys.shape, np.int32)
    params = {"length": ordered.size, "after_equals": after_equals}
    launch(ctx, "merge_sort_search.wgsl", keys.size, {"keys": ordered, "sought": keys}, {"places": places}, params)
    return places
