"""The public names, which the package hands out as its own."""

from gpuonnx import testing
from gpuonnx.analysis.parting import Parting
from gpuonnx.causes import Cause
from gpuonnx.checkup.examine import doctor
from gpuonnx.comparing import compare
from gpuonnx.errors import (
    AdapterError,
    DeviceLost,
    Error,
    FileError,
    InputError,
    InvalidNode,
    KernelError,
    ModelError,
    NodeError,
    ProviderError,
    SpillError,
    Unsupported,
)
from gpuonnx.gpu.adapters import Adapter, adapters
from gpuonnx.gpu.tensor import Tensor
from gpuonnx.kernels.context import Context
from gpuonnx.kernels.kernel import Kernel, kernel
from gpuonnx.kernels.short_forms import cpu_kernel, elementwise_kernel
from gpuonnx.operator_table import operators
from gpuonnx.remedies.reproducer import Reproducer
from gpuonnx.remedies.workaround import Workaround
from gpuonnx.results.comparison import Comparison
from gpuonnx.results.diff import Diff
from gpuonnx.results.finding import Finding
from gpuonnx.results.float16 import Float16Report
from gpuonnx.results.load import load
from gpuonnx.results.memory import Growth, Memory
from gpuonnx.results.profile import Profile
from gpuonnx.results.stepper import Stepper
from gpuonnx.results.trace import Trace
from gpuonnx.session import Session

__all__ = [
    "Adapter",
    "AdapterError",
    "Cause",
    "Comparison",
    "Context",
    "DeviceLost",
    "Diff",
    "Error",
    "FileError",
    "Finding",
    "Float16Report",
    "Growth",
    "InputError",
    "InvalidNode",
    "Kernel",
    "KernelError",
    "Memory",
    "ModelError",
    "NodeError",
    "Parting",
    "Profile",
    "ProviderError",
    "Reproducer",
    "Session",
    "SpillError",
    "Stepper",
    "Tensor",
    "Trace",
    "Unsupported",
    "Workaround",
    "adapters",
    "compare",
    "cpu_kernel",
    "doctor",
    "elementwise_kernel",
    "kernel",
    "load",
    "operators",
    "testing",
]
