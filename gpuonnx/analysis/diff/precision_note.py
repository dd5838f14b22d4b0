"""The summary's one line on the nodes that ran in lower precision."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.numerics.operators.table import permitted
from gpuonnx.analysis.numerics.output_error import error_of
from gpuonnx.analysis.numerics.precision.formats import Lowering
from gpuonnx.graph.values import Value
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count

_MAX_OP_TYPES = 4


def precision_note(
    judgements: Sequence[NodeVerdict], record: RunRecord, right: Mapping[str, Value], switch: str
) -> list[str]:
    """`right` holds the outputs of a CPU run with the same faults. `switch` is the provider's option for float32."""
    groups: dict[tuple[str, str], list[str]] = {}
    for done in (done for done in judgements if done.lowerings):
        groups.setdefault((_how(done.lowerings), _remedy(done, switch)), []).append(done.step.node.op_type)
    if not groups:
        return []
    errors = [error_of(record.value(name), value) for name, value in right.items() if record.has(name)]
    cost = max(errors, default=math.inf)
    nodes = "; ".join(f"{count(len(types), 'node')} {how} ({_op_types(types)})" for (how, _), types in groups.items())
    sentences = [f"Lower precision, which is no fault: {nodes}."]
    sentences += [f"With all other rounding, that costs {cost:.2g} at the outputs."] * math.isfinite(cost)
    sentences.append(f"To turn it off, {'; '.join(dict.fromkeys(remedy for _, remedy in groups))}.")
    return [" ".join(sentences)]


def _how(lowerings: Sequence[Lowering]) -> str:
    first = lowerings[0]
    if first == Lowering.HALF_ACCUMULATOR:
        return "with a half-precision accumulator"
    name = first.number_format
    return "with int8 activations" if name == "int8" else f"in {name.replace('tf32', 'TF32')}"


def _remedy(done: NodeVerdict, switch: str) -> str:
    first, node = done.lowerings[0], done.step.node
    if first == Lowering.HALF_ACCUMULATOR:
        return "keep such sums in float32 in the model"
    if first.number_format == "int8" or (permitted(node) and not switch):
        return f"set accuracy_level to 1 on the {node.op_type} nodes"
    return f"use {switch}" if switch else "see the provider's options for its precision"


def _op_types(types: Sequence[str]) -> str:
    ranked = Counter(types).most_common()
    shown = [f"{number:,} {op_type}" for op_type, number in ranked[:_MAX_OP_TYPES]]
    return ", ".join(shown + ["and others"] * (len(ranked) > _MAX_OP_TYPES))
