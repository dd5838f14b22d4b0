"""Processes that judge a decoding's steps while the provider runs the next ones.

With one token, a step's time goes into Python's work for each node, which threads cannot share.
"""

from concurrent.futures import Future
from itertools import chain

import numpy as np
import psutil

from gpuonnx.analysis.diff.playback import CapturedRun, CleanVerdicts, judge_captured
from gpuonnx.analysis.diff.threads import cores
from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.load import load_graph
from gpuonnx.graph.io.save import serialize
from gpuonnx.providers.registry import open_reference
from gpuonnx.runtime.plan import plan_nodes
from gpuonnx.runtime.process_pool import ProcessPool
from gpuonnx.runtime.provider.abilities import Feeds
from gpuonnx.runtime.run_setup import RunSetup
from gpuonnx.runtime.tensor_store.store import SpillConfig
from gpuonnx.session.decoding.step import UnjudgedRun, run_unjudged

_MIN_WORKERS, _MAX_WORKERS = 2, 8  # one is busy with the CPU's own decoding
_MIN_NODES, _MIN_STEPS = 100, 8  # less is done sooner than the processes start
_BASE_BYTES, _WEIGHT_COPIES = 200 << 20, 3  # of each process; the CPU packs the weights again
_MAX_BYTES, _MEMORY_SHARE = 4 << 30, 0.25  # of all processes
_MAX_WEIGHTS = 1 << 30  # they travel as one protobuf message


def worker_count(wanted: object, graph: Graph, steps: int) -> int:
    """The user's number, or as many as the cores and the memory allow, if they are worth their start."""
    if wanted is not None and (isinstance(wanted, bool) or not isinstance(wanted, int | np.integer) or wanted < 0):
        raise InputError(f"workers is {wanted!r}, but must be a number of processes, 0 or more.")
    if (weights := _weight_bytes(graph)) > _MAX_WEIGHTS:
        return 0
    if wanted is not None:
        return int(wanted)
    room = min(_MAX_BYTES, _MEMORY_SHARE * psutil.virtual_memory().available)
    most = min(_MAX_WORKERS, cores() - 1, int(room // (_BASE_BYTES + _WEIGHT_COPIES * weights)))
    return most if most >= _MIN_WORKERS and steps >= _MIN_STEPS and len(graph.nodes_by_path) >= _MIN_NODES else 0


def _weight_bytes(graph: Graph) -> int:
    assert graph.model
    initializers = (x.const_value for body in graph.model.graphs() for x in body.initializers.values())
    attributes = (x.value for node in graph.all_nodes() for x in (node.source or {}).values())
    return sum(getattr(tensor, "nbytes", 0) for tensor in chain(initializers, attributes))


class DecodeWorkers:
    """Each result is None if the worker could not give it."""

    def __init__(self, setup: RunSetup, count: int) -> None:
        assert setup.graph.model  # as it was loaded: its file may have changed since
        model = serialize(setup.graph.model).SerializeToString()
        self._pool = ProcessPool(count, _Worker, model, setup.on_cpu)
        self.close = self._pool.close

    def run_on_cpu(self, feeds: Feeds, names: list[str]) -> Future[UnjudgedRun | None]:
        return self._pool.submit(_Worker.run_on_cpu, feeds, names)

    def judge(self, run: CapturedRun) -> Future[CleanVerdicts | None]:
        return self._pool.submit(_Worker.judge, run)


class _Worker:
    def __init__(self, model: bytes, on_cpu: list[str]) -> None:
        graph, reference = load_graph(model), open_reference()
        spill = SpillConfig(float("inf"), None)  # only small steps come here
        self._setup = RunSetup(graph, plan_nodes(graph, on_cpu), reference, reference, spill, "", False)

    def run_on_cpu(self, feeds: Feeds, names: list[str]) -> UnjudgedRun | None:
        run = run_unjudged(self._setup, self._setup.reference, feeds, names, {})
        return None if run.failed else run

    def judge(self, run: CapturedRun) -> CleanVerdicts | None:
        return judge_captured(self._setup, run)
