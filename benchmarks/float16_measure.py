"""Compares measures of a float16 conversion, on healthy and broken conversions of real models, on the CPU.

python benchmarks/float16_measure.py MODEL.onnx[,INPUTS.npz] ...

A healthy conversion keeps in float32 the nodes next to an activation that overflows. The broken ones are: every node
converted, where something overflows; one token lost halfway, as when a norm overflows; and a layer flushed to zero.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

import gpuonnx
from gpuonnx.analysis.numerics.metrics import relative_error
from gpuonnx.analysis.numerics.output_error import measure
from gpuonnx.fixes.float16.convert import Converter
from gpuonnx.fixes.float16.error import row_error
from gpuonnx.fixes.float16.ranges import ranges
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.graph.io.save import editable, graph_of
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.plan import plan_nodes
from gpuonnx.runtime.record import RunRecord

MEASURES: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "worst element": relative_error,
    "worst row": row_error,
    "whole tensor": lambda got, want: measure("", got, want).error,
}
Damage = Mapping[str, Callable[[np.ndarray], np.ndarray]]


def without_a_token(value: np.ndarray) -> np.ndarray:
    value = value.copy()
    value[0, value.shape[1] // 2] = 0
    return value


def conversions(record: RunRecord) -> Iterator[tuple[str, set[str], Damage]]:
    """A label, the nodes to convert, and the tensors to damage."""
    nodes = [step.node for step in record.steps if step.placement != "host"]
    too_large = {each.tensor for each in ranges(record) if each.kind == "activation" and 65504 < each.largest < 1e30}
    healthy = {node.name for node in nodes if too_large.isdisjoint(node.reads + node.outputs)}
    yield "healthy", healthy, {}
    if too_large:
        yield "overflow", {node.name for node in nodes}, {}
    normalized = [node.inputs[0] for node in nodes if node.op_type in ("LayerNormalization", "Pow")]
    if tokens := [name for name in normalized if record.value(name).shape[-1] == record.value(normalized[0]).shape[-1]]:
        yield "a token lost", healthy, {tokens[len(tokens) // 2]: without_a_token}
    layers = [
        node for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul") and record.is_constant(node.inputs[1])
    ]
    yield "a layer flushed", healthy, {layers[len(layers) // 2].outputs[0]: np.zeros_like}


def main() -> None:
    print(f"| model | conversion | {' | '.join(MEASURES)} |\n|{' --- |' * (2 + len(MEASURES))}")
    for argument in sys.argv[1:]:
        path, _, inputs = argument.partition(",")
        record = gpuonnx.Session(path, "cpu").trace(inputs or None)._record
        reference = Rerunner(record).reference
        converter = Converter(record, reference, np.float32, np.float16)
        for label, converted, damage in conversions(record):
            graph = graph_of(converter.convert(editable(record.graph), converted))
            executor = Executor(graph, plan_nodes(graph, ()), reference, reference, record.feeds)
            for step in executor:
                for name in damage.keys() & step.node.outputs:
                    executor.replace(name, damage[name](executor.value(name)))
            pairs = [(executor.value(name), record.value(name)) for name in graph.outputs]
            errors = (f"{max(each(*pair) for pair in pairs):.2g}" for each in MEASURES.values())
            print(f"| {Path(path).stem} | {label} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()
