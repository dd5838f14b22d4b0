"""Calls the numpy function that a user has given a kernel."""

from collections.abc import Sequence

import numpy as np

from gpuonnx.errors import Cause, InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import FLOATS, Array, DType, Value, is_float
from gpuonnx.runtime.provider.kernel import Kernel


class BrokenReference(InvalidNode):
    """The function fails. This is not treated as a missing reference, which would let a diff pass."""

    cause = Cause.BROKEN_REFERENCE

    def __init__(self, what: str) -> None:
        super().__init__(f"the kernel's reference function {what}")


def call_reference(kernel: Kernel, node: Node, inputs: Sequence[Value]) -> list[Array]:
    assert kernel.reference
    copies = [value.copy() if isinstance(value, np.ndarray) else value for value in inputs[: len(node.inputs)]]
    try:
        returned = kernel.reference(*copies, **kernel.reference_keywords(node.attributes, node.opset))
    except (InvalidNode, Unsupported, MemoryError):
        raise
    except Exception as error:
        raise BrokenReference(f"raised {type(error).__name__}: {error}") from error
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(results) < len(node.outputs):
        raise BrokenReference(f"returns {len(results)} of {len(node.outputs)} outputs")
    for at, (name, value) in enumerate(zip(node.outputs, results, strict=False)):
        if name and value is None:
            raise BrokenReference(f"returns None as output {at}")
    return [np.asarray(value) for value in results[: len(node.outputs)]]


def retyped(result: Array, dtype: DType | None, inputs: Sequence[Value]) -> Array:
    """Undo numpy's type promotion, which is not the kernel's fault. `dtype` is the output's, if known."""
    if dtype is not None and _kind(dtype) == _kind(result.dtype):
        return result.astype(dtype, copy=False)
    if result.dtype != np.float64:
        return result
    floats = [value.dtype for value in inputs if is_float(value)]
    return result.astype(max(floats, key=lambda given: given.itemsize, default=np.dtype(np.float32)), copy=False)


def _kind(dtype: DType) -> str:
    return "f" if dtype in FLOATS else dtype.kind.replace("u", "i")
