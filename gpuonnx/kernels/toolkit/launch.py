"""Runs a template's `fn run(i: i32)` once for each `i`, on tensors of any dtype."""

from collections.abc import Mapping
from typing import Any

from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.toolkit.elements import element
from gpuonnx.kernels.toolkit.templates import shader_source

# Mesa's software adapters give all loops of one invocation 65,535 iterations between them, and then cut
# each loop short without a word. Longer work must be split across threads or dispatches.
LOOP_BUDGET = 16_384

_WORKGROUP_SIZE = 64


def launch(
    ctx: Context,
    template: str,
    threads: int,
    reads: Mapping[str, Tensor],
    writes: Mapping[str, Tensor],
    params: Mapping[str, Any] | None = None,
    **constants: Any,
) -> None:
    """A tensor named `x` is reached through `load_x(at)` and `store_x(at, value)`, in its WGSL type.

    `params` are read at run time. `constants` go to the template, so each new value costs a compilation.
    """
    tensors = {**reads, **writes}
    bindings = tuple((name, element(tensor.dtype), name in writes) for name, tensor in tensors.items())
    if threads == 0:
        return
    groups = -(-threads // _WORKGROUP_SIZE)
    rows = -(-groups // ctx.limits["max-compute-workgroups-per-dimension"])
    columns = -(-groups // rows)
    source = shader_source(template, bindings=bindings, workgroup_size=_WORKGROUP_SIZE, **constants)
    grid = {"threads": threads, "threads_per_row": columns * _WORKGROUP_SIZE}
    ctx.dispatch(source, list(tensors.values()), (columns, rows), {**grid, **(params or {})})
