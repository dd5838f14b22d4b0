"""Runs a template's `fn run(i: i32)` once for each `i`, on tensors of any dtype."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpuonnx.errors import Unsupported
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.dtypes import element
from gpuonnx.providers.wgpu.primitives.templates import shader_source

# Mesa's software adapters give all loops of one invocation 65,535 iterations between them, and then cut
# each loop short silently. Longer work must be split across threads or dispatches.
LOOP_BUDGET = 16_384

# A GPU starts workgroups more slowly than it finishes small ones, and few large ones leave it idle.
_SMALL_WORKGROUP, _LARGE_WORKGROUP, _MANY_THREADS = 64, 256, 1 << 17
_BINDING_LIMIT = "max-storage-buffer-binding-size"


def launch(
    ctx: Context,
    template: str,
    threads: int,
    reads: Mapping[str, Tensor],
    writes: Mapping[str, Tensor],
    params: Mapping[str, Any] | None = None,
    lanes: int = 0,
    **constants: Any,
) -> None:
    """A tensor named `x` is reached through `load_x(at)` and `store_x(at, value)`, in its WGSL type.

    `params` are read at run time. `constants` go to the template, so each new value costs a compilation.
    With `lanes`, a workgroup of that size shares each `i`, through `fn run(i: i32, lane: i32)`.
    """
    tensors = {**reads, **writes}
    pieces = {name: _pieces(ctx, tensor) for name, tensor in tensors.items()}
    bound = [piece for parts in pieces.values() for piece in parts]
    if len(bound) > max(len(tensors), most := ctx.limits["max-storage-buffers-per-shader-stage"]):
        raise Unsupported(
            f"under the device's limit max-storage-buffer-binding-size, {ctx.limits[_BINDING_LIMIT]:,} bytes, "
            f"the tensors need {len(bound)} bindings, and a shader may have {most}"
        )
    bindings = tuple(
        (name, element(tensors[name].dtype), name in writes, len(parts), parts[0].size if len(parts) > 1 else 0)
        for name, parts in pieces.items()
    )
    if threads == 0:
        return
    size = _LARGE_WORKGROUP if threads >= _MANY_THREADS else _SMALL_WORKGROUP
    size = lanes or min(size, ctx.limits["max-compute-invocations-per-workgroup"])
    per_group = 1 if lanes else size
    groups = -(-threads // per_group)
    rows = -(-groups // ctx.limits["max-compute-workgroups-per-dimension"])
    columns = -(-groups // rows)
    source = shader_source(template, bindings=bindings, workgroup_size=size, lanes=lanes, **constants)
    grid = {"threads": threads, "threads_per_row": columns * per_group}
    ctx.dispatch(source, bound, (columns, rows), {**grid, **(params or {})})


def _pieces(ctx: Context, tensor: Tensor) -> list[Tensor]:
    """A tensor beyond the binding limit is bound as several ranges of its buffer."""
    limit, itemsize = ctx.limits[_BINDING_LIMIT], tensor.dtype.itemsize
    if tensor.nbytes <= limit:
        return [tensor]
    length = (1 << limit.bit_length() - 1) // itemsize
    return [
        replace(tensor, shape=(min(length, tensor.size - start),), offset=start * itemsize)
        for start in range(0, tensor.size, length)
    ]
