"""Runs one-node models on onnxruntime or onnx.reference, preparing each kind of node once."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from gpuonnx.errors import Cause, Unsupported
from gpuonnx.graph.extract import input_names, one_node_model
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import GATHER_OPS
from gpuonnx.graph.schema import oldest_equal_opset
from gpuonnx.graph.values import Value, type_key
from gpuonnx.providers.ort_errors import ort_failure
from gpuonnx.providers.ort_import import import_onnxruntime

Runner = Callable[[dict[str, Value]], Sequence[Value]]

_FATAL_ONLY = 4  # failures are reported in our own words, not logged to the terminal
_LARGE_BYTES, _THREADS = 2 << 20, 4  # a diff waits for the reference run, which is one chain of nodes


class Engine:
    def __init__(self, label: str, prepare: Callable[[Node, Sequence[Any], bool], Runner]) -> None:
        """`prepare` takes a node, its inputs' types, and whether those inputs are large."""
        self.label = label
        self._prepare = prepare
        self._prepared: dict[Hashable, tuple[Runner, list[str]] | str] = {}

    def run(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """Raises Unsupported if the engine does not implement the node, and the engine's own error if it rejects it."""
        types = tuple(map(type_key, inputs))
        is_large = sum(getattr(value, "nbytes", 0) for value in inputs) >= _LARGE_BYTES
        key = node.signature, types, is_large
        if key not in self._prepared:
            try:
                self._prepared[key] = self._prepare(node, types, is_large), input_names(node)
            except MemoryError:
                raise
            except Exception as error:  # neither engine has one type for "not implemented"
                self._prepared[key] = str(error)
        prepared = self._prepared[key]
        if isinstance(prepared, str):
            raise Unsupported(prepared)
        runner, names = prepared
        results = iter(runner({name: value for name, value in zip(names, inputs, strict=True) if name}))
        return [next(results) if name else None for name in node.outputs]


def onnxruntime_engine(libraries: Sequence[str] = ()) -> Engine | None:
    """Uses whichever onnxruntime build is installed."""
    try:
        ort = import_onnxruntime()
    except ImportError:
        return None
    return Engine(f"onnxruntime {ort.__version__}", partial(_ort_runner, ort, libraries))


def _ort_runner(ort: ModuleType, libraries: Sequence[str], node: Node, types: Sequence[Any], is_large: bool) -> Runner:
    model = one_node_model(node, types, oldest_equal_opset(node))
    return cpu_session(ort, model, libraries, _THREADS if is_large else 1)


def cpu_session(
    ort: ModuleType,
    model: onnx.ModelProto,
    libraries: Sequence[str] = (),
    threads: int = 1,
    weights: Mapping[str, Value] = {},
) -> Runner:
    """`weights` holds the data of the model's external initializers."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    # A model needs a hundred of these sessions, and each would keep its own threads and arena.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False
    for library in libraries:
        options.register_custom_ops_library(library)
    run_options = ort.RunOptions()
    run_options.log_severity_level = _FATAL_ONLY
    values = list(map(ort.OrtValue.ortvalue_from_numpy, weights.values()))
    if values:
        options.add_external_initializers(list(weights), values)
    with _memory_errors():
        session = ort.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    session.gpuonnx_weights = values  # some versions keep using their memory

    def run(feeds: dict[str, Value]) -> list[Value]:
        with _memory_errors():
            return list(session.run(None, feeds, run_options))

    return run


@contextmanager
def _memory_errors() -> Iterator[None]:
    """onnxruntime reports a failed allocation as it does an invalid node."""
    try:
        yield
    except Exception as error:
        if (failure := ort_failure(str(error))).cause == Cause.OUT_OF_MEMORY:
            raise MemoryError(failure.detail) from error
        raise


def numpy_engine() -> Engine:
    return Engine(f"onnx.reference {onnx.__version__}", _numpy_runner)


def _numpy_runner(node: Node, types: Sequence[Any], is_large: bool) -> Runner:
    from onnx.reference import ReferenceEvaluator  # slow to import, and often never needed

    evaluator = ReferenceEvaluator(one_node_model(node, types))
    lock = threading.Lock()  # its operators keep state

    def run(feeds: dict[str, Value]) -> list[Value]:
        if node.operator not in GATHER_OPS:  # some of its operators write to their inputs
            feeds = {name: value.copy() if hasattr(value, "copy") else value for name, value in feeds.items()}
        with lock:
            return [np.asarray(value) if np.isscalar(value) else value for value in evaluator.run(None, feeds)]

    return run
