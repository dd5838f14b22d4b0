"""Reads each node's PyTorch module and source line from what torch's two exporters leave in the model.

The torch.export-based one writes both into a node's metadata. The TorchScript one spells the module in the node's
name, and writes a stack trace into its doc string only if it was called with `verbose=True`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import PureWindowsPath

import onnx_ir as ir

from gpuonnx.graph.node import Origin

# torch, and the tools that rewrite its models and keep their node names.
KEEP_TORCH_NAMES = ("pytorch", "onnx.quantize", "onnxruntime.transformers", "optimum-onnx")

_SCOPES = "pkg.torch.onnx.name_scopes"
_MAX_TEXT = 300
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_PYTHON_FRAME = re.compile(r'^ *File "(.+)", line (\d{1,9})(?:, in .*(?:\n {4}(?!File ")(.*))?)?$', re.MULTILINE)
_TORCHSCRIPT_FRAME = re.compile(r"^(.+)\((\d{1,9})\): \S+$", re.MULTILINE)
_TORCH_FILE = re.compile(r"-packages/torch/|/torch/(nn|jit|onnx|fx|export|ao|_[a-z]\w+)/|^<eval_with_key>")
_REPEATED_CALL = re.compile(r"(.+)_[1-9]\d*")


def origins(nodes: Sequence[ir.Node], has_torch_names: bool) -> list[Origin]:
    """The origin of each node of one graph."""
    named = _modules_in_names(nodes) if has_torch_names else {}
    found = []
    for node in nodes:
        scopes = node.metadata_props.get(_SCOPES)
        trace = node.metadata_props.get("pkg.torch.onnx.stack_trace") or node.doc_string
        found.append(Origin(_innermost(scopes) if scopes else named.get(node), _own_line(trace) if trace else None))
    return found


def set_module(node: ir.Node, module: str) -> None:
    node.metadata_props[_SCOPES] = repr([module, node.op_type])


def _innermost(scopes: str) -> str | None:
    """The module in a list such as "['', 'blocks.0', 'blocks.0.attn', 'softmax']", which ends with the operation."""
    names = [single or double for single, double in _QUOTED.findall(scopes)]
    return names[-2][:_MAX_TEXT] if len(names) > 1 else None


@lru_cache(maxsize=256)
def _own_line(trace: str) -> str | None:
    """The innermost line of a stack trace that is not torch's."""
    trace = trace.replace("\r", "")
    frames = _PYTHON_FRAME.findall(trace)[::-1] or [(*frame, "") for frame in _TORCHSCRIPT_FRAME.findall(trace)]
    for file, line, code in frames:
        path = file.replace("\\", "/")
        if path.endswith("/torch/jit/_trace.py"):  # the frames beyond it are those that started the export
            break
        if not _TORCH_FILE.search(path):
            return ": ".join(filter(None, [f"{PureWindowsPath(path).name}:{line}", code.strip()]))[:_MAX_TEXT]
    return None


def _modules_in_names(nodes: Sequence[ir.Node]) -> dict[ir.Node, str]:
    """The modules in names such as /blocks.0/attn/Softmax."""
    scopes = {node: name.rpartition("/")[0] for node in nodes if (name := node.name or "").startswith("/")}
    weights: dict[str, set[ir.Value]] = defaultdict(set)
    for node, scope in scopes.items():
        weights[scope].update(value for value in node.inputs if value is not None and _is_weight(value))
    modules: dict[str, str] = {}
    for scope in weights:
        # The second call of `relu` is named relu_1. A module that is really called ln_1 has weights of its own.
        first = match[1] if (match := _REPEATED_CALL.fullmatch(scope)) else None
        is_repeat = first is not None and first in modules and weights[scope] == weights[first]
        modules[scope] = modules[first or ""] if is_repeat else _dotted(scope)
    return {node: modules[scope] for node, scope in scopes.items()}


def _is_weight(value: ir.Value) -> bool:
    """The exporter stores equal weights once, and gives each its name back with an Identity."""
    producer = value.producer()
    stored = producer.inputs[0] if producer and producer.op_type == "Identity" and producer.inputs else value
    return stored is not None and stored.is_initializer()


def _dotted(scope: str) -> str:
    """/mlp/mlp.2/mlp.2.0 is mlp.2.0: the children of a Sequential repeat its name."""
    parts: list[str] = []
    for part in scope.split("/")[1:]:
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)[:_MAX_TEXT]
