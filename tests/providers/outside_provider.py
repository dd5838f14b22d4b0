"""A provider as another package would write it, from gpuonnx's public names alone."""

import numpy as np

import gpuonnx


class NumpyProvider(gpuonnx.Provider):
    """Three operators in numpy. With the option `leak`, its Relu lets a share of each negative value through."""

    device = "numpy"

    def __init__(self, options):
        super().__init__(options)
        leak = np.float32(options.provider_options.get("leak", 0))
        self._functions = {"Add": np.add, "MatMul": np.matmul, "Relu": lambda x: np.maximum(x, leak * x)}

    def execute(self, node, inputs, kernel_log):
        if node.op_type not in self._functions:
            raise gpuonnx.Unsupported(f"numpy has no {node.op_type} here")
        return [self._functions[node.op_type](*inputs)]
