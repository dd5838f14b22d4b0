"""Runs an operator that has no kernel as its ONNX function body, within its one node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias, cast

import numpy as np
from onnx import TensorProto, helper

from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.extract import input_names, one_node_model
from gpuonnx.graph.functions import function_body
from gpuonnx.graph.node import BaseGraph, Node
from gpuonnx.graph.op_traits import GENERATORS, SHAPE_OPS, is_random, parameter_positions
from gpuonnx.graph.schema import TypeChecker, require_valid_shapes
from gpuonnx.graph.values import HALF_FLOATS, Array, DType, dtype_of
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.runtime.provider.kernel import Kernel

# An array depends only on constants, shapes and parameters. Anything that depends on the data is a Tensor.
_Value: TypeAlias = Tensor | Array | None
RunNode: TypeAlias = Callable[[Node, Sequence[Tensor | None]], list[Tensor]]

_TYPES = TypeChecker()


def function_kernel(node: Node, run_node: RunNode) -> Kernel:
    """A kernel for this one node. `run_node` runs a node of the body on the GPU."""
    return Kernel(node.domain, node.op_type, node.opset, lambda ctx, *inputs, **_: _run(ctx, run_node, node, inputs))


def _run(ctx: Context, run_node: RunNode, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Half precision is computed in float32 and rounded once, since the node is judged as a whole."""
    if node.captures:
        raise Unsupported(f"a subgraph reads the outer tensor {node.captures[0]!r}, which a function body cannot")
    require_valid_shapes(node, inputs)
    inferred = _TYPES.output_dtypes(node, [tensor and tensor.dtype for tensor in inputs])
    # ONNX infers no types for a node with subgraphs. FlexAttention's result has its first input's.
    dtypes = [cast(Tensor, inputs[0]).dtype if dtype is None else dtype for dtype in inferred]
    body = _Body(ctx, run_node, node.op_type, dtypes)
    arguments = [
        ctx.read(tensor) if tensor and at in parameter_positions(node) else body.widened(tensor)
        for at, tensor in enumerate(inputs)
    ]
    graph = function_body(node, arguments)
    names = [declared.name for declared in graph.inputs]
    results = iter(body.run(graph, dict.fromkeys(names) | dict(zip(names, arguments, strict=False))))
    return [
        body.converted(next(results), dtype) if name else ctx.empty([0], np.float32)
        for name, dtype in zip(node.outputs, dtypes, strict=True)
    ]


@dataclass(frozen=True)
class _Body:
    ctx: Context
    run_node: RunNode
    op_type: str
    output_dtypes: Sequence[DType]

    def run(self, graph: BaseGraph, given: dict[str, _Value]) -> list[_Value]:
        live = {"": None, **graph.weights, **given}
        for node in graph.nodes:
            try:
                results = self._results(node, live)
            except (InvalidNode, Unsupported) as error:
                # Bodies also fail on some valid nodes, such as empty ones, so the CPU decides whether it is valid.
                raise Unsupported(f"{node.op_type} in the function body of {self.op_type}: {error}") from error
            live |= {name: self.widened(value) for name, value in zip(node.outputs, results, strict=True) if name}
            for name in set(node.reads) - {"", *graph.outputs}:
                if graph.consumers[name][-1] is node:
                    del live[name]
        return [live[name] for name in graph.outputs]

    def _results(self, node: Node, live: dict[str, _Value]) -> Sequence[_Value]:
        inputs = [live[name] for name in node.inputs]
        if is_random(node):
            raise Unsupported("it draws random numbers")
        if node.operator == "If":
            branch = "then_branch" if self.ctx.read(self.tensor(inputs[0])).item() else "else_branch"
            return self.run(node.bodies[branch], {name: live[name] for name in node.captures})
        if node.operator == "Cast" and (to := dtype_of(node.attributes["to"])) in HALF_FLOATS:
            if to not in self.output_dtypes:
                raise Unsupported(f"it rounds to {to.name} on the way, which its result's type does not allow for")
            node = node.with_attributes(to=TensorProto.FLOAT)
        if node.operator in SHAPE_OPS:
            inputs = [np.broadcast_to(False, self.tensor(inputs[0]).shape)]
        if node.operator in GENERATORS or node.bodies or any(isinstance(value, Tensor) for value in inputs):
            return self.run_node(node, [None if value is None else self.tensor(value) for value in inputs])
        return _on_host(node, inputs)

    def tensor(self, value: _Value) -> Tensor:
        return value if isinstance(value, Tensor) else self.ctx.tensor(np.asarray(value))

    def converted(self, value: _Value, dtype: DType) -> Tensor:
        tensor = self.tensor(value)
        if tensor.dtype != dtype:
            tensor = self.ctx.op("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(dtype))
        return tensor

    def widened(self, value: _Value) -> _Value:
        if value is None or value.dtype not in HALF_FLOATS:
            return value
        return self.converted(value, np.dtype(np.float32)) if isinstance(value, Tensor) else value.astype(np.float32)


def _on_host(node: Node, inputs: Sequence[_Value]) -> list[Array]:
    try:
        evaluator, names = _evaluator(node, tuple(None if value is None else value.dtype for value in inputs))
        with np.errstate(all="ignore"):
            results = evaluator.run(None, {name: value for name, value in zip(names, inputs, strict=True) if name})
    except Exception as error:  # numpy rejects a node with any exception it likes
        raise Unsupported(str(error)) from error
    return [np.asarray(result) for result in results]


@lru_cache(maxsize=4096)
def _evaluator(node: Node, dtypes: tuple[DType | None, ...]) -> tuple[Any, list[str]]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and often never needed

    return ReferenceEvaluator(one_node_model(node, dtypes)), input_names(node)
