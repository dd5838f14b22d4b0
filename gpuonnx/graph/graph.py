"""A model's nodes in running order, with its inputs, outputs and weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from gpuonnx.errors import InputError, ModelError
from gpuonnx.files_in_use import FilesInUse
from gpuonnx.graph.io.external_data import DataFile
from gpuonnx.graph.node import Node, array_of
from gpuonnx.graph.values import Array, DType, Value
from gpuonnx.text import suggestion

_ITERATION, _ANY_ITERATION = re.compile(r"/iteration \d+/"), "/iteration 0/"


@dataclass(frozen=True)
class Declared:
    """An input or output, as the graph declares it."""

    name: str
    dtype: DType | None  # None where it is not a plain tensor
    shape: tuple[int | str | None, ...] | None  # a dimension is a size, a name or unknown

    def allows(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(want == got for want, got in pairs if isinstance(want, int))

    def fits(self, value: Value) -> bool:
        return isinstance(value, np.ndarray) and value.dtype == self.dtype and self.allows(value.shape)


class Weights(Mapping[str, Array]):
    """The initializers, each read when it is first used."""

    def __init__(self, tensors: Mapping[str, ir.TensorProtocol]) -> None:
        self._tensors = tensors
        self._arrays: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        tensor = self._tensors[name]
        # A mapped weight checks its file each time.
        if name not in self._arrays or isinstance(tensor, ir.LazyTensor):
            try:
                self._arrays[name] = array_of(tensor)
            except (OSError, ValueError, TypeError) as error:
                raise ModelError(f"The weight {name!r} cannot be read: {error}") from error
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape.numpy())


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    nodes: Sequence[Node]
    inputs: Sequence[Declared]  # one that also has a weight need not be fed
    declared_outputs: Sequence[Declared]
    weights: Weights
    declared: Mapping[str, Declared]  # what the model says of each tensor, where it says anything
    # A body's weights also stand among the model's, under these names.
    hoisted: Mapping[str, str] = field(default_factory=dict)
    model: ir.Model | None = None  # what a main graph was built from, node for node
    data_files: Sequence[DataFile] = ()  # those that hold its external weights
    files: FilesInUse = field(default_factory=FilesInUse)  # all that runs of it have read or written

    @cached_property
    def outputs(self) -> Sequence[str]:
        return [declared.name for declared in self.declared_outputs]

    @property
    def required_inputs(self) -> list[Declared]:
        return [declared for declared in self.inputs if declared.name not in self.weights]

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def nodes_by_name(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def consumers(self) -> Mapping[str, Sequence[Node]]:
        """The nodes that read each tensor, in running order."""
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(filter(None, node.reads)):
                found.setdefault(name, []).append(node)
        return found

    def all_nodes(self) -> Iterator[Node]:
        """The nodes of this graph and of every body within it."""
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()

    def is_inner(self, name: str) -> bool:
        """Whether the name is a path into a body. Only a run tells which such names exist."""
        return any(node.bodies and str(name).startswith(f"{node.name}/") for node in self.nodes)

    def _require_inner(self, path: str) -> None:
        """Refuse a path into a body that no run can meet."""
        known, turns = set(self._inner_paths()), _ITERATION.findall(path)
        general = _ITERATION.sub(_ANY_ITERATION, path)
        is_implied = re.search(r"/\([\w ]+\)_*$", path)  # a loop's counter, slice or stack
        if not (is_implied or general in known or general.rstrip("_") in known):
            near = (name.replace(_ANY_ITERATION, (*turns, _ANY_ITERATION)[0]) for name in known)
            raise InputError(f"No node, and no node's output, is called {path!r}.{suggestion(path, near)}")

    def _inner_paths(self) -> Iterator[str]:
        for node in self.nodes:
            for key, body in node.bodies.items():
                visit = _ANY_ITERATION if key == "body" else f"/{key}/" if key else "/"
                for name in (*body.nodes_by_name, *body.producers, *body._inner_paths()):
                    yield _ITERATION.sub(_ANY_ITERATION, f"{node.name}{visit}{name}")

    def require_name(self, name: str) -> None:
        """Refuse what is neither a node nor a node's output, here or in a body."""
        if self.is_inner(name) and name not in self.nodes_by_name and name not in self.producers:
            self._require_inner(name)
        else:
            self.find_node(name)

    def find_node(self, name: str) -> Node:
        """The node of this name, or else the one that produces the tensor of this name."""
        nodes = {**self.producers, **self.nodes_by_name}
        if name not in nodes:
            raise InputError(f"No node, and no node's output, is called {name!r}.{suggestion(name, nodes)}")
        return nodes[name]

    def constant_shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of a weight or of a Constant node's output; None for any other tensor."""
        if name in self.weights:
            return self.weights.shape(name)
        node = self.producers.get(name)
        if node is None or node.operator != "Constant" or not node.source:
            return None
        value = next(iter(node.source.values())).value
        if isinstance(value, list | tuple):
            return (len(value),)
        return tuple(getattr(value, "shape", ()))


def leading_to(nodes: Sequence[Node], tensors: Collection[str]) -> list[Node]:
    """Those of the nodes that the tensors depend on, in running order."""
    needed, found = set(tensors), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            found.append(node)
            needed.update(filter(None, node.reads))
    return found[::-1]
