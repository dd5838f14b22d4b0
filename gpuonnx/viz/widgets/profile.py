"""The profile as a notebook widget and as a page, on the explorer's graph."""

import json
from collections.abc import Sequence

from gpuonnx.analysis.profile.allocator_sim import side_by_side
from gpuonnx.analysis.profile.partitions import OUTPUTS, TIMES, Breakdown
from gpuonnx.analysis.profile.timeline import lanes
from gpuonnx.analysis.profile.usage import Usage
from gpuonnx.errors import InputError
from gpuonnx.graph.io.from_ir import unused_name
from gpuonnx.runtime.profiling.data import NodeRun
from gpuonnx.text import printable, shape_text
from gpuonnx.viz.bundle import script
from gpuonnx.viz.report import offline_page
from gpuonnx.viz.views.overview import Json
from gpuonnx.viz.widgets.explorer import Explorer, NodeWidget


class ProfileView(NodeWidget):
    """`selected` is the selected node's name: read it, set it or observe it."""

    _esm = f"{script('profile/app')}\nexport default {{ render: entry.render }};"

    def __init__(self, parts: Breakdown, lines: Sequence[str], beside: Explorer | None = None) -> None:
        if beside is not None and not isinstance(beside, Explorer):
            raise InputError(f"beside is {type(beside).__name__}, but must be what `diff.explore()` returns.")
        super().__init__(_contents=_contents(parts, lines))
        self._names = self._contents["nodes"]["name"]
        self.selected = self._contents["opening"]
        if beside is not None:
            _follow(beside, self)
            _follow(self, beside)

    def __repr__(self) -> str:
        return "The gpuonnx profile, which needs a notebook that shows widgets."


def _follow(leader: NodeWidget, follower: NodeWidget) -> None:
    """Keeps the follower's selection in sync, except for a node in a branch that only the leader's run took."""

    def copy(*_: object) -> None:
        if leader.selected in follower._contents["nodes"]["name"]:
            follower.selected = leader.selected

    copy()
    leader.observe(copy, "selected")


def profile_page(parts: Breakdown, lines: Sequence[str]) -> str:
    return offline_page("profile/app", lines[0], "\n".join(lines), _contents(parts, lines))


def _contents(parts: Breakdown, lines: Sequence[str]) -> Json:
    """All that the page shows. The graph is in the format of the explorer's overview."""
    run, nodes, producers = parts.run, parts.run.nodes, parts.producers
    policies = [usage for (usage,) in side_by_side([run])]
    axis, bars = lanes(run)
    # The outputs' download is shown as one more node, since the peak of memory is often there.
    outputs = NodeRun(
        unused_name(OUTPUTS, {node.name for node in nodes}), "Outputs", "host", "", tuple(run.outputs), ()
    )
    rows = [*parts.nodes, {"partition": None, **dict.fromkeys(TIMES)}]
    nodes = [*nodes, outputs]
    reasons = {reason: at for at, reason in enumerate(dict.fromkeys(node.reason for node in nodes))}
    peak = [nodes[policies[0].peak_position].name]
    contents = {
        "lines": lines,
        "opening": next(iter([row["first"] for row in parts.fallbacks] + peak)),
        "peakText": printable(repr(parts.name_at(policies[0].peak_position))),
        "profiled": True,
        "outputsNode": len(nodes) - 1,
        "compiled": run.is_compiled,
        "timed": run.has_gpu_time,
        "answers": [],
        "reasons": list(reasons),
        "nodes": {
            "name": [node.name for node in nodes],
            "module": [node.module for node in nodes],
            "op": [node.op_type for node in nodes],
            "result": [node.result for node in nodes],
            "sources": [sorted({producers[name] for name in node.reads if name in producers}) for node in nodes],
            "isExit": [node.is_exit for node in nodes],
            "placement": [node.placement for node in nodes],
            "verdict": ["unchecked"] * len(nodes),
            "reason": [reasons[node.reason] for node in nodes],
        },
        "inputs": [{"tensor": name, "result": text, "nodes": parts.readers[name]} for name, text in run.inputs.items()],
        "outputs": [],
        "facts": [
            {
                "partition": row["partition"],
                "ranAs": node.ran_as,
                "times": [row["gpu_ms"], row["cpu_ms"], row["transfer_ms"], row["compile_ms"]],
                "passes": [
                    [
                        p.kernel or p.work.op_type,
                        shape_text(p.work.workgroups),
                        ", ".join(p.work.writes.values()),
                        1e3 * p.seconds,
                    ]
                    for p in node.passes
                ],
                "scratch": [[s.name, f"{s.dtype}{shape_text(s.shape)}", s.nbytes] for s in node.scratch],
            }
            for node, row in zip(nodes, rows, strict=True)
        ],
        "lanes": {"axis": axis, "bars": bars},
        "transfers": parts.transfers,
        "fallbacks": parts.fallbacks,
        "partitions": parts.partitions,
        "outside": parts.outside_partitions(),
        "total": {"nodes": len(run.nodes), **parts.total},
        "byOp": parts.by_op_type(),
        "byScope": parts.by_scope(2),
        "lifetimes": [
            [
                allocation.tensor,
                allocation.kind,
                allocation.requested,
                allocation.birth,
                allocation.death,
                allocation.taken,
                allocation.returned,
            ]
            for allocation in run.allocations
        ],
        "policies": [_policy(usage) for usage in policies],
    }
    # JSON has no NaN, and six digits are more than any clock gives.
    return dict(json.loads(json.dumps(contents), parse_constant=lambda _: None, parse_float=_rounded))


def _rounded(text: str) -> float:
    return float(f"{float(text):.6g}")


def _policy(usage: Usage) -> Json:
    return usage.totals() | {
        "peak": usage.peak_position,
        "fullest": usage.fullest_ticks(),
        "baseline": usage.baseline,
        "stacks": usage.by_position.tolist(),
        "places": [[allocation.buffer, allocation.reserved] for allocation in usage.allocations],
        "buckets": usage.buckets(),
    }
