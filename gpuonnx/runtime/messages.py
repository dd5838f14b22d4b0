"""Says which node failed, on what, and why."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from gpuonnx.errors import Error, NodeError
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import describe
from gpuonnx.runtime.record import Step

_PACKAGE = str(Path(__file__).parent.parent)


def node_title(node: Node) -> str:
    return f"{node.operator} node {node.name!r} (opset {node.opset})"


def node_details(node: Node, inputs: Sequence[str]) -> list[str]:
    """`inputs` describes each of the node's inputs."""
    listed = [f"{name!r} {text}" for name, text in zip(node.inputs, inputs, strict=False) if name]
    settings = [f"{name}={attribute_text(value)}" for name, value in node.attributes.items()]
    return [
        f"Inputs: {', '.join(listed) or 'none'}",
        *([f"Attributes: {', '.join(settings)}"] if settings else []),
    ]


def attribute_text(value: Any) -> str:
    if isinstance(value, ir.Graph):
        return f"<graph of {len(value)} nodes>"
    if isinstance(value, np.ndarray):
        return describe(value)
    text = f"{value:.7g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def failure_message(step: Step) -> str:
    title, at_fault = node_title(step.node), "so the model or its inputs are at fault"
    if step.failure:
        headline = f"{title} failed on the GPU: {step.failure}"
        if step.cpu_rejection:
            opinion = f"The CPU rejects this node too, {at_fault}: {step.cpu_rejection}"
        elif step.cpu_lack:
            opinion = f"Whether the CPU accepts this node is unknown: {step.cpu_lack}."
        else:
            opinion = "The CPU accepts this node with the same inputs."
    elif step.cpu_rejection:
        headline = f"{title} is invalid: {step.cpu_rejection}"
        opinion = f"The CPU rejects this node, {at_fault}."
    else:
        headline = f"{title} cannot be run: {step.reason}, and {step.cpu_lack}"
        opinion = "The CPU does not accept this node either. Supply the operator with @gpuonnx.kernel."
    return "\n".join([headline, *node_details(step.node, step.inputs), opinion])


def cause_of_failure(error: Exception) -> str:
    """Our own errors are worded for the user. Any other needs its type, and the line of theirs that raised it."""
    if isinstance(error, Error):
        return str(error) or type(error).__name__
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in frames if not frame.filename.startswith(_PACKAGE)), frames[-1])
    place = f"{frame.name}, {Path(frame.filename).name} line {frame.lineno}"
    return f"{type(error).__name__}: {error} (in {place})"


def node_error(step: Step) -> NodeError:
    return NodeError(failure_message(step), step.node.name, step.node.op_type)
