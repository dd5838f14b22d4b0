"""Makes a table entry of a function that is written for float64 alone."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from gpuonnx.errors import Unsupported
from gpuonnx.graph.attributes.shapes import CONTRIB, require_one_float_type
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, is_float


@dataclass(frozen=True)
class InFloat64:
    """Widens the float inputs, and rounds each float64 result once."""

    function: Callable[..., Any]
    like: int = 0  # the input whose type the results have
    tables: tuple[int, ...] = ()  # inputs that may be huge: the function widens only the part that it reads
    widens: bool = True  # otherwise the function chooses its arithmetic by the types that it is given
    mixes_types: bool = False  # whether its float inputs may differ in type

    def __call__(self, node: Node, *inputs: Value, **attributes: Any) -> tuple[Value, ...]:
        try:
            _require_parameters(self.function, len(inputs), tuple(attributes))
        except TypeError as error:  # each release of onnxruntime adds inputs and attributes
            raise Unsupported(str(error)) from error
        wide = [
            x.astype(np.float64, copy=False) if self.widens and is_float(x) and at not in self.tables else x
            for at, x in enumerate(inputs)
        ]
        results = self.function(node, *wide, **attributes)
        results = results if isinstance(results, tuple) else (results,)
        if any(node.outputs[len(results) :]):
            raise Unsupported(f"only its first {len(results)} outputs are computed here")
        dtype = inputs[self.like].dtype
        floats = [x for x in inputs if is_float(x)]
        if floats and not self.mixes_types and all(x.dtype != np.float64 for x in floats):  # else some were widened
            require_one_float_type(*floats)
        if results[0].dtype == np.float64:
            require_one_float_type(inputs[self.like])
        rounded = [x if x is None else np.asarray(x, dtype if x.dtype == np.float64 else None, "C") for x in results]
        return (*rounded, *[None] * len(node.outputs))


@cache
def _require_parameters(function: Callable[..., Any], inputs: int, attributes: tuple[str, ...]) -> None:
    inspect.signature(function).bind(*range(1 + inputs), **dict.fromkeys(attributes))


def contrib(**functions: Callable[..., Any]) -> dict[str, InFloat64]:
    """A table of com.microsoft operators."""
    return {
        f"{CONTRIB}::{op_type}": function if isinstance(function, InFloat64) else InFloat64(function)
        for op_type, function in functions.items()
    }
