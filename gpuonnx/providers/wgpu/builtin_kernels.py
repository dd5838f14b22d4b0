"""Finds the kernel for an operator."""

import difflib
import importlib
import pkgutil
from collections.abc import Collection, Iterable, Iterator
from functools import cache

from gpuonnx.errors import KernelError
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import find_schema
from gpuonnx.providers.wgpu import ops
from gpuonnx.runtime.provider.kernel import Kernel


class KernelRegistry:
    """Kernels by domain, op type and first opset."""

    def __init__(self, kernels: Iterable[Kernel] = ()) -> None:
        self._kernels: dict[tuple[str, str], dict[int, Kernel]] = {}
        for kernel in kernels:
            self.add(kernel)

    def add(self, kernel: Kernel) -> None:
        """A cell that is run again with a lower `since` must not be hidden by what it defined before."""
        if not isinstance(kernel, Kernel):
            raise KernelError(f"{kernel!r} is not a Kernel. Decorate the function with @gpuonnx.kernel.")
        self._kernels.setdefault((kernel.domain, kernel.op_type), {})[kernel.since] = kernel
        for other in self.versions(kernel.domain, kernel.op_type):
            if kernel.serves(other.since) and _redefines(kernel, other):
                del self._kernels[other.domain, other.op_type][other.since]

    def __iter__(self) -> Iterator[Kernel]:
        return (kernel for versions in self._kernels.values() for kernel in versions.values())

    def versions(self, domain: str, op_type: str) -> list[Kernel]:
        """Newest first."""
        return sorted(self._kernels.get((domain, op_type), {}).values(), key=lambda kernel: -kernel.since)

    def find(self, domain: str, op_type: str, opset: int, skip: Collection[Kernel] = ()) -> Kernel | None:
        usable = (k for k in self.versions(domain, op_type) if k.serves(opset) and k not in skip)
        return next(usable, None)

    def is_cpu_only(self, node: Node) -> bool:
        kernel = self.find(node.domain, node.op_type, node.opset)
        return kernel is not None and kernel.cpu_only


def _redefines(new: Kernel, old: Kernel) -> bool:
    names = {(getattr(k.function, "__module__", ""), getattr(k.function, "__qualname__", "<>")) for k in (new, old)}
    # Lambdas, and the functions that one factory makes, share a name without being one another's edits.
    return new.function is not old.function and len(names) == 1 and "<" not in names.pop()[1]


def no_kernel(custom: KernelRegistry, domain: str, op_type: str, opset: int) -> str:
    """Says that the operator has no kernel, and which kernels come near it."""
    # Next to a standard operator, another one is no misspelling.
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
    for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        for member in vars(importlib.import_module(module.name)).values():
            for candidate in member if isinstance(member, list) else [member]:
                if isinstance(candidate, Kernel):
                    kernels.append(candidate)
    return KernelRegistry(kernels)
