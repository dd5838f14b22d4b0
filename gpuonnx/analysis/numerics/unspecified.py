"""Results that an operator's specification leaves open, such as attention's for padding."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpuonnx.analysis.numerics.operators.table import facts_of
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value, describe
from gpuonnx.runtime.record import RunRecord


def open_elements(node: Node, record: RunRecord, right: Mapping[str, Value]) -> dict[str, Array]:
    """Masks of the node's recorded outputs, by name. `right` has its results on the CPU, for their shapes."""
    unspecified, names = facts_of(node).unspecified, [name for name in node.outputs if name]
    if unspecified is None or not all(name in right and record.has(name) for name in names):
        return {}
    if not all(map(record.has, node.reads)) or any(np.shape(record.value(n)) != np.shape(right[n]) for n in names):
        return {}
    masks = unspecified(node, _values(record, node.reads), _values(record, node.outputs))
    return {node.outputs[at]: mask for at, mask in masks.items()}


def with_providers_choices(node: Node, results: Mapping[str, Value], record: RunRecord) -> dict[str, Value]:
    """The results, with the recorded values wherever any value is right. NaN that could spread is not taken over."""
    chosen = dict(results)
    for name, mask in open_elements(node, record, results).items():
        got, is_unread = record.value(name), name in record.graph.outputs and not record.graph.consumers.get(name)
        chosen[name] = np.where(mask & (np.isfinite(got) | is_unread), got.astype(results[name].dtype), results[name])
    return chosen


def with_recorded_choices(results: Mapping[str, Value], record: RunRecord) -> dict[str, Value]:
    """Another run's results, with the recorded values wherever any value is right, such as uninitialized memory."""
    chosen, other_run = dict(results), record.with_values(results)
    for node in {record.graph.producers[name] for name in results if name in record.graph.producers}:
        for name, mask in open_elements(node, other_run, record.tensors).items():
            if name in results and describe(results[name]) == describe(record.value(name)):
                chosen[name] = np.where(mask, record.value(name), results[name])
    return chosen


def _values(record: RunRecord, names: Sequence[str]) -> list[Value]:
    return [record.value(name) for name in names]
