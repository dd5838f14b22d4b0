"""Which operators run where, read from the kernel registry and ONNX's definitions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnx import defs

from gpuonnx.graph.functions import is_function
from gpuonnx.graph.op_traits import SHAPE_OPS
from gpuonnx.providers.wgpu.builtin_kernels import builtin_kernels

if TYPE_CHECKING:
    import pandas as pd

_CONTROL_FLOW_SINCE = {"If": 1, "Loop": 1, "Scan": 9, "SequenceMap": 17}
_BODIES_FOR_THE_CPU = ("Bernoulli",)  # it draws random numbers


def operators() -> pd.DataFrame:
    """A row for each operator of the installed onnx, and each of onnxruntime's own that has a kernel.

    The columns are `op_type`, `domain`, `runs_as` and `since`.

    `runs_as` is "kernel", "function body", "control flow", "host" or "cpu", and holds from opset `since` to the
    newest. A single node may still fall back, as for its dtype; a diff's table then gives the reason.
    """
    import pandas as pd  # slow to import

    versions: dict[tuple[str, str], list[int]] = {}
    for schema in defs.get_all_schemas_with_history():
        versions.setdefault((schema.domain, schema.name), []).append(schema.since_version)
    for kernel in builtin_kernels():
        versions.setdefault((kernel.domain, kernel.op_type), [kernel.since])
    rows = []
    for (domain, op_type), opsets in sorted(versions.items()):
        kernel_opsets = [kernel.since for kernel in builtin_kernels().versions(domain, op_type)]
        newest = max(defs.onnx_opset_version() if not domain else 1, *opsets, *kernel_opsets)
        ways = {opset: _runs_as(domain, op_type, opset) for opset in range(min(opsets), newest + 1)}
        since = max((opset + 1 for opset, way in ways.items() if way != ways[newest]), default=min(opsets))
        rows.append((op_type, domain, ways[newest], since))
    return pd.DataFrame(rows, columns=["op_type", "domain", "runs_as", "since"])


def _runs_as(domain: str, op_type: str, opset: int) -> str:
    if op_type in SHAPE_OPS or op_type == "Constant":
        return "host"
    if opset >= _CONTROL_FLOW_SINCE.get(op_type, opset + 1):
        return "control flow"
    if builtin_kernels().find(domain, op_type, opset):
        return "kernel"
    return "function body" if is_function(domain, op_type, opset) and op_type not in _BODIES_FOR_THE_CPU else "cpu"
