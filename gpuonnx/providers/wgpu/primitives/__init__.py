"""What built-in kernels are written with: general shaders, input validation and the kernel API.

Kernels import the types, `kernel`, `require` and `elementwise` by name, and reach the rest as `prim.<name>`.
"""

# ruff: noqa: F401
# mypy: implicit-reexport
from gpuonnx.errors import Unsupported
from gpuonnx.graph.attributes.shapes import require, require_dtype
from gpuonnx.providers.wgpu.context import Context, check_values
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.checks import (
    as_scalar,
    broadcast_shape,
    checked_axes,
    checked_axis,
    decline_integers,
    integers,
    require_broadcasts_to,
    require_floats,
    require_indices,
    require_rank,
    require_shape,
    require_table_fits,
    require_within,
)
from gpuonnx.providers.wgpu.primitives.dtypes import bits_dtype, finite_extremes, literal, wgsl_type, working_dtype
from gpuonnx.providers.wgpu.primitives.fft import frames, transform
from gpuonnx.providers.wgpu.primitives.gemm import Layout, product
from gpuonnx.providers.wgpu.primitives.launcher import LOOP_BUDGET, launch
from gpuonnx.providers.wgpu.primitives.merge_sort import search, sort, sort_keys
from gpuonnx.providers.wgpu.primitives.reduce_scan import fold, running
from gpuonnx.providers.wgpu.primitives.rowwise import Stage, along_rows
from gpuonnx.providers.wgpu.primitives.strided import (
    Strided,
    around,
    as_bits,
    broadcast_strides,
    convert,
    dense_strides,
    elementwise,
    evaluate,
    filled,
    move,
    permute,
    rearrange,
)
from gpuonnx.providers.wgpu.primitives.tap_sweep import sweep
from gpuonnx.runtime.provider.kernel import Kernel, kernel
