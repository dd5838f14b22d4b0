"""The public names. The package imports them lazily from here."""

from gpuonnx import testing
from gpuonnx.analysis.two_runs.divergence import Parting
from gpuonnx.diagnostics.doctor import doctor
from gpuonnx.errors import (
    AdapterError,
    Cause,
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
from gpuonnx.fixes.repro.write import Reproducer
from gpuonnx.fixes.workaround.search import Workaround
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.adapters import Adapter, adapters
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.kernel_helpers import cpu_kernel, elementwise_kernel
from gpuonnx.providers.wgpu.op_support import operators
from gpuonnx.results.compare_runs import compare
from gpuonnx.results.comparison import Comparison
from gpuonnx.results.decoding.diff import DecodeDiff
from gpuonnx.results.diff import Diff
from gpuonnx.results.finding import Finding
from gpuonnx.results.float16 import Float16Report
from gpuonnx.results.load import load
from gpuonnx.results.memory import Growth, Memory
from gpuonnx.results.model_comparison import ModelComparison
from gpuonnx.results.profile import Profile
from gpuonnx.results.stepper import Stepper
from gpuonnx.results.trace import Trace
from gpuonnx.runtime.provider.base import Provider, ProviderOptions
from gpuonnx.runtime.provider.kernel import Kernel, kernel
from gpuonnx.session import Session
from gpuonnx.session.two_models import compare_models

__all__ = [
    "Adapter",
    "AdapterError",
    "Cause",
    "Comparison",
    "Context",
    "DecodeDiff",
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
    "ModelComparison",
    "ModelError",
    "NodeError",
    "Parting",
    "Profile",
    "Provider",
    "ProviderError",
    "ProviderOptions",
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
    "compare_models",
    "cpu_kernel",
    "doctor",
    "elementwise_kernel",
    "kernel",
    "load",
    "operators",
    "testing",
]
