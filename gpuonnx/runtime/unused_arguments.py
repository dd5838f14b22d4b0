"""Arguments that a run never used."""

from collections.abc import Sequence

from gpuonnx.providers.wgpu.builtin_kernels import KernelRegistry
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.record import RunRecord


def idle_arguments(record: RunRecord, tasks: Sequence[PlannedNode], kernels: KernelRegistry) -> list[str]:
    """A misspelt kernel or path leaves the built-in to run, and the diff would seem to pass the user's."""
    nodes = [step.node for step in record.steps]
    used = {kernels.find(node.domain, node.op_type, node.opset) for node in nodes}
    idle = [kernel for kernel in kernels if kernel not in used]
    notes = [f"No node used the kernel for {k.op_type!r} in domain {k.domain!r} since {k.since}." for k in idle]
    paths = {name for task in tasks[:1] for name in task.pinned if record.graph.is_inner(name)}
    return notes + [f"on_cpu names {name!r}, which the run never met." for name in paths - {n.name for n in nodes}]
