"""Finds and calls the kernel of a node, and those of the operators that it calls in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from onnx import defs

from gpuonnx.errors import InvalidNode, KernelError, Unsupported
from gpuonnx.graph.functions import call_node, is_function
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import TypeChecker, find_schema
from gpuonnx.graph.values import describe, type_key
from gpuonnx.providers.wgpu.builtin_kernels import builtin_kernels, no_kernel
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.function_body import function_kernel
from gpuonnx.runtime.provider.kernel import Kernel, KernelRegistry
from gpuonnx.text import count

if TYPE_CHECKING:
    from gpuonnx.providers.wgpu.context import Context

_NEWEST = 1 << 30
_TYPES = TypeChecker()


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    is_builtin: bool
    opset: int
    wanted: Sequence[bool]  # for each output


class Calls:
    """The stack of kernels that are running for one node."""

    def __init__(self, custom: KernelRegistry) -> None:
        self._custom = custom
        self._stack: list[Call] = []

    @property
    def top(self) -> Call:
        if not self._stack:
            raise KernelError("this ctx belongs to a node that has finished; use the one that the kernel is given")
        return self._stack[-1]

    def node(self, ctx: Context, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """An output that the node omits may be None."""
        wanted = [bool(name) for name in node.outputs]
        return self._call(ctx, node.domain, node.op_type, node.opset, inputs, node.attributes, wanted, node)

    def operator(
        self,
        ctx: Context,
        domain: str,
        op_type: str,
        opset: int | None,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, Any],
        outputs: int,
    ) -> list[Tensor]:
        caller = self.top
        if opset is None:
            opset = self._default_opset(domain, op_type)
        call = partial(self._call, ctx, domain, op_type, opset, inputs, attributes, [True] * outputs)
        if caller.is_builtin:
            return call()
        is_standard = find_schema(domain, op_type, opset) is not None
        if not is_standard and not self._users(domain, op_type, opset):
            raise KernelError(f"ctx.op finds {no_kernel(self._custom, domain, op_type, opset)}")
        try:
            if is_standard and not self._users(domain, op_type, opset):  # built-in kernels rely on this check
                given = {name: value for name, value in attributes.items() if value is not None}
                node = call_node(domain, op_type, opset, [x is not None for x in inputs], outputs, given)
                _TYPES.output_dtypes(node, [type_key(tensor) for tensor in inputs])
            return call()
        except (InvalidNode, KernelError, Unsupported) as error:
            listed = "".join(f", {describe(tensor) if tensor else None}" for tensor in inputs)
            raise type(error)(f"in ctx.op({op_type!r}{listed}): {error}") from error

    def _default_opset(self, domain: str, op_type: str) -> int:
        caller = self.top
        if (domain, op_type) == (caller.kernel.domain, caller.kernel.op_type):
            return caller.opset
        if not domain:
            return defs.onnx_opset_version()
        versions = self._custom.versions(domain, op_type)
        return versions[0].since if versions else _NEWEST

    def _users(self, domain: str, op_type: str, opset: int) -> Kernel | None:
        # Built-in kernels never call a user's, whose faults would then be blamed on other operators.
        if self._stack and self.top.is_builtin:
            return None
        return self._custom.find(domain, op_type, opset, skip=[call.kernel for call in self._stack])

    def _call(
        self,
        ctx: Context,
        domain: str,
        op_type: str,
        opset: int,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, Any],
        wanted: Sequence[bool],
        node: Node | None = None,
    ) -> list[Tensor]:
        custom = self._users(domain, op_type, opset)
        kernel = custom or builtin_kernels().find(domain, op_type, opset)
        if kernel is None and is_function(domain, op_type, opset):
            present = [tensor is not None for tensor in inputs]
            node = node or call_node(domain, op_type, opset, present, len(wanted), attributes)
            kernel = function_kernel(node, partial(self.node, ctx))
        if kernel is None:
            raise Unsupported(no_kernel(self._custom, domain, op_type, opset))
        try:
            keywords = kernel.keywords(inputs, attributes, opset)
        except KernelError as error:
            if custom or self._stack:
                raise
            raise Unsupported(str(error)) from error
        self._stack.append(Call(kernel, custom is None, opset, wanted))
        try:
            return _results(kernel.function(ctx, *inputs, **keywords), wanted)
        finally:
            self._stack.pop()


def _results(returned: Any, wanted: Sequence[bool]) -> list[Tensor]:
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(results) < len(wanted):
        raise KernelError(f"the kernel returns {count(len(results), 'output')}, but {len(wanted)} are needed")
    for at, (result, is_wanted) in enumerate(zip(results, wanted, strict=False)):
        if not isinstance(result, Tensor) and (is_wanted or result is not None):
            raise KernelError(f"the kernel returns {type(result).__name__} as output {at}, not a tensor")
    return cast(list[Tensor], results[: len(wanted)])
