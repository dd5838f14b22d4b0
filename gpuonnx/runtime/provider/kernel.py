"""The `@kernel` decorator, and a registry of kernels."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from gpuonnx.errors import KernelError
from gpuonnx.graph.io.from_ir import standard_domain
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import default_attributes

KINDS = ("exact", "elementwise", "activation", "sum_of_products")


@dataclass(frozen=True, eq=False)
class Kernel:
    """An operator's GPU implementation. A `wgpu` Session takes it through `kernels=` or `register`."""

    domain: str
    op_type: str
    since: int
    function: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    until: int | None = None
    cpu_only: bool = False  # its nodes run on the CPU by design, so there is no fallback warning
    kind: str | None = None  # of arithmetic, which decides the bounds of its nodes

    def __post_init__(self) -> None:
        if not callable(self.function) or not (self.reference is None or callable(self.reference)):
            raise KernelError("A kernel and its reference must be functions.")
        if self.kind is not None and self.kind not in KINDS:
            raise KernelError(f"kind is {self.kind!r}, but must be one of {', '.join(map(repr, KINDS))}.")

    def serves(self, opset: int) -> bool:
        """Whether the opset is in the kernel's range."""
        return self.since <= opset and (self.until is None or opset <= self.until)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def _with_defaults(self, signature: inspect.Signature, attributes: Mapping[str, Any], opset: int) -> dict[str, Any]:
        """The attributes given, and the opset's default for any other that the function names."""
        defaults = default_attributes(self.domain, self.op_type, opset)
        return {name: value for name, value in defaults.items() if name in signature.parameters} | dict(attributes)

    def reference_keywords(self, attributes: Mapping[str, Any], opset: int) -> dict[str, Any]:
        """The attributes that the reference function takes."""
        if not (inspect.isfunction(self.reference) or isinstance(self.reference, partial)):  # a ufunc has no signature
            return dict(attributes)
        return self._with_defaults(inspect.signature(self.reference), attributes, opset)

    def keywords(self, inputs: Sequence[Any], attributes: Mapping[str, Any], opset: int) -> dict[str, Any]:
        """The attributes that the function takes."""
        keywords = self._with_defaults(self._signature, attributes, opset)
        try:
            self._signature.bind(None, *inputs, **keywords)
        except TypeError as error:
            parameters = ", ".join(self._signature.parameters)
            raise KernelError(
                f"the kernel's signature ({parameters}) does not fit ctx, {len(inputs)} inputs and the "
                f"attributes {sorted(attributes)}: {error}"
            ) from error
        return keywords


def kernel(
    domain: str,
    op_type: str,
    since: int = 1,
    reference: Callable[..., Any] | None = None,
    *,
    until: int | None = None,
    kind: str | None = None,
) -> Callable[[Callable[..., Any]], Kernel]:
    """Make a Kernel of `function(ctx, *inputs, **attributes)`, which returns its output tensors.

    It serves the opsets of `domain` from `since` on, up to and including `until`; the standard domain is "".
    `reference` computes the same operator on numpy arrays. Nothing is registered until a Session is given the Kernel.
    `kind` chooses the bounds of an operator of your own: "exact", "elementwise", "activation" or "sum_of_products".
    """
    if not isinstance(domain, str) or not isinstance(op_type, str) or not isinstance(since, int):
        raise KernelError('Write @gpuonnx.kernel(domain, op_type, since=1), with "" as the standard domain.')
    if until is not None and not (isinstance(until, int) and until >= since):
        raise KernelError(f"until is {until!r}, but must be an opset of at least since, {since}.")

    def decorate(function: Callable[..., Any]) -> Kernel:
        return Kernel(standard_domain(domain), op_type, since, function, reference, until, kind=kind)

    return decorate


class KernelRegistry:
    """Kernels by domain, op type and first opset."""

    def __init__(self, kernels: Iterable[Kernel] = ()) -> None:
        self._kernels: dict[tuple[str, str], dict[int, Kernel]] = {}
        for kernel in kernels:
            self.add(kernel)

    def add(self, kernel: Kernel) -> None:
        """Register a kernel, dropping its older definitions: they would hide a cell rerun with a lower `since`."""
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
    # Lambdas, and the functions that one factory makes, share a name but do not redefine one another.
    return new.function is not old.function and len(names) == 1 and "<" not in names.pop()[1]
