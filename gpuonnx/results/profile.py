"""Where each node ran, where the GPU memory went, and what took the time."""

from __future__ import annotations

import json
import math
import os
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuonnx.analysis.profile.allocator_sim import side_by_side, usages
from gpuonnx.analysis.profile.partitions import TIMES, Breakdown, compiled_sentence, copies_text, fallback_sentence
from gpuonnx.analysis.profile.timeline import chrome_trace
from gpuonnx.atomic import replacing
from gpuonnx.errors import InputError
from gpuonnx.files_in_use import HTML_PAGE, FilesInUse
from gpuonnx.results.base import frame
from gpuonnx.results.memory import Memory, require_lifetimes
from gpuonnx.runtime.profiling.data import ArenaPeak, Measurement
from gpuonnx.text import count, printable, size_text, time_text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from gpuonnx.viz.widgets.explorer import Explorer
    from gpuonnx.viz.widgets.profile import ProfileView

_TIMES = " ".join(TIMES)
_TABLES = ("nodes", "partitions", "transfers", "fallbacks", "passes", "scratch")
_MAX_FALLBACKS = 5
_MAX_COMPILED = 3


class Profile:
    """One run's partitions, memory and time.

    The times are `gpu_ms` (a node's passes or kernels), `cpu_ms` (the host's work, without waiting),
    `transfer_ms` (its copies) and `compile_ms` (its shaders, in the warm-up run). One that is not known is NaN.
    """

    def __init__(self, run: Measurement, files: FilesInUse) -> None:
        self._run, self._files = run, files
        self._parts = Breakdown(run)
        self.notes = tuple(run.notes)
        """Caveats on the figures."""
        self.arena = run.arena
        """The measured peak of ONNX Runtime's arena, in bytes: `in_use` and `reserved`. None if it reports none."""

    @cached_property
    def nodes(self) -> pd.DataFrame:
        """A row for each node, in running order.

        Columns: `node`, `op_type`, `placement`, `reason` (why it is on the CPU), `partition`, the times, `passes`,
        `scratch_bytes` and `ran_as` (the fused or rewritten node that does its work).
        """
        columns = f"node op_type placement reason partition {_TIMES} passes scratch_bytes ran_as"
        return frame(self._parts.nodes, columns, partition="Int64")

    @cached_property
    def partitions(self) -> pd.DataFrame:
        """Consecutive nodes on the GPU or the CPU: `partition`, `placement`, `nodes`, `first`, `last`, the times.

        A partition that the provider compiles also has `call_ms`, the host's time in its call, and `output_bytes`.
        """
        columns = f"partition placement nodes first last {_TIMES} call_ms output_bytes"
        return frame(self._parts.partitions, columns, output_bytes="Int64")

    @cached_property
    def transfers(self) -> pd.DataFrame:
        """Each copy between host and GPU, except of weights, which are uploaded once for all runs.

        Columns: `tensor`, `direction`, `bytes`, `ms`, `node`, `cause` (input, output, fallback, or parameter for a
        shape, index or setting that is on the host) and `fallback` (the node on the CPU that caused it).
        """
        return frame(self._parts.transfers, "tensor direction bytes ms node cause fallback")

    @cached_property
    def fallbacks(self) -> pd.DataFrame:
        """The nodes on the CPU, by `op_type` and `reason`, costliest first.

        The other columns are `nodes`, `copies`, `bytes`, `transfer_ms`, `cpu_ms` and the `first` node's name.
        """
        return frame(self._parts.fallbacks, "op_type nodes copies bytes transfer_ms cpu_ms reason first")

    @cached_property
    def passes(self) -> pd.DataFrame:
        """A row for each dispatch: `node`, `pass`, `op_type`, `workgroups`, `gpu_ms`, `reads` and `writes`.

        On CUDA, `kernel` is the kernel's name and `workgroups` its grid.
        """
        return frame(self._parts.passes, "node pass op_type workgroups gpu_ms reads writes kernel")

    @cached_property
    def scratch(self) -> pd.DataFrame:
        """Each tensor that lives only within a node: `node`, `tensor`, `op_type`, `dtype`, `shape` and `bytes`."""
        return frame(self._parts.scratch, "node tensor op_type dtype shape bytes")

    def totals(self, by: str = "op_type", depth: int = 2) -> pd.DataFrame:
        """Times summed by "op_type", or by "scope".

        A scope is the first `depth` parts of a name such as /encoder/layer.0/Add, or else of the PyTorch module.
        """
        return frame(self._totals(by, depth), f"{by} nodes {_TIMES}")

    def _totals(self, by: str, depth: int) -> list[dict[str, Any]]:
        if by not in ("op_type", "scope"):
            raise InputError(f"by is {by!r}, but must be 'op_type' or 'scope'.")
        if not isinstance(depth, int) or depth < 1:
            raise InputError(f"depth is {depth!r}, but must be a whole number above 0.")
        return self._parts.by_op_type() if by == "op_type" else self._parts.by_scope(depth)

    def memory(
        self,
        policy: str | None = None,
        *,
        pooling: bool | None = None,
        round_weights: bool | None = None,
        round_activations: bool | None = None,
    ) -> Memory:
        """The run's buffers as measured, or simulated under a policy.

        The policies are "ort:cuda", "ort:dml", "ort:webgpu", "wgpu" and "exact".
        Each switch overrides one of its rules: whether buffers are reused, and which sizes are rounded to buckets.
        """
        require_lifetimes([self._run])
        (usage,) = usages(
            [self._run], policy, pooling=pooling, round_weights=round_weights, round_activations=round_activations
        )
        return Memory(usage, [self._parts.name_at(at) for at in range(usage.positions)])

    def policies(self, **switches: bool | None) -> pd.DataFrame:
        """Every policy side by side, with the switches of `memory`. `peak_live` is the floor."""
        require_lifetimes([self._run])
        rows = [usage.totals() for (usage,) in side_by_side([self._run], **switches)]
        return frame(rows, "policy simulated peak_live peak_reserved created hit_rate")

    def plot(self) -> Figure:
        """A timeline of the CPU and the GPU, with the transfers between them."""
        from gpuonnx.viz.plots.timing import lane_figure

        return lane_figure(self._run)

    def plot_time(self, by: str = "op_type", depth: int = 2) -> Figure:
        """The largest rows of `totals`, as bars."""
        from gpuonnx.viz.plots.timing import time_figure

        return time_figure(self._totals(by, depth), by, self._run)

    def plot_policies(self, **switches: bool | None) -> Figure:
        """`policies` as bars, over the floor of live bytes."""
        from gpuonnx.viz.plots.memory import policy_figure

        require_lifetimes([self._run])
        return policy_figure([usage for (usage,) in side_by_side([self._run], **switches)])

    def explore(self, beside: Explorer | None = None) -> ProfileView:
        """Return the profile widget. It shares its selection with the explorer `beside`."""
        from gpuonnx.viz.widgets.profile import ProfileView

        return ProfileView(self._parts, self._lines(), beside)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the widget as one file that opens offline."""
        from gpuonnx.viz.widgets.profile import profile_page

        self._write(path, HTML_PAGE, profile_page(self._parts, self._lines()))

    def to_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as JSON, for Perfetto or chrome://tracing."""
        self._write(path, "the Chrome trace", json.dumps(chrome_trace(self._run)))

    def _write(self, path: str | os.PathLike[str], role: str, text: str) -> None:
        self._files.claim(path, role)
        with replacing(path) as file:
            file.write(text.encode())

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON types. An unknown time is None."""
        run, parts = self._run, self._parts
        tables = {name: getattr(parts, name) for name in _TABLES}
        policies = [] if run.is_compiled else [usage.totals() for (usage,) in side_by_side([run])]
        memory = None if run.is_compiled else self.memory().to_dict()
        facts: dict[str, Any] = {
            "provider": run.provider,
            "device": run.device,
            "inputs": run.inputs,
            "notes": run.notes,
        }
        facts["arena"] = run.arena and run.arena._asdict()
        whole = facts | {"total": parts.total, "memory": memory, "policies": policies} | tables
        return dict(json.loads(json.dumps(whole), parse_constant=lambda _: None))

    def _lines(self) -> list[str]:
        run, parts = self._run, self._parts
        placed, total = Counter(node.placement for node in run.nodes), parts.total
        labels = {"gpu_ms": "GPU", "cpu_ms": "CPU", "transfer_ms": "copies", "compile_ms": "compiling, once,"}
        times = [f"{label} {time_text(total[name])}" for name, label in labels.items() if not math.isnan(total[name])]
        more = len(parts.fallbacks) - _MAX_FALLBACKS
        off_gpu = "on the host by design" + ", or optimized away" * run.is_optimized
        lines = [
            *self._partition_lines(placed),
            *map(fallback_sentence, parts.fallbacks[:_MAX_FALLBACKS]),
            *([f"`fallbacks` lists {more:,} more."] if more > 0 else []),
            *([f"Time: {'; '.join(times)}."] if times else []),
            *([repr(self.memory())] if run.allocations else []),
            *([_arena_sentence(run.arena, self.memory().peak_reserved)] if run.arena else []),
            f"Ran on {run.provider}: {run.device}."
            + f" {count(placed['host'], 'node')} {off_gpu}." * ("host" in placed),
            *run.notes,
        ]
        return [printable(line) for line in lines]

    def _partition_lines(self, placed: Counter[str]) -> list[str]:
        run, nodes = self._run, count(placed["gpu"], "node")
        partitions = count(len(self._parts.partition_members), "partition")
        if not run.is_compiled:
            copies = f"{copies_text(len(run.transfers))} ({size_text(sum(copy.nbytes for copy in run.transfers))})"
            return [f"{nodes} on the GPU and {placed['cpu']:,} on the CPU, in {partitions}, with {copies}."]
        compiled = [row for row in self._parts.partitions if row["output_bytes"] is not None]
        slowest = sorted(compiled, key=lambda row: -row["call_ms"])[:_MAX_COMPILED]
        more = len(compiled) - len(slowest)
        return [
            f"{nodes} on {run.provider} and {placed['cpu']:,} left to the CPU, in {partitions}.",
            *map(compiled_sentence, sorted(slowest, key=lambda row: row["partition"])),
            *([f"`partitions` lists {count(more, 'faster compiled partition')}."] if more else []),
        ]

    def _ipython_display_(self) -> None:
        from gpuonnx.viz.widgets.display import display_result

        display_result(repr(self), self.explore)

    def __repr__(self) -> str:
        return "\n".join(self._lines())


def _arena_sentence(arena: ArenaPeak, simulated: int) -> str:
    gap = simulated / arena.reserved - 1
    closeness = "within 1% of that" if abs(gap) < 0.01 else f"{abs(gap):.0%} {'more' if gap > 0 else 'less'}"
    return (
        f"Memory, measured: the arena reserved {size_text(arena.reserved)}, with at most {size_text(arena.in_use)} "
        f"in use. The simulation reserves {closeness}."
    )
