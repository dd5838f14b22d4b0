"""Reads onnxruntime's error messages, for its providers and for the CPU reference."""

import re

from gpuonnx.errors import Cause, Failure

_ORT_NOISE = re.compile(
    r"^.*Status Message: |^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h|cpp):\d+ (.*was false\. )?"
    r"|\w+ onnxruntime::[\w:]+\(.*?\) (?=[A-Z])"
)
_ORT_NODE = re.compile(r"while running \S+ node\. Name:'(.*?)' Status Message:")
_ORT_NO_MEMORY = re.compile("bad.alloc|failed to allocate|unable to allocate|out of memory|MemoryError", re.IGNORECASE)


def ort_failure(message: str) -> Failure:
    """Parse an onnxruntime error, dropping its status codes and source locations."""
    text = " ".join(message.split())
    detail, nodes = _ORT_NOISE.sub("", text), _ORT_NODE.findall(text)
    cause = Cause.OUT_OF_MEMORY if _ORT_NO_MEMORY.search(detail) else Cause.PROVIDER_ERROR
    return Failure(cause, detail, node=nodes[0] if nodes else "")
