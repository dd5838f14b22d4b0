"""The nodes of a float16 model that must compute in float32 for nothing to overflow."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.fixes.float16.convert import Converter
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.save import editable, graph_of
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, is_float
from gpuonnx.runtime.record import RunRecord


class NoWorkaround(Exception):
    """The argument says why, as a clause."""


def overflow_region(
    graph: Graph,
    samples: Sequence[Mapping[str, Value]],
    seeds: Sequence[Node],
    converter: Converter,
    rerunner: Rerunner,
) -> list[str]:
    """Each overflowing node, and those after it until the values fit again. One overflow may hide the next."""

    def widened(names: Collection[str]) -> Graph:
        return graph_of(converter.convert(editable(graph), names))

    all_wide = widened(graph.nodes_by_name)
    too_large = {name for feeds in samples for name in _too_large(rerunner.record(all_wide, feeds))}
    region: set[str] = set()
    while seeds:
        for seed in seeds:
            if seed.name in region or not converter.can_convert(seed):
                raise NoWorkaround(_obstacle(seed, graph))
        region.update(seed.name for seed in seeds)
        for node in graph.nodes:
            sources = (graph.producers[name] for name in too_large.intersection(node.reads) if name in graph.producers)
            if any(source.name in region for source in sources) and converter.can_convert(node):
                region.add(node.name)
        fixed = widened(region)
        seeds = [node for feeds in samples for node in _overflowing(fixed, feeds, rerunner)]
    return [node.name for node in graph.nodes if node.name in region]


def _too_large(record: RunRecord) -> list[str]:
    def is_too_large(value: Value) -> bool:
        return is_float(value) and bool((np.isinf(value.astype(np.float16)) & np.isfinite(value)).any())

    return [name for name in record.tensors if is_too_large(record.tensors[name])]


def _overflowing(graph: Graph, feeds: Mapping[str, Value], rerunner: Rerunner) -> list[Node]:
    executor, record = rerunner.start_on_cpu(graph, feeds)
    judge = Judge(record, rerunner.reference, Tolerance())
    for step in executor:
        judge.observe(step)
    return [done.step.node for done in judge.conclude() if done.verdict == "overflow"]


def _obstacle(node: Node, graph: Graph) -> str:
    if graph.is_inner(node.name):
        return f"{node.name!r} overflows inside a subgraph or a function, and those are not converted"
    if node.name in graph.nodes_by_name:
        return f"{node.name!r} overflows, and float32 does not fix it"
    if node.outputs[0] in graph.outputs:
        return f"the output {node.outputs[0]!r} is itself too large for float16, so its type must change"
    return f"{node.inputs[0]!r} is too large for float16, and is read by a node that cannot be converted"
