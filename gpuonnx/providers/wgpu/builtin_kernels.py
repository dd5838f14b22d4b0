"""Finds the kernel for an operator."""

import difflib
import importlib
import pkgutil
from functools import cache

from gpuonnx.graph.schema import find_schema
from gpuonnx.providers.wgpu import ops
from gpuonnx.runtime.provider.kernel import Kernel, KernelRegistry


def no_kernel(custom: KernelRegistry, domain: str, op_type: str, opset: int) -> str:
    """The message for an operator without a kernel, with similar names that have one."""
    # A standard operator's name is not misspelt, so only its other versions are suggested.
    is_standard = find_schema(domain, op_type, opset) is not None
    known = custom.versions(domain, op_type) if is_standard else [*custom, *builtin_kernels()]
    names = difflib.get_close_matches(op_type.lower(), {kernel.op_type.lower() for kernel in known}, cutoff=0.75)
    near = [_title(kernel) for name in names for kernel in known if kernel.op_type.lower() == name]
    hint = f" (near it: {', '.join(near[:3])})" if near else ""
    return f"no kernel for {domain and domain + '::'}{op_type} at opset {opset}{hint}"


def _title(kernel: Kernel) -> str:
    last = "" if kernel.until is None else f" to {kernel.until}"
    return f"{kernel.domain and kernel.domain + '::'}{kernel.op_type} from opset {kernel.since}{last}"


@cache
def builtin_kernels() -> KernelRegistry:
    kernels = []
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        for member in vars(importlib.import_module(module.name)).values():
            for candidate in member if isinstance(member, list) else [member]:
                if isinstance(candidate, Kernel):
                    kernels.append(candidate)
    return KernelRegistry(kernels)
