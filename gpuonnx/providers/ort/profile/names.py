"""Gives each node a name of its own for the profiled run: onnxruntime's events identify a node by nothing else."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import onnx

from gpuonnx.graph.node import BaseGraph, Node

_MARK = re.compile(r"#gpuonnx\d+#")


def with_unique_names(
    source: bytes | str, graph: BaseGraph, settings: Collection[str]
) -> tuple[bytes | str, dict[str, Node]]:
    """Name the unnamed nodes, and mark the nodes in bodies whose names repeat, as a merged decoder's do.

    A name that one of the provider's `settings` mentions stays, since that may place the node. Also returns the
    model's nodes under their new names.
    """
    model = onnx.load_from_string(Path(source).read_bytes() if isinstance(source, str) else source)
    pairs = list(_paired(model.graph, graph))
    uses, is_changed = Counter(own.name for _, own in pairs), False
    for number, (node, own) in enumerate(pairs):
        is_kept = graph.nodes_by_name.get(own.name) is own or uses[own.name] == 1
        name = own.name if is_kept or _is_mentioned(node.name, settings) else f"{own.name}#gpuonnx{number}#"
        if name != node.name:
            node.name, is_changed = name, True
    return model.SerializeToString() if is_changed else source, {node.name: own for node, own in pairs}


def _is_mentioned(name: str, settings: Collection[str]) -> bool:
    return bool(name) and any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) for text in settings if name in text)


def unmarked(name: str) -> str:
    return _MARK.sub("", name)


def named_after(name: str, nodes: Mapping[str, Node]) -> Node | None:
    """The node whose name this one is or extends: onnxruntime adds a suffix when it rewrites a node."""
    ends = [len(name), *(found.start() for found in reversed(list(re.finditer("[_/]", name))))]
    return next(filter(None, (nodes.get(name[:end]) for end in ends)), None)


def subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


def _paired(proto: onnx.GraphProto, graph: BaseGraph) -> Iterator[tuple[onnx.NodeProto, Node]]:
    for node in proto.node:
        if own := next((graph.producers[name] for name in node.output if name in graph.producers), None):
            yield node, own
            for key, body in subgraphs(node).items():
                if key in own.bodies:
                    yield from _paired(body, own.bodies[key])
