"""gpuonnx behind ONNX's standard backend interface, `onnx.backend.base`.

The module itself serves as a backend: `gpuonnx.backend.prepare(model).run(inputs)`.
"""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import defs, helper
from onnx.backend import base

from gpuonnx.errors import InputError
from gpuonnx.graph.values import Value
from gpuonnx.session import Session
from gpuonnx.text import count, listing

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# ONNX's only name for a GPU is "CUDA". Here it means any adapter.
_PROVIDERS = {"CUDA": "wgpu", "CPU": "cpu"}


class _Prepared(base.BackendRep):
    def __init__(self, session: Session, graph: onnx.GraphProto) -> None:
        self._session = session
        weights = {weight.name for weight in graph.initializer}
        self._inputs = [given.name for given in graph.input if given.name not in weights]
        self._results = base.namedtupledict("Outputs", [output.name for output in graph.output])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Value, ...]:
        """`inputs` is a list in the model's order, a mapping by name, or a lone array."""
        return self._results(*self._session.run(None, _named(self._inputs, inputs)))


def supports_device(device: str) -> bool:
    """The device "CUDA" is the default adapter, "CUDA:1" the adapter with index 1, and "CPU" the reference."""
    kind, colon, index = device.partition(":")
    return kind in _PROVIDERS and (not colon or index.isdecimal())


def is_compatible(model: onnx.ModelProto, device: str = "CUDA", **options: Any) -> bool:
    """True for any model on a supported device, since a node without a kernel falls back to the CPU."""
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CUDA", **options: Any) -> base.BackendRep:
    """Open a Session on the model. `options` are the keywords of `gpuonnx.Session`."""
    if not isinstance(model, onnx.ModelProto):
        raise InputError(f"The model is {type(model).__name__}, but must be an onnx.ModelProto.")
    if not supports_device(device):
        raise InputError(f"There is no device {device!r}. The devices are 'CUDA', 'CUDA:<index>' and 'CPU'.")
    kind, _, index = device.partition(":")
    if index:
        options = {"adapter": int(index), **options}
    return _Prepared(Session(model, _PROVIDERS[kind], **options), model.graph)


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CUDA", **options: Any) -> tuple[Value, ...]:
    """Prepare the model and run it once."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CUDA",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Value, ...]:
    """Run one node, at its domain's newest opset unless one is given. Omitted inputs take no place in a list."""
    feeds = _named([name for name in node.input if name], inputs)
    names = feeds, filter(None, node.output)
    given, results = ([helper.make_empty_tensor_value_info(name) for name in each] for each in names)
    newest = defs.get_schema(node.op_type, node.domain).since_version if defs.has(node.op_type, node.domain) else 1
    opsets = {"": defs.onnx_opset_version(), node.domain: opset_version or newest}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    model = helper.make_model(helper.make_graph([node], "node", given, results), opset_imports=imports)
    return run_model(model, feeds, device, **options)


def _named(names: list[str], inputs: Any) -> Mapping[str, Value]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"{count(len(values), 'input')} given, but the model needs {listing(names)}.")
    return dict(zip(names, values, strict=True))
