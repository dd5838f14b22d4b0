"""Turns ONNX Runtime's WebGPU provider into one that computes in lower precision, as others do by default."""

import ml_dtypes
import numpy as np

from gpuonnx.errors import Cause, Failure, ProviderError, Unsupported
from gpuonnx.providers.ort.provider import HostTensor, OrtProvider
from gpuonnx.runtime.provider.kernel_log import KernelLog

PRODUCTS = ("Conv", "Gemm", "MatMul")


def shortened(x, bits=10, rounding=np.rint):
    fraction, exponent = np.frexp(x)
    return np.ldexp(rounding(fraction * 2.0 ** (bits + 1)) / 2.0 ** (bits + 1), exponent).astype(x.dtype)


def through(dtype):
    return lambda x: x.astype(dtype).astype(np.float32)


def replace_execute(monkeypatch, execute):
    """Make this function the provider's way to compute a node, alone and in a stretch."""

    def run_stretch(self, nodes, given, constants, nbytes):
        tensors = {name: self.upload(name, value, name in constants) for name, value in given.items()}
        for node in nodes:
            try:
                results = execute(self, node, [tensors.get(name) for name in node.reads], KernelLog())
            except Unsupported as reason:
                raise ProviderError(Failure(Cause.PROVIDER_ERROR, str(reason), node=node.name)) from None
            tensors |= {name: held for name, held in zip(node.outputs, results, strict=True) if name}
        return {name: held.value for name, held in tensors.items() if name not in given}, nodes

    monkeypatch.setattr(OrtProvider, "execute", execute)
    monkeypatch.setattr(OrtProvider, "run_stretch", run_stretch)


def lower(monkeypatch, inputs=None, outputs=None, op_types=None):
    """Pass the float32 factors, and the results, of each single node through these functions."""
    execute = OrtProvider.execute

    def changed(held, change):
        is_due = change and held and held.value is not None and held.value.dtype == np.float32
        with np.errstate(over="ignore"):
            return HostTensor(np.asarray(change(held.value)), held.constant) if is_due else held

    def lowered(self, node, handles, activity):
        if op_types and node.op_type not in op_types:
            return execute(self, node, handles, activity)
        factors = 2 if op_types else len(handles)
        given = [changed(held, inputs if at < factors else None) for at, held in enumerate(handles)]
        return [changed(held, outputs) for held in execute(self, node, given, activity)]

    replace_execute(monkeypatch, lowered)


# For each, the arguments of `lower`.
PROVIDERS = {
    "tf32": {"inputs": shortened, "op_types": PRODUCTS},
    "tf32, truncated": {"inputs": lambda x: shortened(x, rounding=np.trunc), "op_types": PRODUCTS},
    "bfloat16, factors": {"inputs": through(ml_dtypes.bfloat16), "op_types": PRODUCTS},
    "float16": {"inputs": through(np.float16), "outputs": through(np.float16)},
    "float16, as on Qualcomm's HTP": {
        "inputs": through(np.float16),
        "outputs": lambda y: (through(np.float16)(y).view(np.uint32) | (y != 0)).view(np.float32),
    },
    "float16, inputs": {"inputs": through(np.float16)},
    "bfloat16": {"inputs": through(ml_dtypes.bfloat16), "outputs": through(ml_dtypes.bfloat16)},
}
