"""`ctx`: what a kernel can do on the GPU."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import defs

from gpuonnx.errors import KernelError, Unsupported
from gpuonnx.gpu.pool import Purpose
from gpuonnx.gpu.stream import Stream
from gpuonnx.gpu.tensor import Storage, Tensor
from gpuonnx.graph.functions import call_node, is_function
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, describe
from gpuonnx.kernels.function_body import function_kernel
from gpuonnx.kernels.kernel import Kernel
from gpuonnx.kernels.registry import Registry, builtin_kernels
from gpuonnx.text import count, shape_text


@dataclass(frozen=True)
class _Call:
    kernel: Kernel
    is_builtin: bool
    opset: int
    output_count: int


class Context:
    """The first argument of every kernel. One serves one node."""

    def __init__(
        self,
        stream: Stream,
        custom: Registry,
        node: Node,
        inputs: Sequence[Tensor | None],
        shaders: list[str],
    ) -> None:
        self._stream = stream
        self._custom = custom
        self._node = node
        self._shaders = shaders
        self._calls: list[_Call] = []
        self._borrowed = {tensor.storage for tensor in inputs if tensor is not None}
        self._private: dict[Storage, Storage] = {}

    @property
    def opset(self) -> int:
        """The opset of the operator being run."""
        return self._calls[-1].opset

    @property
    def output_count(self) -> int:
        """How many outputs are wanted. A kernel may return more."""
        return self._calls[-1].output_count

    @property
    def limits(self) -> Mapping[str, int]:
        """The device's limits, by their WebGPU names, such as "max-compute-workgroups-per-dimension"."""
        return self._stream.device.limits

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        """A tensor from the pool, for scratch or an output."""
        sizes = _sizes("a tensor's shape", shape)
        if np.dtype(dtype).kind in "OSU":
            raise Unsupported("strings cannot be stored on the GPU")
        tensor = self._stream.empty(sizes, np.dtype(dtype), Purpose("scratch", self._node.name))
        if not self._calls[-1].is_builtin:
            # The buffer may hold an earlier run's right answer, which would hide a missed write.
            self._stream.clear(tensor)
        return tensor

    def tensor(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A tensor that holds these values."""
        array = np.array(values, dtype, order="C")
        return Tensor(array.shape, array.dtype, Storage(Purpose("scratch", self._node.name), host=array))

    def view(self, tensor: Tensor, shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
        """The same bytes under another shape, and optionally another dtype. Nothing is copied."""
        view = Tensor(_sizes("a view's shape", shape), np.dtype(dtype or tensor.dtype), tensor.storage)
        if view.nbytes != tensor.nbytes:
            raise KernelError(f"{describe(tensor)} cannot be viewed as {describe(view)}: their sizes differ")
        return view

    def read(self, tensor: Tensor) -> Array:
        """The tensor's values on the host. Free for constants and shapes; otherwise it waits for the GPU."""
        tensor = self._current(tensor)
        if tensor.storage.host is None:
            return self._stream.download(tensor)
        values = np.ascontiguousarray(tensor.storage.host).reshape(-1).view(tensor.dtype).reshape(tensor.shape)
        values.flags.writeable = False
        return values

    def dispatch(
        self,
        wgsl: str,
        tensors: Sequence[Tensor],
        workgroups: Sequence[int],
        params: Mapping[str, Any] | None = None,
    ) -> None:
        """Run the shader's `main`, with the tensors bound in order to `@group(0) @binding(0..)`.

        Each entry of `params` can be read in the shader as `params.<name>`: an int as i32, a float as f32.
        """
        grid = _sizes("workgroups", workgroups)
        if not 1 <= len(grid) <= 3:
            raise KernelError(f"workgroups is {grid}, but must hold one to three counts")
        for at, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor):
                raise KernelError(f"binding {at} is given {type(tensor).__name__}, but must be a tensor")
        if wgsl not in self._shaders:
            self._shaders.append(wgsl)
        pipeline, params_group = self._stream.prepare(wgsl, params or {})
        for binding, tensor in zip(pipeline.bindings, tensors, strict=False):
            if binding.writable:
                self._make_writable(tensor)
        self._stream.dispatch(pipeline, params_group, [self._current(tensor) for tensor in tensors], grid)

    def op(
        self,
        op_type: str,
        /,
        *inputs: Tensor | None,
        domain: str = "",
        opset: int | None = None,
        outputs: int = 1,
        **attributes: Any,
    ) -> Any:
        """Run another operator, at its newest opset unless one is given. Returns a tensor, or several.

        In a kernel that replaces a built-in operator, that operator's name gives the built-in one.
        """
        if opset is None:
            caller = self._calls[-1].kernel
            is_own = (domain, op_type) == (caller.domain, caller.op_type)
            opset = self.opset if is_own else 1 << 30 if domain else defs.onnx_opset_version()
        results = self._call(domain, op_type, opset, inputs, attributes, outputs)
        return results[0] if outputs == 1 else tuple(results)

    def _run(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        return self._call(node.domain, node.op_type, node.opset, inputs, node.attributes, len(node.outputs), node)

    def _call(
        self,
        domain: str,
        op_type: str,
        opset: int,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, Any],
        output_count: int,
        node: Node | None = None,
    ) -> list[Tensor]:
        # Built-in kernels never call a user's, whose faults would then be blamed on other operators.
        in_builtin = bool(self._calls) and self._calls[-1].is_builtin
        running = [call.kernel for call in self._calls]
        custom = None if in_builtin else self._custom.find(domain, op_type, opset, skip=running)
        kernel = custom or builtin_kernels().find(domain, op_type, opset)
        if kernel is None and is_function(domain, op_type, opset):
            present = [tensor is not None for tensor in inputs]
            kernel = function_kernel(
                node or call_node(domain, op_type, opset, present, output_count, attributes), self._run
            )
        if kernel is None:
            raise Unsupported(f"no kernel for {domain and domain + '::'}{op_type} at opset {opset}")
        try:
            keywords = kernel.keywords(inputs, attributes, opset)
        except KernelError as error:
            if custom or self._calls:
                raise
            raise Unsupported(str(error)) from error
        self._calls.append(_Call(kernel, custom is None, opset, output_count))
        try:
            returned = kernel.function(self, *inputs, **keywords)
        finally:
            self._calls.pop()
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(results) < output_count:
            raise KernelError(f"the kernel returns {count(len(results), 'output')}, but {output_count} are needed")
        for at, result in enumerate(results[:output_count]):
            if not isinstance(result, Tensor):
                raise KernelError(f"the kernel returns {type(result).__name__} as output {at}, not a tensor")
        return [self._current(result) for result in results[:output_count]]

    def _make_writable(self, tensor: Tensor) -> None:
        """Writes to a node's input go to a copy: later nodes must not be blamed for what they did not do."""
        tensor = self._current(tensor)
        if tensor.storage in self._borrowed:
            copy = self._stream.empty(tensor.shape, tensor.dtype, Purpose("scratch", self._node.name))
            self._stream.copy(tensor, copy)
            self._private[tensor.storage] = copy.storage
        else:
            self._stream.resident(tensor)
            tensor.storage.host = None

    def _current(self, tensor: Tensor) -> Tensor:
        private = self._private.get(tensor.storage)
        return tensor if private is None else replace(tensor, storage=private)


def run_node(
    stream: Stream, custom: Registry, node: Node, inputs: Sequence[Tensor | None], shaders: list[str]
) -> list[Tensor]:
    """Record the node's GPU work on the stream, and add each shader that it uses to `shaders`."""
    return Context(stream, custom, node, inputs, shaders)._run(node, inputs)


def _sizes(what: str, given: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError as error:
        raise KernelError(f"{what} is {given!r}, but must hold whole numbers") from error
    if min(sizes, default=0) < 0 or math.prod(size or 1 for size in sizes) >= 2**63:
        raise KernelError(f"{what} is {shape_text(sizes)}, but its sizes must be at least 0 and fit 63 bits")
    return sizes
