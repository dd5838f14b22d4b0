"""Runs the standard operator that one of onnxruntime's is defined by."""

from contextlib import suppress
from typing import Any

import numpy as np

from gpuonnx.errors import Unsupported
from gpuonnx.graph.functions import call_node
from gpuonnx.graph.schema import require_valid_shapes
from gpuonnx.graph.values import Array
from gpuonnx.providers.cpu.engines import numpy_engine
from gpuonnx.providers.cpu.ops import from_table


def standard(op_type: str, *inputs: Array | None, opset: int = 17, **attributes: Any) -> Array:
    """Its first output, without onnxruntime."""
    node = call_node("", op_type, opset, [x is not None for x in inputs], 1, attributes)
    require_valid_shapes(node, inputs)
    with suppress(Unsupported):
        return np.asarray(from_table("OVERRIDES", node, inputs)[0])
    with suppress(Unsupported):
        return np.asarray(from_table("CORRECTIONS", node, inputs)[0])
    return np.asarray(numpy_engine().run(node, inputs)[0])
