"""The CPU reference, which is also the fallback and the float64 reference."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from onnx import TensorProto

from gpuonnx.errors import HostOutOfMemory, InvalidNode, Unsupported
from gpuonnx.graph.attributes.matmul_nbits import MATMUL_NBITS
from gpuonnx.graph.limits import check_size_limits
from gpuonnx.graph.node import Node, SubgraphOutput
from gpuonnx.graph.op_traits import GATHER_OPS, parameter_positions
from gpuonnx.graph.schema import TypeChecker, find_schema, require_valid_shapes
from gpuonnx.graph.values import (
    FLOATS,
    HALF_FLOATS,
    Array,
    DType,
    Value,
    as_float32,
    dtype_of,
    is_beyond_numpy,
    is_float,
    same,
    type_key,
)
from gpuonnx.providers.cpu.engines import numpy_engine, onnxruntime_engine
from gpuonnx.providers.cpu.ops import from_table, table_inputs
from gpuonnx.providers.cpu.ops.activations import with_limits
from gpuonnx.providers.cpu.packed_products import PackedProducts
from gpuonnx.providers.cpu.user_reference import BrokenReference, call_reference, retyped
from gpuonnx.providers.ort_errors import ort_failure
from gpuonnx.providers.ort_import import import_onnxruntime
from gpuonnx.runtime.provider.base import ProviderOptions
from gpuonnx.runtime.provider.kernel import Kernel
from gpuonnx.runtime.provider.kernel_log import KernelLog
from gpuonnx.runtime.provider.reference import Reference

# Replaces a finite result that overflows float64. It can still be squared.
_HUGE = 1e150


class CpuProvider(Reference):
    placement = "cpu"
    accepts = frozenset({"kernels", "sanitize"})
    may_lower_float32 = False

    def __init__(self, options: ProviderOptions) -> None:
        super().__init__(options)
        self.name = "cpu"
        self._custom, self._libraries = options.kernels, options.custom_op_libraries
        self._types = TypeChecker()
        self._expected: WeakKeyDictionary[Node, Sequence[DType | None]] = WeakKeyDictionary()
        self._in_full_precision: WeakKeyDictionary[Node, Node] = WeakKeyDictionary()
        self._ort = onnxruntime_engine(self._libraries)
        self._packed = self._ort and PackedProducts(import_onnxruntime())
        self._numpy = numpy_engine()
        self.device = (self._ort or self._numpy).label

    @property
    def is_thread_safe(self) -> bool:
        return not self._libraries and not any(kernel.reference for kernel in self._custom)

    def settings(self) -> dict[str, Any]:
        return {"adapter": None}

    def execute(self, node: Node, inputs: Sequence[Value], kernel_log: KernelLog | None = None) -> list[Value]:
        """Raises InvalidNode if the CPU rejects the node, and Unsupported if it cannot compute it."""
        if node.exit:
            return _body_results(node, node.exit, inputs, self.execute)
        node, inputs = self._fully_specified(node, inputs)
        with _rejections(), np.errstate(all="ignore"):
            if kernel := self._custom_kernel(node):
                try:
                    return self._from_user(kernel, node, inputs)
                except BrokenReference as error:
                    if not (node.function or find_schema(node.domain, node.op_type, node.opset)):
                        raise
                    warnings.warn(f"The CPU's own {node.operator} is used, since {error}.", stacklevel=1)
            if node.operator == "Constant":  # checking its type would copy its tensor
                return from_table("OVERRIDES", node, inputs)
            dtypes = self._types.output_dtypes(node, [type_key(value) for value in inputs])
            check_size_limits(node, inputs)
            if node.operator == MATMUL_NBITS and self._packed and (product := self._packed.run(node, inputs)):
                return product
            with suppress(Unsupported):
                return from_table("OVERRIDES", node, inputs)
            if any(dtype is None for name, dtype in zip(node.outputs, dtypes, strict=True) if name):
                return self._from_engines(node, inputs, dtypes)
            # Half precision is computed in float32 and rounded once: onnx.reference keeps sums in float16.
            wide = inputs if node.operator in GATHER_OPS else _converted(node, inputs, HALF_FLOATS, as_float32)
            results = self._from_engines(node, wide, dtypes)
            return [
                value.astype(dtype, copy=False) if is_float(value) else value
                for value, dtype in zip(results, dtypes, strict=True)
            ]

    def execute_fp32(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        if node.exit:
            return _body_results(node, node.exit, inputs, self.execute_fp32)
        if self._custom_kernel(node):  # `execute` would round its results to the expected types
            return self.execute_fp64(node, inputs)
        node, inputs = self._fully_specified(node, inputs)
        if node.operator == "Cast" and dtype_of(node.attributes["to"]) in HALF_FLOATS:
            node = node.with_attributes(to=TensorProto.FLOAT)
        return self.execute(
            node, inputs if node.operator in GATHER_OPS else _converted(node, inputs, HALF_FLOATS, as_float32)
        )

    def execute_fp64(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """The node in float64, not rounded to its output's dtype; in float32 if only onnxruntime has it."""
        if node.exit:
            return _body_results(node, node.exit, inputs, self.execute_fp64)
        node, inputs = self._fully_specified(node, inputs)
        if node.operator == "Cast" and dtype_of(node.attributes["to"]) in FLOATS:
            node = node.with_attributes(to=TensorProto.DOUBLE)
        is_gather = node.operator in GATHER_OPS and not self._custom_kernel(node)
        tables = () if self._custom_kernel(node) else table_inputs(node)
        wide = inputs if is_gather else _converted(node, inputs, FLOATS, partial(np.asarray, dtype=np.float64), tables)
        overflows: list[object] = []
        with _rejections(), np.errstate(all="ignore", over="call", call=lambda *flag: overflows.append(flag)):
            try:
                kernel = self._custom_kernel(node)
                results = call_reference(kernel, node, wide) if kernel else self._from_numpy(node, wide)
            except Exception:
                return self.execute(node, _converted(node, inputs, FLOATS, as_float32))
        if is_gather:
            results = [value.astype(np.float64) if is_float(value) else value for value in results]
        if overflows:
            results = [np.where(np.isinf(v), np.copysign(_HUGE, v), v) if is_float(v) else v for v in results]
        return [np.asarray(value) if np.isscalar(value) else value for value in results]

    def expect(self, node: Node, dtypes: Sequence[DType | None]) -> None:
        if self._custom_kernel(node):
            self._expected[node] = dtypes

    def declared_kind(self, node: Node) -> str | None:
        kernel = self._custom.find(node.domain, node.op_type, node.opset)
        return kernel.kind if kernel else None

    def _fully_specified(self, node: Node, inputs: Sequence[Value]) -> tuple[Node, Sequence[Value]]:
        """Make explicit whatever an engine would otherwise choose itself, or infer from a widened input type."""
        if node.operator == MATMUL_NBITS and node.attributes.get("accuracy_level") and not self._custom_kernel(node):
            if node not in self._in_full_precision:
                self._in_full_precision[node] = node.with_attributes(accuracy_level=0)
            return self._in_full_precision[node], inputs
        if node.operator == "Clip" and inputs and is_float(inputs[0]) and not self._custom_kernel(node):
            return with_limits(node, inputs)
        return node, inputs

    def _custom_kernel(self, node: Node) -> Kernel | None:
        kernel = self._custom.find(node.domain, node.op_type, node.opset)
        return kernel if kernel and kernel.reference else None

    def _from_user(self, kernel: Kernel, node: Node, inputs: Sequence[Value]) -> list[Value]:
        defined = self._types.output_dtypes(node, [type_key(value) for value in inputs])
        expected = self._expected.get(node, defined)
        dtypes = [other if dtype is None else dtype for dtype, other in zip(defined, expected, strict=True)]
        # In half precision the function would share a kernel's overflow. But only a known dtype can be rounded to.
        is_known = all(dtype is not None for name, dtype in zip(node.outputs, dtypes, strict=True) if name)
        given = _converted(node, inputs, HALF_FLOATS, as_float32) if is_known else inputs
        results = call_reference(kernel, node, given)
        return [retyped(result, dtype, inputs) for result, dtype in zip(results, dtypes, strict=True)]

    def _from_engines(self, node: Node, inputs: Sequence[Value], dtypes: Sequence[DType | None]) -> list[Value]:
        rejection = None
        types = [*dtypes, *(getattr(value, "dtype", None) for value in inputs)]
        if self._ort and not any(map(is_beyond_numpy, types)):
            try:
                return self._ort.run(node, inputs)
            except Unsupported:
                pass
            except MemoryError:
                raise
            except Exception as error:
                rejection = error  # it may only be one of onnxruntime's own limits
        try:
            require_valid_shapes(node, inputs)
            return self._from_numpy(node, inputs)
        except Exception as error:
            if rejection is None or _is_out_of_memory(error):
                raise
            raise InvalidNode(ort_failure(str(rejection)).detail) from error

    def _from_numpy(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        with suppress(Unsupported):
            return from_table("OVERRIDES", node, inputs)
        with suppress(Unsupported):
            return from_table("CORRECTIONS", node, inputs)
        try:
            return self._numpy.run(node, inputs)
        except (Unsupported, NotImplementedError, ImportError) as error:
            is_onnxruntimes = not self._ort and node.domain.startswith("com.microsoft")
            hint = " (that domain is onnxruntime's: pip install onnxruntime)" if is_onnxruntimes else ""
            raise Unsupported(f"the CPU reference has no {node.operator} at opset {node.opset}{hint}") from error


def _body_results(
    node: Node, exit: SubgraphOutput, inputs: Sequence[Value], compute: Callable[[Node, Sequence[Value]], list[Value]]
) -> list[Value]:
    """Pass a body's results on if its control dependencies are unchanged. Otherwise recompute the whole node."""
    results, control_deps = inputs[: len(node.outputs)], inputs[len(node.outputs) : len(node.inputs)]
    if all(map(same, control_deps, exit.decisions)):
        return list(results)
    return compute(exit.whole, inputs[len(node.inputs) :])


def _converted(
    node: Node,
    inputs: Sequence[Value],
    sources: Sequence[DType],
    cast: Callable[[Array], Array],
    tables: Sequence[int] = (),
) -> list[Value]:
    """Parameters such as Resize's scales keep their type, in which their rounding is defined."""
    kept = range(len(inputs)) if node.operator == "BitCast" else (*parameter_positions(node), *tables)
    return [
        cast(value) if is_float(value) and value.dtype in sources and at not in kept else value
        for at, value in enumerate(inputs)
    ]


@contextmanager
def _rejections() -> Iterator[None]:
    try:
        yield
    except (InvalidNode, Unsupported):
        raise
    except Exception as error:  # numpy and the engines reject a node with any exception they like
        text = str(error.__cause__ or error).strip() or type(error).__name__
        if _is_out_of_memory(error):
            raise HostOutOfMemory(f"this machine ran out of memory ({text})") from error
        raise InvalidNode(text) from error


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError)
