"""One node in full, for the node panel."""

import re

from gpuonnx.analysis.hints import hints
from gpuonnx.graph.values import describe
from gpuonnx.runtime.messages import attribute_text
from gpuonnx.text import shape_text
from gpuonnx.widgets.overview import Json
from gpuonnx.widgets.subject import Subject


def node_facts(subject: Subject, position: int) -> Json:
    judgement = subject.judgements[position]
    node = judgement.step.node
    inputs, outputs = ([_tensor(subject, name) for name in names if name] for names in (node.reads, node.outputs))
    shown = [*judgement.together, *(wrong.tensor for wrong in judgement.mismatches)] + [
        tensor["name"] for tensor in outputs + inputs if tensor["held"]
    ]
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
        "shaders": list(dict.fromkeys(judgement.step.activity.shaders)),
        "opening": shown[0] if shown else None,
    }


def _tensor(subject: Subject, name: str) -> Json:
    record = subject.record
    if name in record.tensors:
        text = describe(record.tensors[name])
    elif name in record.graph.weights:  # not read yet: it may be large, and in a file
        text = f"weight{shape_text(record.graph.weights.shape(name))}"
    else:
        text = "not computed"
    return {"name": name, "text": text, "held": record.has(name), "producer": subject.producers.get(name)}
