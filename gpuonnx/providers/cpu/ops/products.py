"""Matrix products that an engine gets wrong."""

import numpy as np

from gpuonnx.errors import Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import require_valid_shapes
from gpuonnx.graph.values import Array


def _integer_gemm(
    node: Node,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 1,
) -> Array:
    """onnx.reference scales in floats, which neither wrap nor hold 64 bits."""
    if a.dtype.kind not in "iu" or not all(float(factor).is_integer() for factor in (alpha, beta)):
        raise Unsupported("only integers with whole factors are multiplied here")
    require_valid_shapes(node, [a, b, c][: len(node.inputs)])
    y = (a.swapaxes(-1, -2) if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    factors = np.array([alpha, beta]).astype(np.int64).astype(a.dtype)
    return np.asarray(factors[0] * y + (0 if c is None else factors[1] * np.broadcast_to(c, y.shape)))


def _empty_einsum(node: Node, *operands: Array, equation: str) -> Array:
    """onnxruntime divides by the size of an empty axis, which kills the process."""
    if all(operand.size for operand in operands):
        raise Unsupported("only empty operands are contracted here")
    return np.zeros(np.einsum(equation, *(np.zeros(x.shape, np.int8) for x in operands)).shape, operands[0].dtype)


def _grouped_matmul(
    node: Node, x: Array, weights: Array, group_indices: Array, bias: Array | None = None, *, transB: int
) -> Array:
    """onnx.reference runs the function body, which copies a weight matrix for every token."""
    require_valid_shapes(node, [x, weights, group_indices, bias][: len(node.inputs)])
    matrices = weights.swapaxes(1, 2) if transB else weights
    y = np.empty((*group_indices.shape, matrices.shape[2]), x.dtype)
    for group in np.unique(group_indices):
        if not 0 <= group < len(weights):
            raise ValueError(f"group_indices holds {group}, but must be in [0, {len(weights) - 1}]")
        tokens, selections = np.nonzero(group_indices == group)
        y[tokens, selections] = x[tokens] @ matrices[group] + (0 if bias is None else bias[group])
    return y


OVERRIDES = {"Einsum": _empty_einsum, "Gemm": _integer_gemm}
CORRECTIONS = {"GroupedMatMul": _grouped_matmul}
