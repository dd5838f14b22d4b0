"""Finds the kernel for an operator."""

import importlib
import pkgutil
from collections.abc import Collection, Iterable, Iterator
from functools import cache

from gpuonnx.errors import KernelError
from gpuonnx.kernels import ops
from gpuonnx.kernels.kernel import Kernel


class Registry:
    """Kernels by domain, op type and first opset."""

    def __init__(self, kernels: Iterable[Kernel] = ()) -> None:
        self._kernels: dict[tuple[str, str], dict[int, Kernel]] = {}
        for kernel in kernels:
            self.add(kernel)

    def add(self, kernel: Kernel) -> None:
        if not isinstance(kernel, Kernel):
            raise KernelError(f"{kernel!r} is not a Kernel. Decorate the function with @gpuonnx.kernel.")
        self._kernels.setdefault((kernel.domain, kernel.op_type), {})[kernel.since] = kernel

    def __iter__(self) -> Iterator[Kernel]:
        return (kernel for versions in self._kernels.values() for kernel in versions.values())

    def versions(self, domain: str, op_type: str) -> list[Kernel]:
        """Newest first."""
        return sorted(self._kernels.get((domain, op_type), {}).values(), key=lambda kernel: -kernel.since)

    def find(self, domain: str, op_type: str, opset: int, skip: Collection[Kernel] = ()) -> Kernel | None:
        usable = (k for k in self.versions(domain, op_type) if k.since <= opset and k not in skip)
        return next(usable, None)


@cache
def builtin_kernels() -> Registry:
    registry = Registry()
    for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        for member in vars(importlib.import_module(module.name)).values():
            for candidate in member if isinstance(member, list) else [member]:
                if isinstance(candidate, Kernel):
                    registry.add(candidate)
    return registry
