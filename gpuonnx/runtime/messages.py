"""Error messages for a failed node, with its inputs and the cause."""

import keyword
import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from gpuonnx.errors import Cause, Error, Failure, NodeError
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import describe
from gpuonnx.runtime.record import NodeRecord

_PACKAGE = str(Path(__file__).parent.parent)

LOSS_CAUSES = (
    "A driver does that when it runs out of memory, is updated or reset, or when one shader runs too long "
    "(on Windows, 2 seconds)."
)


def node_title(node: Node) -> str:
    return f"{node.operator} node {node.name!r} (opset {node.opset})"


def node_details(node: Node, inputs: Sequence[str]) -> list[str]:
    """`inputs` describes each of the node's inputs."""
    listed = [f"{name!r} {text}" for name, text in zip(node.inputs, inputs, strict=False) if name]
    settings = [f"{name}={attribute_text(value)}" for name, value in node.attributes.items()]
    lines = [f"Inputs: {', '.join(listed) or 'none'}"]
    return [*lines, f"Attributes: {', '.join(settings)}"] if settings else lines


def attribute_text(value: Any) -> str:
    if isinstance(value, ir.Graph):
        return f"<graph of {len(value)} nodes>"
    if isinstance(value, np.ndarray):
        return describe(value)
    text = f"{value:.7g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def failure_message(step: NodeRecord) -> str:
    title, cpu = node_title(step.node), step.cpu_failure
    if step.cause == Cause.HOST_MEMORY:
        headline = f"{title} could not be run: {cpu or step.failure}"
        opinion = "That says nothing against the model or the provider. Free some memory, or use smaller inputs."
    elif step.failure:
        headline, opinion = f"{title} failed on the GPU: {step.failure}", _cpu_opinion(cpu)
    elif step.cause == Cause.BROKEN_REFERENCE:
        headline = f"{title} cannot be computed on the CPU: {cpu}"
        opinion = "Fix that function, or have it raise gpuonnx.Unsupported for the cases that it does not cover."
    elif step.cause == Cause.LIMIT:
        headline = f"{title} is refused: {cpu}"
        opinion = "Unless the model is meant to ask for that much, it or its inputs are at fault."
    elif step.cause == Cause.INVALID_MODEL:
        headline = f"{title} is invalid: {cpu}"
        opinion = "The CPU rejects this node, so the model or its inputs are at fault."
    else:
        headline = f"{title} cannot be run: {step.reason}, and {cpu}"
        opinion = f"The CPU does not accept this node either. {_remedy(step)}"
    return "\n".join([headline, *node_details(step.node, step.inputs), opinion])


def _cpu_opinion(cpu: Failure | None) -> str:
    if cpu is None:
        return "The CPU accepts this node with the same inputs."
    if cpu.cause in (Cause.INVALID_MODEL, Cause.LIMIT):
        return f"The CPU rejects this node too, so the model or its inputs are at fault: {cpu}"
    return f"Whether the CPU accepts this node is unknown: {cpu.detail.removesuffix('.')}."


def _remedy(step: NodeRecord) -> str:
    if step.declined and not step.reason.startswith("no kernel for"):
        return "A kernel's reference= function computes the nodes that it declines."
    return f"Supply the operator, and give it to the Session through kernels=:\n\n{_kernel_stub(step.node)}"


def _kernel_stub(node: Node) -> str:
    """Starter code for a kernel. Names from the model appear only as string literals, or as plain identifiers."""
    inputs = ["x"] if len(node.inputs) == 1 else [f"x{at}" for at in range(len(node.inputs))]
    named = [name for name in node.source if _is_free(name) and name not in ("ctx", "attributes", *inputs)]
    rest = ["**attributes"] * (len(named) < len(node.source))
    parameters = ["ctx", *inputs, *(["*", *named] if named else []), *rest]
    outputs = ["y"] if len(node.outputs) <= 1 else [f"y{at}" for at in range(len(node.outputs))]
    given = [parameter for parameter, name in zip(inputs, node.inputs, strict=True) if name]
    like = f"{given[0]}.shape, {given[0]}.dtype" if given else "(1,), 'float32'"
    function = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", node.op_type).lower()
    return "\n".join(
        [
            f"@gpuonnx.kernel({node.domain!r}, {node.op_type!r}, since={node.opset}, reference=None)",
            f"def {function if _is_free(function) else 'operator'}({', '.join(parameters)}):",
            *(f"    {output} = ctx.empty({like})" for output in outputs),
            f"    ctx.dispatch(WGSL, [{', '.join(given + outputs)}], workgroups=({outputs[0]}.size + 63) // 64)",
            f"    return {', '.join(outputs)}",
        ]
    )


def _is_free(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def failure_of(error: Exception) -> Failure:
    """Our own errors are worded for the user. Any other gets its type, and the user's line that raised it."""
    if isinstance(error, Error):
        return error.failure
    if isinstance(error, MemoryError):
        return Failure(Cause.HOST_MEMORY, f"this machine ran out of memory ({str(error) or 'MemoryError'})")
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in frames if not frame.filename.startswith(_PACKAGE)), frames[-1])
    place = f"{frame.name}, {Path(frame.filename).name} line {frame.lineno}"
    return Failure(Cause.PROVIDER_ERROR, f"{type(error).__name__}: {error} (in {place})")


def node_error(step: NodeRecord) -> NodeError:
    return NodeError(failure_message(step), step.node.name, step.node.op_type)
