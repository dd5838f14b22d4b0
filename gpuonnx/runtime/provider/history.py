"""The earlier runs of a reused session, kept to reproduce faults that depend on its state."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

from gpuonnx.graph.values import Value, same

_MAX_RUNS, _MAX_BYTES = 16, 32 << 20


@dataclass(frozen=True, eq=False)
class PastRun:
    label: str  # such as "sample 0"
    feeds: Mapping[str, Value]

    @property
    def nbytes(self) -> int:
        return sum(getattr(value, "nbytes", 0) for value in self.feeds.values())

    def has(self, feeds: Mapping[str, Value]) -> bool:
        return self.feeds.keys() == feeds.keys() and all(same(self.feeds[name], feeds[name]) for name in feeds)


class History:
    """The first runs and the latest, in order. A session's state is most often set by its first."""

    def __init__(self) -> None:
        self.runs: list[PastRun] = []

    def add(self, label: str, feeds: Mapping[str, Value]) -> None:
        is_known = any(past.has(feeds) for past in self.runs)
        if is_known or PastRun(label, feeds).nbytes > _MAX_BYTES:
            return
        self.runs.append(PastRun(label, copy.deepcopy(dict(feeds))))
        while len(self.runs) > _MAX_RUNS or sum(past.nbytes for past in self.runs) > _MAX_BYTES:
            del self.runs[len(self.runs) // 2]
