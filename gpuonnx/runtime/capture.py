"""Which tensors a run keeps, where the user does not want them all."""

import re
from collections.abc import Iterable

from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import Node
from gpuonnx.text import suggestion

Choice = str | Iterable[str] | None


class Capture:
    """Op types, and names of nodes or tensors, in which `*` stands for any text. The model's outputs always count."""

    def __init__(self, graph: Graph, choice: str | Iterable[str]) -> None:
        entries = list(choice) if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]
        if not all(isinstance(entry, str) for entry in entries):
            raise InputError(f"capture is {choice!r}, but must list names of nodes or tensors, or op types.")
        self._outputs = set(graph.outputs)
        self._names = set(entries)
        self._patterns = {entry: _pattern(entry) for entry in entries if "*" in entry}
        known = {name for node in graph.all_nodes() for name in (node.name, node.op_type, *node.outputs) if name}
        known.update(given.name for given in graph.inputs)
        has_bodies = any(node.bodies for node in graph.nodes)  # whose paths only a run can tell
        for entry in self._names - known:
            pattern = self._patterns.get(entry)
            if not ((has_bodies or any(map(pattern.fullmatch, known))) if pattern else graph.is_inner(entry)):
                hint = suggestion(entry, known)
                raise InputError(f"capture names {entry!r}, which is no node, tensor or op type of the model.{hint}")

    def wants(self, node: Node, tensor: str) -> bool:
        names = node.name, node.op_type, tensor
        if tensor in self._outputs or not self._names.isdisjoint(names):
            return True
        return any(pattern.fullmatch(name) for pattern in self._patterns.values() for name in names)


def _pattern(entry: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, entry.split("*"))), re.DOTALL)
