"""The messages of mismatches and overflows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuonnx.analysis.numerics.compare import Mismatch
from gpuonnx.analysis.numerics.metrics import distance, widened
from gpuonnx.analysis.numerics.operators.table import facts_of
from gpuonnx.analysis.numerics.overflow import Harm
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Value, describe, limits
from gpuonnx.runtime.messages import node_details, node_title
from gpuonnx.runtime.record import NodeRecord
from gpuonnx.text import count, listing, shape_text


def mismatch_message(node: Node, inputs: Sequence[Value], mismatches: Sequence[Mismatch]) -> str:
    first, *more = (line for mismatch in mismatches for line in _mismatch_lines(mismatch))
    if (hint := facts_of(node).hint) and all(each.wrong is not None for each in mismatches):
        more += filter(None, [hint(node, inputs, {each.tensor: (each.got, each.expected) for each in mismatches})])
    details = node_details(node, [describe(value) for value in inputs])
    return "\n".join([f"{node_title(node)} differs from the CPU on the same inputs: {first}", *more, *details])


def _mismatch_lines(mismatch: Mismatch) -> list[str]:
    name, got, expected, wrong = mismatch.tensor, mismatch.got, mismatch.expected, mismatch.wrong
    if wrong is None:
        if describe(got) == describe(expected):
            return [f"{name!r}, {describe(got)}, holds other values."]
        is_shape = getattr(got, "shape", None) != getattr(expected, "shape", None)
        fault = "shape" if is_shape else "dtype"
        return [f"{name!r} has the wrong {fault}: it is {describe(got)}, but must be {describe(expected)}."]
    at = mismatch.worst
    gap = float(distance(np.asarray(got[at]), np.asarray(expected[at])))
    bound = f"the bound is {mismatch.bound:.3g}" if mismatch.bound else "the bound is 0: it must be exact"
    lines = [
        f"{_share(wrong)} of {name!r}, {describe(got)}, {'is' if wrong.sum() == 1 else 'are'} wrong{_region(wrong)}.",
        f"Worst{_place(at)}: {number(got[at])} where the CPU gives {number(expected[at])}. "
        f"The error is {gap:.3g}, and {bound}.",
    ]
    values = widened(got)[wrong]
    special = {"NaN": np.isnan(values).sum(), "infinite": np.isinf(values).sum(), "zero": (values == 0).sum()}
    if kinds := [f"{total:,} {kind}" for kind, total in special.items() if total]:
        lines.append(f"Among the wrong values: {', '.join(kinds)}.")
    return lines


def sanitizer_message(step: NodeRecord, mismatch: str) -> str:
    """`mismatch` is the message of the value check, if that failed too."""
    first, *more = step.kernel_log.faults
    return "\n".join(filter(None, [f"{node_title(step.node)} fails the sanitizer: {first}", *more, mismatch]))


def overflow_message(harm: Harm, inputs: Sequence[Value]) -> str:
    overflow = harm.overflow
    effect = f"changes the model output {listing(harm.outputs)}"
    if not harm.outputs:
        effect = f"makes the inputs of {listing([node.name for node in harm.broken])} invalid"
    dtype, truth, where = overflow.got.dtype, overflow.truth, overflow.where
    at = tuple(int(i) for i in np.unravel_index(np.where(where, np.abs(truth), 0).argmax(), truth.shape))
    value = f"{truth[at]:.6g}" if abs(truth[at]) < 1e150 else "beyond 1e150"
    lines = [
        f"{node_title(overflow.node)} overflows {dtype.name} in {_share(where)} of {overflow.tensor!r}"
        f"{_region(where)}, which {effect}.",
        f"Largest{_place(at)}: the true result is {value}, and {dtype.name} ends at {limits(dtype)[2]:.6g}.",
        *node_details(overflow.node, [describe(value) for value in inputs]),
        "The model's range is at fault, not the kernel. Compute this part in a wider type, or rescale it.",
    ]
    return "\n".join(lines)


def impact_line(impacts: Mapping[str, float]) -> str:
    worst = max(impacts, key=impacts.__getitem__, default="")
    if not impacts.get(worst):
        return "It changes no output of the model on these inputs."
    if math.isinf(impacts[worst]):
        return f"Impact: alone, it leaves the output {worst!r} not finite, misshapen or uncomputed."
    return f"Impact: alone, it puts the output {worst!r} off by {impacts[worst]:.2g}."


def number(value: Any) -> str:
    """The fewest digits that identify the value, without float16's habit of writing 2048 as 2.048e+03."""
    return str(float(str(value))) if isinstance(value, np.float16) else str(value)


def _share(marked: Array) -> str:
    return f"{int(marked.sum()):,} of {count(marked.size, 'element')}"


def _place(index: Sequence[int]) -> str:
    return f" at {shape_text(index)}" if index else ""


def _region(marked: Array) -> str:
    """The smallest box around the marked elements, in numpy's notation."""
    spans = []
    for axis, size in enumerate(marked.shape):
        hit = np.flatnonzero(marked.any(tuple(other for other in range(marked.ndim) if other != axis)))
        first, end = hit[0], hit[-1] + 1
        spans.append(str(first) if end - first == 1 else ":" if end - first == size else f"{first}:{end}")
    return f", within {shape_text(spans)}" if spans else ""
