"""The kernels and copies that ran on the GPU, and the nodes and transfers that they belong to."""

import bisect
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuonnx.runtime.profiling.data import TimedPass, Transfer
from gpuonnx.runtime.provider.kernel_log import Pass

_ROUNDING = 2e-6  # onnxruntime rounds an event's start and its length down to microseconds


class GpuWork(NamedTuple):
    """Times are in seconds, on the clock of onnxruntime's profile."""

    launched: float  # on the host
    start: float
    seconds: float
    kind: str  # kernel, memset, memcpy (within the GPU), upload or download
    nbytes: int
    name: str = ""
    grid: tuple[int, ...] = ()

    @property
    def is_transfer(self) -> bool:
        return self.kind in ("upload", "download")

    def timed_pass(self, op_type: str, origin: float) -> TimedPass:
        work = Pass(op_type, None, self.grid, {}, {})
        return TimedPass(work, self.start - origin, self.seconds, kernel_name(self.name) or self.kind)


class Launches:
    """Work runs long after its launch, so only the time of the launch tells whose it is."""

    def __init__(self, work: Iterable[GpuWork]) -> None:
        self._left = sorted(work)

    def take(self, start: float, seconds: float) -> list[GpuWork]:
        """What was launched in this time, and has not been taken."""
        first, last = (bisect.bisect(self._left, (edge,)) for edge in (start, start + seconds + _ROUNDING))
        taken, self._left[first:last] = self._left[first:last], []
        return taken


def timed_transfers(transfers: Sequence[Transfer], copies: Sequence[GpuWork], origin: float) -> list[Transfer]:
    """A copy names no tensor, so each transfer gets the next one of its direction and size."""
    waiting: dict[tuple[str, int], deque[GpuWork]] = defaultdict(deque)
    for copy in copies:
        waiting[copy.kind, copy.nbytes].append(copy)

    def timed(transfer: Transfer) -> Transfer:
        if not (alike := waiting[transfer.direction, transfer.nbytes]):
            return transfer if transfer.nbytes else replace(transfer, seconds=0.0)
        copy = alike.popleft()
        return replace(transfer, start=copy.start - origin, seconds=copy.seconds)

    return list(map(timed, transfers))


def kernel_name(symbol: str) -> str:
    """A C++ kernel's name without its namespaces and template arguments."""
    name, rest, before = symbol, symbol, r"_ZN?L?"
    while length := re.match(rf"{before}(\d+)", rest):
        end = length.end() + int(length[1])
        name, rest = rest[length.end() : end], rest[end:]
        if re.fullmatch(r"Kernel\d?", name):  # CUTLASS has one template, whose argument names the kernel
            before = "I"
        elif symbol.startswith("_ZN") and before != "I":
            before = "L?"
        else:
            break
    return name
