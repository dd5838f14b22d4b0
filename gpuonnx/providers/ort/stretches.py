"""Runs a stretch of nodes as one unoptimized model, with every tensor an output."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from gpuonnx.graph.extract import LARGE, embeddable, external_weights, sub_model
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import oldest_equal_opset
from gpuonnx.graph.values import Declared, Value

_RENAMED = re.compile(r"(_token_\d+)+$")  # as when a Conv gets another layout


def on_device(names: Sequence[str], placed: Sequence[tuple[str, bool]]) -> list[bool]:
    """Whether each node is known to be on the device. One that was replaced by its function's body is not."""
    places = {name: set[bool]() for name in names}
    for name, is_on_device in placed:
        places.get(name if name in places else _RENAMED.sub("", name), set()).add(is_on_device)
    return [places[name] == {True} for name in names]


def constant_identity(name: str, value: Value) -> Hashable:
    """Small constants are compared by content, so that repeated layers share a session."""
    is_small = isinstance(value, np.ndarray) and not value.dtype.hasobject and value.nbytes < LARGE
    return value.tobytes() if is_small else name


@dataclass
class LoadedStretch:
    """What is known of a stretch's session."""

    inputs: dict[str, Declared]
    names: Sequence[str] = ()  # of the nodes that it was loaded for
    on_device: Sequence[bool] = ()  # for each node
    label: str = ""  # of the run that loaded it
    key: int = field(default_factory=count().__next__)  # in the worker

    def open_shapes(self, feeds: Mapping[str, Value]) -> bool:
        """Leave open the dimensions that these feeds change. Returns whether there were any."""
        changed = {name: entry for name, entry in self.inputs.items() if not entry.fits(feeds[name])}
        for name, entry in changed.items():
            sizes = zip(entry.shape or (), feeds[name].shape, strict=True)
            self.inputs[name] = replace(entry, shape=tuple(old if old == new else None for old, new in sizes))
        return bool(changed)


class StretchModel:
    """Tensors are named by position, so that the iterations of a loop share a session."""

    def __init__(self, nodes: Sequence[Node], given: Mapping[str, Value], constants: Collection[str]) -> None:
        self._nodes, self.made = nodes, [name for node in nodes for name in node.outputs if name]
        self._names = {"": ""} | {name: f"gpuonnx_tensor_{at}" for at, name in enumerate([*given, *self.made])}
        kept = embeddable({name: given[name] for name in constants})
        self._constants = {self._names[name]: value for name, value in given.items() if name in kept}
        self.feeds = {self._names[name]: value for name, value in given.items() if name not in kept}
        self.weights = external_weights(self._constants)
        self.key: Hashable = (
            tuple((node.signature, self._renamed(node.inputs)) for node in nodes),
            tuple((x.dtype, (x.shape, constant_identity(n, x)) if n in kept else x.ndim) for n, x in given.items()),
        )

    def fixed_inputs(self) -> dict[str, Declared]:
        return {name: Declared(name, value.dtype, value.shape) for name, value in self.feeds.items()}

    def serialized(self, inputs: Mapping[str, Declared]) -> bytes:
        nodes = [
            replace(node, inputs=self._renamed(node.inputs), outputs=self._renamed(node.outputs))
            for node in self._nodes
        ]
        opsets = {node.domain: oldest_equal_opset(node) for node in sorted(self._nodes, key=oldest_equal_opset)}
        given, outputs = self.feeds | self._constants, self._renamed(self.made)
        return bytes(
            sub_model(nodes, given, self._constants, outputs, inputs, opsets, self.weights).SerializeToString()
        )

    def _renamed(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(self._names[name] for name in names)
