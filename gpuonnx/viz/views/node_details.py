"""One node in full, for the node panel."""

import re
from dataclasses import asdict

from gpuonnx.analysis.numerics.output_error import error_of
from gpuonnx.graph.values import is_float
from gpuonnx.runtime.messages import attribute_text
from gpuonnx.runtime.provider.kernel_log import Pass, Scratch
from gpuonnx.text import count, shape_text
from gpuonnx.viz.views.mismatch_patterns import hints
from gpuonnx.viz.views.overview import Json
from gpuonnx.viz.views.view_model import ViewModel

_MAX_LISTED = 32  # a recurrent node has a pass for each time step


def node_details(subject: ViewModel, position: int) -> Json:
    judgement = subject.judgements[position]
    node, kernel_log = judgement.step.node, judgement.step.kernel_log
    inputs, outputs = ([_tensor(subject, name) for name in names if name] for names in (node.reads, node.outputs))
    shown = [*filter(None, [subject.first_tensors.get(node.name)]), *judgement.together]
    shown += [*(wrong.tensor for wrong in judgement.mismatches), *_unstable_outputs(subject, position)]
    shown += [tensor["name"] for tensor in outputs + inputs if tensor["available"]]
    return {
        "operator": node.operator,
        "opset": node.opset,
        # The panel lists these two itself.
        "message": re.sub(r"\n(Inputs|Attributes): .*", "", judgement.message),
        "hints": [
            f"{wrong.tensor}: {hint}" if len(outputs) > 1 else hint
            for wrong in judgement.mismatches
            for hint in hints(wrong)
        ],
        "attributes": [[name, attribute_text(value)] for name, value in node.attributes.items()],
        "inputs": inputs,
        "outputs": outputs,
        **({"layer": asdict(subject.layers[position])} if subject.layers else {}),
        "shaders": list(kernel_log.shaders),
        "passes": _listed([_pass(number, each) for number, each in enumerate(kernel_log.passes, 1)]),
        "scratch": _listed([_scratch(each) for each in kernel_log.scratch]),
        "opening": shown[0] if shown else None,
    }


def _unstable_outputs(subject: ViewModel, position: int) -> list[str]:
    """The outputs of an unstable node, the furthest from the CPU's first. Indices win a tie."""
    judged, record, cpu_run = subject.judgements[position], subject.record, subject.cpu_run
    if judged.verdict != "unstable" or cpu_run is None:
        return []
    captured = (name for name in judged.step.node.outputs if name in record.tensors and name in cpu_run.tensors)
    return sorted(
        captured, key=lambda name: (-error_of(record.value(name), cpu_run.value(name)), is_float(cpu_run.value(name)))
    )


def _listed(rows: list[tuple[str, str]]) -> list[tuple[str, str]]:
    rest = len(rows) - _MAX_LISTED
    return rows if rest <= 0 else [*rows[:_MAX_LISTED], (f"and {rest:,} more", "")]


def _pass(number: int, given: Pass) -> tuple[str, str]:
    if given.shader is None:
        return f"{number}. {given.op_type}", "raw commands"
    reads, writes = (", ".join(dict.fromkeys(bound.values())) for bound in (given.reads, given.writes))
    details = f"shader {given.shader + 1}, workgroups {shape_text(given.workgroups)}"
    return f"{number}. {given.op_type}: {reads} → {writes}", details


def _scratch(given: Scratch) -> tuple[str, str]:
    return (
        f"{given.name}: {given.dtype}{shape_text(given.shape)}",
        f"{count(given.nbytes, 'byte')}, for {given.op_type}",
    )


def _tensor(subject: ViewModel, name: str) -> Json:
    record = subject.record
    if name in record.tensors:
        text = record.describe(name)
    elif name in record.graph.weights:  # not read yet: it may be large, and in a file
        text = f"weight{shape_text(record.graph.weights.shape(name))}"
    else:
        text = "not captured" if name in record.uncaptured else "not computed"
    return {"name": name, "text": text, "available": record.has(name), "producer": subject.producers.get(name)}
