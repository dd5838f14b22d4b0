"""The GPU memory of one run, and of a series of runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuonnx.analysis.profile.allocator_sim import side_by_side
from gpuonnx.analysis.profile.usage import Usage
from gpuonnx.errors import InputError
from gpuonnx.results.base import frame
from gpuonnx.runtime.profiling.data import Allocation, Measurement
from gpuonnx.text import count, printable, size_text, suggestion

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_COLUMNS = "tensor kind requested reserved birth death buffer reused node"


def require_lifetimes(runs: Sequence[Measurement]) -> None:
    if runs[0].is_compiled:
        raise InputError(f"Memory is not known on {runs[0].provider}, which reports none for what it compiles.")


class Memory:
    """The GPU buffers of one run, measured or under a simulated allocator. All sizes are in bytes."""

    def __init__(self, usage: Usage, names: Sequence[str]) -> None:
        self._usage, self._names = usage, names
        self.simulated = usage.simulated
        """Whether these figures come from a simulation, and not from the pool's own log."""
        self.peak_live = usage.peak_live
        """The most bytes that tensors need at once: no allocator can do with less."""
        self.peak_reserved = usage.peak_reserved
        """The most bytes held from the device at once, with rounding and idle buffers."""
        self.peak_node = names[usage.peak_position]
        """The node at which `peak_live` is reached."""
        self.hit_rate = usage.hit_rate
        """The share of run-time requests that the pool serves."""

    @cached_property
    def allocations(self) -> pd.DataFrame:
        """A row for each use of a buffer.

        Columns: `tensor`, `kind` (weight, input, activation, scratch or staging), `requested`, `reserved`, `birth`,
        `death`, `buffer`, `reused` and `node`. `birth` and `death` are row numbers of `Profile.nodes`; the row after
        the last is the reading of the outputs.
        """
        return frame(self._rows(self._usage.allocations), _COLUMNS)

    @cached_property
    def buckets(self) -> pd.DataFrame:
        """A row for each `size` of run-time buffer: `requests`, the pool's `hits` and `hit_rate`, and their `fill`."""
        return frame(self._usage.buckets(), "size requests hits hit_rate fill")

    def alive(self, node: str | None = None) -> pd.DataFrame:
        """The rows of `allocations` that are held during a node, or by default at the peak. Largest first."""
        return frame(self._rows(self._alive(node)), _COLUMNS)

    def _alive(self, node: str | None) -> list[Allocation]:
        if node is not None and node not in self._names:
            raise InputError(f"No node is called {node!r}.{suggestion(node, self._names)}")
        return self._usage.alive(None if node is None else self._names.index(node))

    def plot(self) -> Figure:
        """Live bytes, rounding waste and the idle pool along the run, with the peak marked."""
        from gpuonnx.viz.plots.memory import usage_figure

        return usage_figure(self._usage, self._names)

    def plot_lifetimes(self) -> Figure:
        """A row for each run-time buffer, with the tensors that it holds in turn."""
        from gpuonnx.viz.plots.memory import lifetime_figure

        return lifetime_figure(self._usage)

    def plot_alive(self, node: str | None = None) -> Figure:
        """The largest run-time tensors held during a node, or by default at the peak."""
        from gpuonnx.viz.plots.memory import alive_figure

        return alive_figure(self._alive(node), node or self.peak_node, self._usage.label)

    def plot_buckets(self) -> Figure:
        """The requests for each size of buffer, and how many the pool served."""
        from gpuonnx.viz.plots.memory import bucket_figure

        return bucket_figure(self._usage)

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain JSON types."""
        rows = {"allocations": self._rows(self._usage.allocations), "buckets": self._usage.buckets()}
        return self._usage.totals() | {"peak_node": self.peak_node} | rows

    def _rows(self, allocations: Iterable[Allocation]) -> list[dict[str, Any]]:
        own = _COLUMNS.split()[:-1]
        return [
            {name: getattr(held, name) for name in own}
            | {"node": "" if held.kind == "weight" else self._names[held.birth]}
            for held in allocations
        ]

    def __repr__(self) -> str:
        return printable(
            f"Memory, {self._usage.label}: at most {size_text(self.peak_live)} live, at {self.peak_node!r}, and "
            f"{size_text(self.peak_reserved)} reserved; the pool serves {self.hit_rate:.0%} of requests."
        )


class Growth:
    """GPU memory over a series of runs on one pool, which starts empty."""

    def __init__(self, runs: Sequence[Measurement]) -> None:
        require_lifetimes(runs)
        self._runs = runs
        self._policies = side_by_side(runs)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each policy and run. `created` counts new buffers, and `idle` the bytes left in the pool."""
        rows = [
            {"run": at, **usage.totals(), "idle": usage.idle_after, "inputs": ", ".join(run.inputs.values())}
            for series in self._policies
            for at, (usage, run) in enumerate(zip(series, self._runs, strict=True))
        ]
        return frame(rows, "run policy simulated peak_live peak_reserved idle created hit_rate inputs")

    def plot(self) -> Figure:
        """The peak reserved in each run under each policy, above the peak of live bytes."""
        from gpuonnx.viz.plots.memory import growth_figure

        return growth_figure(self._policies)

    def __repr__(self) -> str:
        lines = [
            f"  {series[0].label}: {size_text(series[0].peak_reserved)} in the first, "
            f"{size_text(series[-1].peak_reserved)} in the last"
            for series in self._policies
        ]
        return "\n".join([f"Peak GPU memory reserved over {count(len(self._runs), 'run')}:", *lines])
