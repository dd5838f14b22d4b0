"""Scales down generated inputs whose values make the model's tensors large.

A speech model predicts durations from a style vector. Standard normal values are far outside what it was trained on,
and give twenty times the audio of a real style, and so twenty times the work.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from gpuonnx.graph.graph import Graph, leading_to
from gpuonnx.graph.op_traits import GENERATORS, SHAPE_OPS, parameter_positions
from gpuonnx.graph.values import Array, is_float
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.plan import plan_nodes
from gpuonnx.runtime.provider.reference import Reference

_SCALES = (0.1, 0.01)
_SMALL = 64  # a size that is not worth reducing
_MAX_SETTINGS = 4  # an input of so few values holds settings, such as a speed


def with_modest_sizes(graph: Graph, feeds: dict[str, Array], reference: Reference) -> dict[str, Array]:
    """Each float input that decides a size gets ten times smaller, for as long as that halves the size."""
    for name, value in feeds.items():
        is_data = is_float(value) and value.size > _MAX_SETTINGS and "mask" not in name.lower()
        if not (sizes := is_data and _sizes_decided_by(graph, name)):
            continue
        size = _largest(graph, feeds, sizes, reference)
        for scale in _SCALES:
            if size <= _SMALL:
                break
            scaled = feeds | {name: (value * scale).astype(value.dtype)}
            if not 0 < (smaller := _largest(graph, scaled, sizes, reference)) <= size / 2:
                break
            feeds, size = scaled, smaller
    return feeds


def _sizes_decided_by(graph: Graph, name: str) -> list[str]:
    """The tensors computed from this one's values that set a size or a trip count, and that follow no other such."""
    reached, beyond, sizes = {name}, set[str](), []
    for node in graph.nodes:
        if not beyond.isdisjoint(node.reads):
            beyond.update(filter(None, node.outputs))
        elif node.operator not in SHAPE_OPS and not reached.isdisjoint(node.reads):
            positions = parameter_positions(node) if node.operator in (*GENERATORS, "Loop") else ()
            own = [read for at, read in enumerate(node.inputs) if at in positions and read in reached]
            sizes += own
            (beyond if own else reached).update(filter(None, node.outputs))
    return sizes


def _largest(graph: Graph, feeds: Mapping[str, Array], sizes: Sequence[str], reference: Reference) -> float:
    """The most elements that one of the sizes asks for. Only the nodes before them are run, on the CPU."""
    needed = set(leading_to(graph.nodes, sizes))
    plan = [planned for planned in plan_nodes(graph, ()) if planned.node in needed]
    executor = Executor(graph, plan, reference, reference, feeds)
    executor.kept.update(sizes)
    with np.errstate(all="ignore"):
        if any(step.failed for step in executor):
            return 0
        asked = [np.abs(np.asarray(executor.value(name), np.float64)) for name in sizes]
        return max(
            float(np.nan_to_num(each[each != 0].prod() * each.any(), nan=np.inf, posinf=np.inf)) for each in asked
        )
