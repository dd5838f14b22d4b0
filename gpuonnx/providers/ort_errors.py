"""Reads onnxruntime's error messages, for its providers and for the CPU reference."""

import re

from gpuonnx.errors import ANY_CPU_NODE, Cause, Failure

_ORT_NOISE = re.compile(
    r"\S+\.cc:\d+ .*(?=\[OpenVINO-EP\])"  # C++ signatures
    r"|^.*Status Message: |^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h|cpp):\d+ (.*was false\. )?"
    r"|\w+ onnxruntime::[\w:]+\(.*?\) (?=[A-Z])"
)
_ORT_NODE = re.compile(r"while running \S+ node\. Name:'(.*?)' Status Message:")
_ORT_NO_FALLBACK = re.compile("fallback to CPU EP has been explicitly disabled|nodes have not been partitioned to the")
_ORT_NO_MEMORY = re.compile("bad.alloc|failed to allocate|unable to allocate|out of memory|MemoryError", re.IGNORECASE)

# As in: C:\Registry.cpp(519)\state.pyd!00006FFF: (caller: 00006FFF) Exception(3) tid(128) 80070057 Bad parameter.
_WINDOWS_ERROR = re.compile(
    r"\S+\(\d+\)\\\S+![0-9A-F]+: (?:\(caller: \w+\) )?\w+\(\d+\) tid\(\w+\) ([0-9A-F]{8})\b ?(.*)"
)
_HRESULTS = {
    "80004001": ("E_NOTIMPL", "not implemented", Cause.PROVIDER_ERROR),
    "80004005": ("E_FAIL", "an unspecified failure", Cause.PROVIDER_ERROR),
    "8000FFFF": ("E_UNEXPECTED", "an unexpected failure", Cause.PROVIDER_ERROR),
    "8007000E": ("E_OUTOFMEMORY", "out of memory", Cause.OUT_OF_MEMORY),
    "80070057": ("E_INVALIDARG", "the parameter is incorrect", Cause.PROVIDER_ERROR),
    "887A0001": ("DXGI_ERROR_INVALID_CALL", "an invalid call", Cause.PROVIDER_ERROR),
    "887A0002": ("DXGI_ERROR_NOT_FOUND", "no such adapter or object", Cause.PROVIDER_ERROR),
    "887A0004": ("DXGI_ERROR_UNSUPPORTED", "the device or its driver lacks a feature", Cause.PROVIDER_ERROR),
    "887A0005": ("DXGI_ERROR_DEVICE_REMOVED", "the device was removed", Cause.DEVICE_LOST),
    "887A0006": ("DXGI_ERROR_DEVICE_HUNG", "the device hung", Cause.DEVICE_LOST),
    "887A0007": ("DXGI_ERROR_DEVICE_RESET", "the device was reset", Cause.DEVICE_LOST),
    "887A0020": ("DXGI_ERROR_DRIVER_INTERNAL_ERROR", "the driver failed", Cause.DEVICE_LOST),
}


def ort_failure(message: str) -> Failure:
    """Parse an onnxruntime error, dropping its status codes and source locations."""
    text = " ".join(message.split())
    detail, nodes = _ORT_NOISE.sub("", text), _ORT_NODE.findall(text)
    cause = Cause.OUT_OF_MEMORY if _ORT_NO_MEMORY.search(detail) else Cause.PROVIDER_ERROR
    if found := _WINDOWS_ERROR.search(detail):
        code, own_words = found.groups()  # Windows' own words are in the user's language
        name, meaning, cause = _HRESULTS.get(code, ("HRESULT", "", cause))
        words = [meaning, *[own_words] * (own_words.lower().rstrip(".") != meaning)]
        detail = f"{detail[: found.start()]}{name} ({code}): {'. '.join(filter(None, words))}"
    nodes += [ANY_CPU_NODE] * bool(_ORT_NO_FALLBACK.search(text))
    return Failure(cause, detail, node=nodes[0] if nodes else "")
