"""Replaces tensors during a run, through `patch` or in the stepper."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.values import Value, describe
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.record import NodeRecord
from gpuonnx.text import suggestion

Patch = Mapping[str, Callable[[Any], Any]]


def check_patch(graph: Graph, patch: Patch) -> None:
    if not isinstance(patch, Mapping):
        raise InputError(f"patch must map tensor names to functions, and not be {type(patch).__name__}.")
    for name, function in patch.items():
        if name not in graph.producers and not graph.is_inner(name):
            node = next((node for node in graph.nodes if node.name == name and node.outputs), None)
            hint = f" That is a node; its output is {node.outputs[0]!r}." if node else suggestion(name, graph.producers)
            raise InputError(f"patch names {name!r}, but no node produces a tensor of that name.{hint}")
        graph.require_name(name)
        if not callable(function):
            raise InputError(f"The patch for {name!r} must be a function from an array to an array.")


def apply_patch(executor: Executor, step: NodeRecord, patch: Patch) -> None:
    names = [name for name in step.node.outputs if name in patch and executor.has(name)]
    for name in names:
        value = executor.value(name)
        try:
            patched = patch[name](value.copy() if hasattr(value, "copy") else value)
            if isinstance(value, np.ndarray) and patched is not None:
                patched = np.array(patched, order="C")
        except Exception as error:
            raise InputError(f"The patch for {name!r} raised {type(error).__name__}: {error}") from error
        if patched is None and value is not None:
            raise InputError(f"The patch for {name!r} returned None, but must return the new value.")
        executor.replace(name, patched)
    step.patched = tuple(names)


def replacement(old: Value, value: Value, name: str) -> Value:
    """A private copy of `value`. For a tensor it has the old dtype, and a single number fills the old shape."""
    if not isinstance(old, np.ndarray):
        return copy.deepcopy(value)
    try:
        given = np.asarray(value)
        with np.errstate(all="ignore"):
            new = np.array(np.broadcast_to(given, old.shape) if given.ndim == 0 else given, old.dtype, order="C")
        if value is None or (old.dtype.kind in "biu" and not (new == given).all()):
            raise ValueError(f"{old.dtype.name} cannot represent these values")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The tensor {name!r}, {describe(old)}, cannot be replaced with that: {error}") from error
    return new
