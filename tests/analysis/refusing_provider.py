"""An outside provider that computes on the CPU, and fails where the test's rule says so."""

import gpuonnx
from gpuonnx.providers.registry import open_reference


class RefusingProvider(gpuonnx.Provider):
    may_lower_float32 = False
    rule = None  # takes the node's attributes, its inputs and which of them are constant; true to refuse
    calls = 0

    def __init__(self, options):
        super().__init__(options)
        self._cpu, self.constants = open_reference(), {}

    def upload(self, name, value, constant):
        return self.constants.setdefault(name, value) if constant else value.copy()

    def execute(self, node, inputs, kernel_log):
        RefusingProvider.calls += 1
        constant = [name in self.constants for name in node.inputs]
        if RefusingProvider.rule(node.attributes, inputs, constant):
            raise RuntimeError("the parameter is incorrect")
        return self._cpu.execute(node, inputs)
