"""Reads a large model while the device opens: each takes about a second."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.load import ModelSource, load_graph

_LARGE = 16 << 20  # bytes


@contextmanager
def loading(source: ModelSource) -> Iterator[Callable[[], Graph]]:
    """Gives a function that returns the graph. A fault of the model is raised in place of any other."""
    if not _is_large_file(source):
        graph = load_graph(source)
        yield lambda: graph
        return
    with ThreadPoolExecutor(1, "gpuonnx-load") as pool:
        future = pool.submit(load_graph, source)
        try:
            yield future.result
        except Exception:
            future.result()
            raise


def _is_large_file(source: ModelSource) -> bool:
    with suppress(OSError, ValueError):
        return isinstance(source, str | os.PathLike) and Path(source).stat().st_size >= _LARGE
    return False
