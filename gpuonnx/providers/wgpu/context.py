"""`ctx`: what a kernel can do on the GPU."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpuonnx.errors import KernelError, Unsupported
from gpuonnx.graph.io.from_ir import standard_domain
from gpuonnx.graph.values import FLOATS, Array, DType, describe
from gpuonnx.providers.wgpu.device.adapters import Adapter
from gpuonnx.providers.wgpu.device.params import pack_params
from gpuonnx.providers.wgpu.device.shaders import rendered
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.workspace import Workspace
from gpuonnx.runtime.provider.kernel import Kernel
from gpuonnx.text import shape_text


@dataclass(frozen=True)
class Call:
    """A kernel that is running."""

    kernel: Kernel
    is_builtin: bool
    opset: int
    wanted: Sequence[bool]  # for each output


@dataclass(frozen=True)
class OpRequest:
    """The operator to run, for a node or for `ctx.op`."""

    domain: str
    op_type: str
    opset: int
    inputs: Sequence[Tensor | None]
    attributes: Mapping[str, Any]
    wanted: Sequence[bool]  # for each output


class CallStack(Protocol):
    """What a Context needs of the dispatcher."""

    @property
    def top(self) -> Call: ...

    def default_opset(self, domain: str, op_type: str) -> int: ...

    def run_op(self, ctx: "Context", op: OpRequest) -> list[Tensor]: ...


class Context:
    """The first argument of every kernel. Each node gets its own."""

    def __init__(self, workspace: Workspace, calls: CallStack) -> None:
        self._workspace = workspace
        self._calls = calls

    @property
    def opset(self) -> int:
        """The opset of the operator being run."""
        return self._calls.top.opset

    @property
    def output_count(self) -> int:
        """How many outputs are wanted. A kernel may return more."""
        return len(self._calls.top.wanted)

    def wants(self, output: int) -> bool:
        """Whether the node uses this output. For one that it omits, a kernel may return None."""
        return output < self.output_count and self._calls.top.wanted[output]

    @property
    def limits(self) -> Mapping[str, int]:
        """The device's limits, by their WebGPU names, such as "max-compute-workgroups-per-dimension"."""
        return self._workspace.stream.device.limits

    @property
    def adapter(self) -> Adapter:
        """The adapter that runs the kernel, for tuning its shaders to the hardware."""
        return self._workspace.stream.device.adapter

    @property
    def _op_type(self) -> str:
        return self._calls.top.kernel.op_type

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        """A tensor from the pool, for scratch or an output. Write each element before it is read."""
        sizes = _sizes("a tensor's shape", shape)
        return self._workspace.empty(self._op_type, sizes, _numeric(dtype), not self._calls.top.is_builtin)

    def zeros(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        """A tensor from the pool that starts as zeros, as for a shader that accumulates."""
        tensor = self.empty(shape, dtype)
        self._workspace.clear(tensor)
        return tensor

    def tensor(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A tensor that holds these values."""
        array = np.array(values, dtype, order="C")
        _numeric(array.dtype)
        return self._workspace.tensor(array)

    def view(self, tensor: Tensor, shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
        """The same bytes under another shape, and optionally another dtype. Nothing is copied."""
        _require_tensor("ctx.view", tensor)
        view = Tensor(_sizes("a view's shape", shape), _numeric(dtype or tensor.dtype), tensor.storage)
        if view.nbytes != tensor.nbytes:
            raise KernelError(f"{describe(tensor)} cannot be viewed as {describe(view)}: their sizes differ")
        return view

    def read(self, tensor: Tensor) -> Array:
        """The tensor's values on the host. Free for constants and shapes; otherwise it waits for the GPU."""
        _require_tensor("ctx.read", tensor)
        return self._workspace.read(tensor)

    def dispatch(
        self,
        wgsl: str,
        tensors: Sequence[Tensor],
        workgroups: int | Sequence[int],
        params: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        """Run the shader's `main`, with the tensors bound in order to `@group(0) @binding(0..)`.

        The shader reads each entry of `params` as `params.<name>`: an int as i32, a float as f32, a numpy uint32
        as u32, and an array of two to four as a vector. With `constants` it is a Jinja template, which is
        compiled once for each result.
        """
        grid = _sizes("workgroups", workgroups)
        if not 1 <= len(grid) <= 3:
            raise KernelError(f"workgroups is {grid}, but must hold one to three counts")
        if not isinstance(wgsl, str) or not isinstance(tensors, Sequence):
            raise KernelError("write ctx.dispatch(wgsl, [tensors], workgroups), with the shader's text first")
        for at, tensor in enumerate(tensors):
            _require_tensor(f"binding {at}", tensor)
        source = wgsl if constants is None else rendered(wgsl, constants)
        self._workspace.dispatch(self._op_type, source, tensors, grid, pack_params(params or {}))

    def op(
        self,
        op_type: str,
        /,
        *inputs: Tensor | ArrayLike | None,
        domain: str = "",
        opset: int | None = None,
        outputs: int = 1,
        **attributes: Any,
    ) -> Any:
        """Run another operator, at its newest opset unless one is given. Returns a tensor, or several.

        An input may be an array, a list or a number; Python's floats take the type of the first float tensor.
        In a kernel that replaces a built-in operator, that operator's name gives the built-in one.
        """
        floats = next((x.dtype for x in inputs if isinstance(x, Tensor) and x.dtype in FLOATS), np.float32)
        tensors = [x if x is None or isinstance(x, Tensor) else self._operand(x, floats) for x in inputs]
        domain = standard_domain(domain)
        opset = self._calls.default_opset(domain, op_type) if opset is None else opset
        results = self._calls.run_op(self, OpRequest(domain, op_type, opset, tensors, attributes, [True] * outputs))
        if not self._calls.top.is_builtin:  # a result that is a view would pass a later write on to its source
            for at, result in enumerate(results):
                if any(other and other.storage is result.storage for other in [*tensors, *results[:at]]):
                    results[at] = self._workspace.copy(op_type, result)
        return results[0] if outputs == 1 else tuple(results)

    def _operand(self, values: ArrayLike, floats: DTypeLike) -> Tensor:
        is_python_float = not hasattr(values, "dtype") and np.asarray(values).dtype.kind == "f"
        return self.tensor(values, floats if is_python_float else None)

    @property
    def device(self) -> Any:
        """The `wgpu.GPUDevice`. Work put on its queue stays in order with the calls of `ctx`."""
        return self._workspace.device()

    def buffer(self, tensor: Tensor) -> Any:
        """The tensor's `wgpu.GPUBuffer`, valid until the kernel returns. It may be longer than the tensor."""
        _require_tensor("ctx.buffer", tensor)
        return self._workspace.buffer(self._op_type, tensor)

    def encoder(self) -> AbstractContextManager[Any]:
        """For a `with` block: a `wgpu.GPUCommandEncoder`, whose commands are submitted when the block ends."""
        return self._workspace.encoder(self._op_type)


def check_values(ctx: Context, tensor: Tensor, require: Callable[[Array], None]) -> None:
    """Validate a tensor's values with `require`, which raises. Unlike `ctx.read`, this keeps the run replayable.

    The recording keeps `require`, so it must hold no tensor. A replay calls it only after the shaders have run.
    """
    ctx._workspace.stream.check(ctx._workspace.current(tensor), require)


def _require_tensor(receiver: str, given: Any) -> None:
    if not isinstance(given, Tensor):
        raise KernelError(f"{receiver} is given {type(given).__name__}, but must be given a tensor")


def _numeric(given: DTypeLike) -> DType:
    dtype = np.dtype(given)
    if dtype.kind in "OSU":
        raise Unsupported("strings cannot be stored on the GPU")
    if dtype.fields or dtype.shape or not dtype.itemsize or not dtype.isnative:
        raise KernelError(f"a tensor cannot have the dtype {dtype}")
    return dtype


def _sizes(what: str, given: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError as error:
        raise KernelError(f"{what} is {given!r}, but must hold whole numbers") from error
    if min(sizes, default=0) < 0 or math.prod(size or 1 for size in sizes) >= 2**63:
        raise KernelError(f"{what} is {shape_text(sizes)}, but its sizes must be at least 0 and fit 63 bits")
    return sizes
