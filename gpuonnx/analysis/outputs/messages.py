"""The message of a node at which legal rounding grows."""

import math

import numpy as np

from gpuonnx.analysis.numerics.messages import number
from gpuonnx.analysis.numerics.metrics import distance, is_numeric
from gpuonnx.analysis.numerics.operators.table import facts_of
from gpuonnx.analysis.numerics.output_error import OutputError, error_of
from gpuonnx.analysis.outputs.instability import Instability
from gpuonnx.graph.values import describe, is_float
from gpuonnx.runtime.messages import node_details, node_title
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, shape_text


def unstable_message(found: Instability, row: OutputError, record: RunRecord, truth: RunRecord) -> str:
    node, rounder = found.magnifier, found.rounder
    if rounder is node:
        headline = f"{node_title(node)} rounds away its own result"
    else:
        others = "" if found.is_main_source else " and of other nodes before it"
        headline = f"{node_title(node)} magnifies the rounding of the {rounder.operator} node {rounder.name!r}{others}"
    lines = [f"{headline}, and so the output {row.output!r} {distance_text(row, 'a float64 run')}."]
    if facts_of(node, any_domain=True).ranks_values:
        lines.append("Near ties were reordered: rounding changed which of some nearly equal values ranks first.")
    names = [name for name in (found.source, found.tensor) if name]
    errors = [f"{name!r} is off by {error_of(record.value(name), truth.value(name)):.2g}" for name in names]
    lines.append(f"{', and then '.join(errors)}.{_worst(found.tensor, record, truth)}")
    lines += node_details(node, [describe(record.value(name)) if record.has(name) else "" for name in node.inputs])
    remedy = "Compute this part in a wider type, or reformulate it."
    return "\n".join([*lines, f"Each node is within its bound, so the model is at fault, not a kernel. {remedy}"])


def distance_text(row: OutputError, right: str) -> str:
    """The end of a sentence about the output, such as "is off by 0.2 from the CPU". `right` names the other run."""
    if row.nonfinite:
        return f"is NaN or Inf in {count(row.nonfinite, 'element')} where {right} is finite"
    if math.isinf(row.error):
        return f"is nothing like that of {right}: it differs in shape, or where that is zero or not finite"
    cosine = "" if math.isnan(row.cosine) else f" (cosine {row.cosine:.6f})"
    return f"is off by {row.error:.2g} from {right}{cosine}" if row.error else f"equals that of {right}"


def _worst(name: str, record: RunRecord, truth: RunRecord) -> str:
    got, want = record.value(name), truth.value(name)
    if not (is_float(got) and is_numeric(want) and got.shape == want.shape and got.size):
        return ""
    at = tuple(int(i) for i in np.unravel_index(distance(got, want).argmax(), got.shape))
    return f" Worst{f' at {shape_text(at)}' if at else ''}: {number(got[at])}, where float64 gives {want[at]:.7g}."
