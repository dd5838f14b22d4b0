"""Finds and calls the kernel of a node, and those of the operators that it calls in turn."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

from onnx import defs

from gpuonnx.errors import InvalidNode, KernelError, Unsupported
from gpuonnx.graph.functions import call_node, is_function
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import TypeChecker, find_schema
from gpuonnx.graph.values import describe, type_key
from gpuonnx.providers.wgpu.builtin_kernels import builtin_kernels, no_kernel
from gpuonnx.providers.wgpu.context import Call, Context, OpRequest
from gpuonnx.providers.wgpu.device.tensor import Held, Tensor, TensorSequence, named_tensors
from gpuonnx.providers.wgpu.function_body import function_kernel
from gpuonnx.providers.wgpu.workspace import Workspace
from gpuonnx.runtime.provider.kernel import Kernel, KernelRegistry
from gpuonnx.text import count

_NEWEST = 1 << 30
_TYPES = TypeChecker()


def run_node(workspace: Workspace, custom: KernelRegistry) -> list[Held]:
    """Submit the GPU work of the workspace's node. An output that the node omits may be None."""
    dispatcher, stream = Dispatcher(custom), workspace.stream
    outputs: list[Held] = []
    try:
        results = dispatcher.run_node(Context(workspace, dispatcher), workspace.node, workspace.inputs)
        outputs = [workspace.current(result) if isinstance(result, Tensor) else result for result in results]
        for _, tensor in named_tensors(workspace.node.outputs, outputs):
            stream.resident(tensor)
        # Submit each node separately, so that a device error is never blamed on another node.
        stream.submit()
    finally:
        stream.discard()
        workspace.logger.close(workspace.node.outputs, outputs)
    return outputs


class Dispatcher:
    """Calls the kernels for one node, and keeps the stack of those that are running."""

    def __init__(self, custom: KernelRegistry) -> None:
        self._custom = custom
        self._stack: list[Call] = []

    @property
    def top(self) -> Call:
        if not self._stack:
            raise KernelError("this ctx belongs to a node that has finished; use the one that the kernel is given")
        return self._stack[-1]

    def run_node(self, ctx: Context, node: Node, inputs: Sequence[Any]) -> list[Tensor]:
        """An output that the node omits may be None. For a few operators, inputs and outputs are sequences."""
        wanted = [bool(name) for name in node.outputs]
        return self._call(ctx, OpRequest(node.domain, node.op_type, node.opset, inputs, node.attributes, wanted), node)

    def run_op(self, ctx: Context, op: OpRequest) -> list[Tensor]:
        """Serve `ctx.op`. A call from a user's kernel is validated first, and named in any error."""
        if self.top.is_builtin:
            return self._call(ctx, op)
        custom = self._custom_kernel(op)
        is_standard = find_schema(op.domain, op.op_type, op.opset) is not None
        if not (custom or is_standard or builtin_kernels().find(op.domain, op.op_type, op.opset)):
            raise KernelError(f"ctx.op finds {no_kernel(self._custom, op.domain, op.op_type, op.opset)}")
        try:
            if is_standard and not custom:  # built-in kernels rely on this check
                given = {name: value for name, value in op.attributes.items() if value is not None}
                _TYPES.output_dtypes(_as_node(op, given), [type_key(tensor) for tensor in op.inputs])
            return self._call(ctx, op)
        except (InvalidNode, KernelError, Unsupported) as error:
            listed = "".join(f", {describe(tensor) if tensor else None}" for tensor in op.inputs)
            raise type(error)(f"in ctx.op({op.op_type!r}{listed}): {error}") from error

    def default_opset(self, domain: str, op_type: str) -> int:
        caller = self.top
        if (domain, op_type) == (caller.kernel.domain, caller.kernel.op_type):
            return caller.opset
        if not domain:
            return defs.onnx_opset_version()
        versions = self._custom.versions(domain, op_type)
        return versions[0].since if versions else _NEWEST

    def _custom_kernel(self, op: OpRequest) -> Kernel | None:
        # Built-in kernels never call a user's, whose faults would then be blamed on other operators.
        if self._stack and self.top.is_builtin:
            return None
        return self._custom.find(op.domain, op.op_type, op.opset, skip=[call.kernel for call in self._stack])

    def _call(self, ctx: Context, op: OpRequest, node: Node | None = None) -> list[Tensor]:
        custom = self._custom_kernel(op)
        kernel = custom or builtin_kernels().find(op.domain, op.op_type, op.opset)
        if kernel is None and is_function(op.domain, op.op_type, op.opset):
            kernel = function_kernel(node or _as_node(op, op.attributes), partial(self.run_node, ctx))
        if kernel is None:
            raise Unsupported(no_kernel(self._custom, op.domain, op.op_type, op.opset))
        has_sequence = any(isinstance(value, TensorSequence) for value in op.inputs)
        if has_sequence and (custom or not _takes_sequence(op)):
            raise Unsupported("the kernel takes tensors, and an input is a sequence")
        try:
            keywords = kernel.keywords(op.inputs, op.attributes, op.opset)
        except KernelError as error:
            if custom or self._stack:
                raise
            raise Unsupported(str(error)) from error
        self._stack.append(Call(kernel, custom is None, op.opset, op.wanted))
        try:
            return _results(kernel.function(ctx, *op.inputs, **keywords), op.wanted)
        finally:
            self._stack.pop()


def _takes_sequence(op: OpRequest) -> bool:
    schema = find_schema(op.domain, op.op_type, op.opset)
    if schema is None or not schema.inputs or is_function(op.domain, op.op_type, op.opset):
        return False
    return "seq(tensor(float))" in schema.inputs[0].types


def _as_node(op: OpRequest, attributes: Mapping[str, Any]) -> Node:
    return call_node(op.domain, op.op_type, op.opset, [x is not None for x in op.inputs], len(op.wanted), attributes)


def _results(returned: Any, wanted: Sequence[bool]) -> list[Tensor]:
    if isinstance(returned, TensorSequence):
        return cast(list[Tensor], [returned])
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(results) < len(wanted):
        raise KernelError(f"the kernel returns {count(len(results), 'output')}, but {len(wanted)} are needed")
    for at, (result, is_wanted) in enumerate(zip(results, wanted, strict=False)):
        if not isinstance(result, Tensor) and (is_wanted or result is not None):
            raise KernelError(f"the kernel returns {type(result).__name__} as output {at}, not a tensor")
    return cast(list[Tensor], results[: len(wanted)])
